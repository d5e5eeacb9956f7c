"""What every engine does, on every backend. It runs unchanged on real TensorRT wherever that is installed."""

import gc

import numpy as np
import pytest
import torch

from accel_diffusion.engines.options import Profile
from accel_diffusion.engines.profiler import profile
from accel_diffusion.errors import BackendError, InputError
from tests.engines.models import NAMES, feeds_for, lora, reference, tiny, toy
from tests.helpers import relative_error

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def assert_computes(engine, submodel, feeds, layers=()):
    actual, expected = engine(**feeds), reference(submodel, feeds, layers)
    assert list(actual) == list(expected)
    for name, output in actual.items():
        assert (output.device, output.dtype) == (engine.device, engine.dtype)
        assert relative_error(output, expected[name]) < TOLERANCES[engine.dtype]


@pytest.mark.parametrize("name", NAMES)
def test_each_submodel_matches_the_reference(rig, name):
    engine = rig.load(submodel := tiny()[name])
    assert_computes(engine, submodel, feeds_for(submodel))
    assert_computes(engine, submodel, feeds_for(submodel, batch=1, height=11, width=8, tokens=154, steps=1))


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_sizes_come_and_go_and_give_the_same_bits(rig, cuda_graphs):
    engine = rig.load(submodel := toy(), cuda_graphs=cuda_graphs)
    first = engine(**feeds_for(submodel))["noise"]
    kept = first.clone()
    for height in range(10, 21):  # more than are kept
        assert_computes(engine, submodel, feeds_for(submodel, seed=height, height=height))
    engine(**feeds_for(submodel, seed=1))
    assert torch.equal(first, kept)
    assert torch.equal(engine(**feeds_for(submodel))["noise"], kept)


def test_feeds_may_be_arrays_of_any_layout_and_float_type(rig):
    engine, feeds = rig.load(submodel := toy()), feeds_for(submodel)
    expected = engine.run(feeds)["noise"].cpu()
    arrays = {name: np.asfortranarray(feed.numpy().astype(np.float64)) for name, feed in feeds.items()}
    assert np.array_equal(engine(**arrays)["noise"], expected.numpy())
    with torch.inference_mode():
        strided = {name: feed.repeat_interleave(2, -1)[..., ::2] for name, feed in reversed(feeds.items())}
        assert relative_error(engine(**strided)["noise"], expected) < 1e-5
    tracked = {name: feed.clone().requires_grad_() for name, feed in feeds.items()}
    assert torch.equal(engine(**tracked)["noise"].cpu(), expected)


def test_bad_feeds_are_refused_and_the_engine_goes_on(rig):
    engine, feeds = rig.load(submodel := toy()), feeds_for(submodel)
    mistakes = [
        ({"latent": feeds["latents"]}, "takes .'latents', 'text'."),
        ({"latents": feeds["latents"][:, :3]}, r"latents must have shape \[2, 4, 9, 10\]"),
        ({"latents": feeds["latents"][0]}, "latents must have shape"),
        ({"text": feeds["text"][:1]}, "text must have shape"),
        ({"text": feeds["text"].long()}, "text must be torch.float"),
        ({"text": "a cat"}, "text must be a tensor"),
    ]
    for change, message in mistakes:
        with pytest.raises(InputError, match=message):
            engine(**feeds | change)
    engine.prepare(**feeds)
    assert_computes(engine, submodel, feeds)


def test_engines_follow_the_weight_map_there_and_back(rig):
    builder, feeds = rig.builder(submodel := toy()), feeds_for(submodel)
    engine, weights = builder.load(submodel), builder.weights(submodel)
    before = engine.map([feeds] * 2, streams=2)[0]["noise"]
    for layers in (lora("out.weight"), lora("to_v.weight")):
        weights.patch(layers)
        mapped = engine.map([feeds] * 2, streams=2)[1]["noise"]
        assert relative_error(mapped, before) > 0.1
        assert torch.equal(mapped, engine(**feeds)["noise"])
        assert_computes(engine, submodel, feeds, layers)
    weights.patch([])
    assert torch.equal(engine(**feeds)["noise"], before)


