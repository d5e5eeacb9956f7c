"""Qwen-Image 2.1's networks: exported, built by TensorRT-RTX, and on the kernels in BF16."""

import copy
from functools import cache

import pytest
import torch

from accel_diffusion import Profile
from accel_diffusion.engines.sizes import sizes_of
from accel_diffusion.errors import InputError
from accel_diffusion.models.positions import to_patches
from accel_diffusion.ops.quantization import FORMATS
from accel_diffusion.ops.reference import Ops
from benchmarks.timing import CUDA, DEVICE
from benchmarks.transformers import __main__ as benchmark
from random_models.qwen_image import TINY_QWEN_IMAGE, random_qwen_image
from tests.engines import standin
from tests.engines.tensorrt.test_real_libraries import assert_builds, rtx_builder
from tests.families.flow import UNEVEN
from tests.families.qwen_image.support import SMALL, assert_parity, cut_out, ours, run, theirs
from tests.helpers import relative_error
from tests.pipelines.parity import accelerate, seeded

EDIT = {"image": [cut_out(70, 125), cut_out(200, 90, seed=1)], "prompt": UNEVEN[:2]}
# On a GPU, heads and VAE channels as the real model's kernels see them.
WIDER = {
    "transformer": {"attention_head_dim": 128, "axes_dims_rope": [16, 56, 56]},
    "vision": {"hidden_size": 144, "intermediate_size": 272},
    "vae": {"base_dim": 48, "decoder_base_dim": 48},
}
SUBMODELS = ["text_encoder", "text_encoder_vision", "conditioning", "context", "transformer_prefix"]
SUBMODELS += ["transformer", "vae_decoder", "vae_encoder"]
on_kernels = pytest.mark.gpu if CUDA else pytest.mark.slow


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_every_engine_exported(backend, monkeypatch):
    if backend == "tensorrt":
        standin.install(monkeypatch, torch.device("cpu"), False)
    pipe = accelerate(theirs(), backend=backend, dtype=torch.float32)
    assert_parity(pipe, **EDIT)
    assert_parity(pipe, prompt="")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if "transformer" in name else pytest.mark.slow) for name in SUBMODELS],
)
def test_rtx_builds(name):
    builder, submodel = rtx_builder(), ours().submodels[name]
    assert builder.weights(submodel).dtype == torch.bfloat16
    assert_builds(builder, submodel)


def test_a_profile_leaves_room_for_two_references():
    assert sizes_of(Profile(), ours().submodels["transformer"])["prefix"] == (1, 64, 1024 + 2 * 4096)
    assert ours().submodels.keys() == set(SUBMODELS)
    with pytest.raises(InputError, match="Give both the same backend"):
        accelerate(theirs(), backend="torch,transformer_prefix=onnxruntime")