def test_another_checkpoint_needs_no_build_and_gets_its_own_results(rig):
    first, second = toy(0), toy(1, upcast_attention=True)
    engines = [rig.load(first)]
    stages = rig.stages()
    engines.append(rig.builder().load(second))
    assert [stage for stage in rig.stages() if stage != "verdict"] == [s for s in stages if s != "verdict"]
    for engine, submodel in zip(engines * 2, [first, second] * 2, strict=True):
        assert_computes(engine, submodel, feeds_for(submodel))


def test_map_equals_serial_results(rig):
    engine = rig.load(submodel := toy())
    feeds = [feeds_for(submodel, seed, height=8 + seed % 3) for seed in range(22)]
    serial = [engine(**feed)["noise"] for feed in feeds]
    for streams in (4, 4, 1):
        mapped = engine.map(iter(feeds), streams=streams)
        assert all(torch.equal(got["noise"], wanted) for got, wanted in zip(mapped, serial, strict=True))
    assert engine.map([]) == []
    with pytest.raises(InputError, match="streams must be"):
        engine.map(feeds, streams=0)
    with pytest.raises(InputError, match="takes"):
        engine.map([*feeds, {}])
    with pytest.raises(InputError, match="Each feed must map"):
        engine.map(feeds[0])


def test_runs_on_a_stream(rig):
    engine, feeds = rig.load(submodel := toy()), feeds_for(submodel)
    if rig.device.type != "cuda":
        with pytest.raises(InputError, match="no CUDA streams"):
            engine.run(feeds, stream=1)
        return
    expected, first, second = engine.run(feeds)["noise"], torch.cuda.Stream(), torch.cuda.Stream()
    results = [engine.run(feeds, first), engine.run(feeds, second.cuda_stream)]
    torch.cuda.synchronize()
    assert all(torch.equal(result["noise"], expected) for result in results)


def test_closing_frees_everything(rig):
    builder, feeds = rig.builder(submodel := toy()), feeds_for(submodel)
    engine = builder.load(submodel)
    engine.map([feeds] * 2, streams=2)
    engine(**feeds)
    slab = builder.slab
    builder.close()
    engine.close()
    assert slab is None or slab.reserved == slab.address == 0
    for use in (lambda: engine(**feeds), lambda: engine.map([feeds])):
        with pytest.raises(BackendError, match="closed"):
            use()


@pytest.mark.gpu
def test_closing_gives_the_gpus_memory_back(rig):
    def left_by_a_run():
        with rig.builder(submodel := toy()) as builder:
            engines.append(builder.load(submodel))
            engines[-1].map([feeds_for(submodel)] * 2, streams=2)
        if rig.state:
            rig.state.enqueues.clear()  # the stand-in's record of its contexts
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # PyTorch keeps one for each stream that it has seen
        return torch.cuda.memory_allocated()

    if rig.device.type != "cuda":
        pytest.skip("runs on the CPU")
    engines = []
    assert left_by_a_run() >= left_by_a_run()


def test_is_profiled(rig):
    builder = rig.builder(submodel := toy())
    report = profile(builder, submodel, Profile(1, 64, 64, 77), runs=2)
    assert report.ms > 0
    if rig.state or "tensorrt" not in rig.backend:  # real TensorRT names its fused layers as it likes
        flops = {row.name: row.flops for row in report.grouped("block")}
        assert (flops["conv"], flops["out"]) == (2 * 2 * 64 * 32 * 36, 2 * 2 * 64 * 32 * 32)
    assert profile(builder, submodel, Profile(1, 64, 64, 77), runs=2).layers == report.layers
    assert not profile(builder, submodel, Profile(1, 64, 72, 77), runs=2).reused
    assert not profile(builder, submodel, Profile(1, 64, 64, 77), runs=2, fresh=True).reused