def test_low_memory_takes_each_blocks_prefix_off_the_device_and_brings_it_back_alone(monkeypatch):
    """Without a GPU only the order shows: of the moves, among the blocks' attentions."""
    pipe, events, move, attend = accelerate(theirs()), [], torch.Tensor.to, Ops.joint_attention
    monkeypatch.setattr(pipe.builder.backend_of(pipe.submodels["transformer"]), "low_memory", True)
    embeds = {"prompt": None, "prompt_embeds": torch.randn(1, 5, 32, generator=seeded(0)), "sigmas": [1.0]}
    assert (run(pipe, **embeds) == run(ours(), **embeds)).all()

    def moved(x, *arguments, **options):
        if x.ndim == 3 and x.shape[2] == 128:  # keys and values
            events.append("host" if arguments[0] == "cpu" else "device")
        return move(x, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", moved)
    monkeypatch.setattr(Ops, "joint_attention", lambda *given: events.append("attend") or attend(*given))
    run(pipe, **embeds)
    assert events == ["host", "attend", "host", *["host"] * 2, *["device", "attend"] * 2]


def test_a_graph_keeps_no_large_prefix(monkeypatch):
    step, captured = accelerate(theirs()).engines["transformer"], []
    monkeypatch.setattr(step, "graphs", lambda feeds: captured.append(feeds["prefix_rope"].shape[0]) or {})
    feeds = [step.network.example({"patches": 4, "prefix": count}, step.dtype) for count in (8, 9)]
    step.network.graphed_bytes = sum(feed.nbytes for feed in feeds[0].values())
    results = [step(**own) for own in feeds]
    assert captured == [8] and results[1]["velocity"].isfinite().all()


@cache
def narrow(hostile=False):
    configs = {name: own | (WIDER.get(name, {}) if CUDA else {}) for name, own in TINY_QWEN_IMAGE.items()}
    return random_qwen_image(configs, hostile=hostile, device=DEVICE, dtype=torch.bfloat16)


@cache
def wide(hostile=False):
    """The same weights in FP32."""
    pipe = copy.deepcopy(narrow(hostile))
    for model in (pipe.transformer, pipe.text_encoder, pipe.vae):
        torch.nn.Module.to(model, torch.float32)
    return pipe


def fused(hostile=False, **options):
    pytest.importorskip("triton")
    return accelerate(
        narrow(hostile), **{"backend": "triton", "device": DEVICE, "dtype": torch.bfloat16} | options
    )


def errors(work, pipe, hostile=False):
    """Against FP32: ours, and diffusers' in BF16."""
    expected, *found = (work(one).float() for one in (wide(hostile), pipe, narrow(hostile)))
    return [relative_error(x, expected) for x in found]


def edit(pipe):
    """The latents after two steps from a picture and a prompt."""
    noise = to_patches(torch.randn(1, 64, 4, 4, generator=seeded(0))).bfloat16().float()
    request = {"image": cut_out(), "output_resolution": 64, "sigmas": [1.0, 0.5], "output_type": "latent"}
    latents = pipe("a red", latents=noise, **request).images
    return latents if latents.ndim == 3 else to_patches(latents)


@on_kernels
@pytest.mark.parametrize("hostile", [False, True])
def test_an_edit_is_as_accurate_as_diffusers(hostile):
    error, their_error = errors(edit, fused(hostile, backend="triton,vae=torch"), hostile)
    assert error < 1.2 * their_error


@on_kernels
@pytest.mark.parametrize("half", ["decode", "encode"])
def test_the_vae_is_as_accurate_as_diffusers(half):
    side = 5 if CUDA else 2  # of the latents
    shape = (64, 1, side, side) if half == "decode" else (4, 1, 16 * side, 16 * side)
    x = torch.randn(1, *shape, generator=seeded(0)).to(DEVICE, torch.bfloat16)

    def work(pipe):
        [result] = getattr(pipe.vae, half)(x.to(pipe.vae.dtype), return_dict=False)
        return result if half == "decode" else result.mode()

    error, their_error = errors(work, fused())
    assert error < 1.2 * their_error


@on_kernels
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_eight_bits(precision):
    """INT8 has about BF16's 8 bits for a row's largest value, and FP8 has 4 for each."""
    pytest.importorskip("triton")
    from accel_diffusion.ops.kernels.gpu import Gpu

    if Gpu.of(DEVICE).capability < FORMATS[precision].capability:
        pytest.skip(f"this GPU has no {precision}")
    pipe = fused(precision=precision, backend="torch,transformer=triton")
    error, their_error = errors(edit, pipe)
    assert error < {"int8": 4, "fp8": 16}[precision] * their_error
    tensors = pipe.engines["transformer"].tensors
    assert [key for key, x in tensors.items() if x.ndim == 2 and x.itemsize > 1] == [
        "img_in.weight",
        "proj_out.weight",
    ]
    assert all(x is tensors[key] for key, x in pipe.engines["transformer_prefix"].tensors.items())


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "int8"])
def test_low_memory_draws_the_same_bits(precision):
    with fused(precision=precision) as pipe:
        expected = run(pipe, **EDIT)
    with fused(precision=precision, low_memory=True) as pipe:
        assert (run(pipe, **EDIT) == expected).all()
        assert len(pipe.engines["transformer"].graphs) == 0
        for name in ("text_encoder", "text_encoder_vision"):
            assert all(x.is_cpu for x in pipe.engines[name].tensors.tensors.values())


@pytest.mark.gpu
def test_only_a_small_prefix_is_captured():
    with fused() as pipe:
        expected, graphs = run(pipe, **EDIT), pipe.engines["transformer"].graphs
        assert len(graphs) == 2 and pipe.engines["transformer_prefix"].graphs is None
        limited = [pipe.engines[name] for name in ("transformer", "text_encoder")]
        for engine in limited:
            assert len(engine.graphs)
            engine.graphs.clear()
            engine.network.graphed_bytes = 1
        assert (run(pipe, **EDIT) == expected).all() and not any(len(engine.graphs) for engine in limited)


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu():
    def allow(pipe, step, timestep, tensors):
        torch.cuda.set_sync_debug_mode("default" if step == 2 else "error")

    with fused() as pipe:
        expected = run(pipe, **EDIT | SMALL)
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert (run(pipe, **EDIT | SMALL, callback_on_step_end=allow) == expected).all()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.slow
@pytest.mark.skipif(CUDA, reason="with a GPU, the benchmark's models are full-size")
@pytest.mark.parametrize("part", [part for part in benchmark.PARTS if part != "torchao"])
def test_each_part_of_the_benchmark(part):
    options = ["--families", "qwen-image", "--parts", part, "--steps", "3", "--cases", "guidance", "edit"]
    assert {row.get("family") for row in benchmark.main(options)[1:]} == {"qwen-image"}
