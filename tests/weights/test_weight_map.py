"""Patched resident tensors equal freshly computed ones, for every kind of recipe and wherever pristine is."""

import pytest
import torch
from diffusers import UNet2DConditionModel

from accel_diffusion.errors import ModelError
from accel_diffusion.families.sd.networks.conditioning import Conditioning
from accel_diffusion.families.sd.networks.unet import UNet
from accel_diffusion.ops.reference import Ops
from accel_diffusion.weights import uploads, weight_map
from accel_diffusion.weights.component import Component
from accel_diffusion.weights.merging import Change, Layer, merge_together
from accel_diffusion.weights.weight_map import WeightMap
from benchmarks.timing import DEVICE
from random_models import build
from random_models.sd import TINY
from tests.helpers import relative_error

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def unet():
    return Component.from_module(build(UNet2DConditionModel, TINY["unet"]))


def recipes_of(unet, fused=False, precision=None):
    ops = Ops()
    ops.fused, ops.precision = fused, precision  # recipes depend on nothing else
    return {
        k: v for kind in (UNet, Conditioning) for k, v in kind(unet.config, unet.shapes, ops).recipes.items()
    }


def random_layer(weights, seed, strength=1.0, share=0.6):
    """Low-rank changes to some of the parameters."""
    generator, changes = torch.Generator().manual_seed(seed), {}
    for name, parameter in weights.component.parameters.items():
        if torch.rand((), generator=generator) < share:
            shapes = (len(parameter), 2 + seed % 3), (2 + seed % 3, parameter[0].numel())
            factors = [torch.randn(s, generator=generator).to(weights.device, weights.dtype) for s in shapes]
            changes[name] = Change((tuple(factors),), 0.01, bound=1.0)
    return Layer(changes, strength)


def bits(tensors):
    return torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors.values()])


def fresh(weights, recipes, layers, fused=False):
    other = WeightMap(weights.component, weights.device, weights.dtype, fused)
    other.patch(layers)
    return bits(other.resident(recipes))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize(
    ("dtype", "packing"),
    [
        (torch.float32, {}),
        (torch.float16, {"fused": True}),
        (torch.bfloat16, {"fused": True, "precision": "fp8"}),
        (torch.float16, {"fused": True, "precision": "int8"}),
    ],
)
def test_any_history_gives_the_bits_of_a_fresh_load(unet, monkeypatch, device, room, dtype, packing):
    monkeypatch.setattr(weight_map, "has_room", lambda *_: room)
    weights, recipes = WeightMap(unet, torch.device(device), dtype), recipes_of(unet, **packing)
    resident = weights.resident(recipes)
    pristine, addresses = bits(resident), [tensor.data_ptr() for tensor in resident.values()]
    a, b = random_layer(weights, 1), random_layer(weights, 2, -0.7)
    for layers in ([a], [b], [a, b], [a]):
        weights.patch(layers)
        assert torch.equal(bits(resident), fresh(weights, recipes, layers))
        assert not torch.equal(bits(resident), pristine)
    assert bool(weights._kept) == room
    weights.patch([])
    assert torch.equal(bits(resident), pristine)
    assert addresses == [tensor.data_ptr() for tensor in weights.resident(recipes).values()]


@pytest.mark.parametrize("precision", [None, "int8"])
def test_the_merging_kernel_gives_the_same_bits_in_any_batch(unet, monkeypatch, precision):
    pytest.importorskip("triton")
    weights = WeightMap(unet, DEVICE, torch.float16, fused=True)
    recipes = {
        k: r for k, r in recipes_of(unet, True, precision).items() if k.startswith("mid_block.attentions")
    }
    resident, layers = weights.resident(recipes), [random_layer(weights, 1), random_layer(weights, 2, -0.7)]
    weights.patch(layers)
    monkeypatch.setattr(weight_map, "MERGE_BYTES", 30_000)
    assert torch.equal(bits(resident), fresh(weights, recipes, layers, fused=True))


@pytest.mark.parametrize("limit", [1, 30_000])
def test_results_wait_to_be_stored_only_up_to_a_number_of_bytes(unet, monkeypatch, limit):
    weights, recipes = WeightMap(unet, torch.device("cpu"), torch.float32), recipes_of(unet, True, "int8")
    resident, layers, waited = weights.resident(recipes), [random_layer(weights, 1)], []
    store = torch._foreach_copy_

    def watch(tensors, values):
        waited.append(sum(value.nbytes for value in values[:-1]))
        store(tensors, values)

    monkeypatch.setattr(torch, "_foreach_copy_", watch)
    monkeypatch.setattr(weight_map, "MERGE_BYTES", limit)
    weights.patch(layers)
    assert limit // 2 <= max(waited) < limit
    assert torch.equal(bits(resident), fresh(weights, recipes, layers))


@pytest.mark.parametrize("shape", [(1, 8), (70, 136), (24, 8, 3, 3), (5, 7), (9,)])
@pytest.mark.parametrize("ranks", [(1,), (33, 4)])
def test_the_merging_kernel_rounds_once(shape, ranks):
    pytest.importorskip("triton")
    torch.manual_seed(0)
    base = torch.randn(shape).half()
    factors = [(torch.randn(shape[0], r).half(), torch.randn(r, base[0].numel()).half()) for r in ranks]
    uses = [(Change((pair,), 0.1), strength) for pair, strength in zip(factors, (1.0, -0.3), strict=False)]
    expected = base.double() + sum(
        0.1 * s * c.terms[0][0].double() @ c.terms[0][1].double() for c, s in uses
    ).view(shape)
    out = torch.full(shape, torch.nan, dtype=torch.float16, device=DEVICE)
    merge_together([(base.to(DEVICE), uses, out)])
    assert relative_error(out, expected) < 2**-11


@pytest.mark.gpu
def test_uploads_in_batches_arrive_whole_and_in_order(monkeypatch):
    monkeypatch.setattr(uploads, "BATCH_BYTES", 4096)
    tensors = [
        torch.randn(3, size % 700 + 1).to(dtype).T
        for size in range(0, 9000, 97)
        for dtype in (torch.half, torch.float)
    ]
    arrived = list(uploads.uploaded(tensors, DEVICE))
    assert all(
        copy.is_cuda and torch.equal(copy.cpu(), tensor)
        for copy, tensor in zip(arrived, tensors, strict=True)
    )


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_kept_on_the_host_follow_patches_too(unet, device):
    weights, recipes = WeightMap(unet, torch.device(device), torch.float16), recipes_of(unet, fused=True)
    resident, layers = weights.resident(recipes, on_host=True), [random_layer(weights, 1)]
    weights.patch(layers)
    assert all(tensor.is_cpu for tensor in resident.values())
    assert torch.equal(bits(resident), fresh(weights, recipes, layers).cpu())


@pytest.mark.parametrize("device", DEVICES)
def test_a_thousand_swaps_leave_no_trace(unet, device):
    weights, recipes = WeightMap(unet, torch.device(device), torch.float16), recipes_of(unet, fused=True)
    resident = weights.resident(recipes)
    pristine = bits(resident)
    layers = [random_layer(weights, seed, share=0.04) for seed in range(3)]
    for i in range(1000):
        weights.patch([layers[i % 3]._replace(strength=1 + i % 7)])
    assert torch.equal(bits(resident), fresh(weights, recipes, weights.layers))
    weights.patch([])
    assert torch.equal(bits(resident), pristine)


def test_the_same_layers_again_are_no_change(unet):
    weights = WeightMap(unet, torch.device("cpu"), torch.float32)
    layer = random_layer(weights, 0)
    for layers in ([], [layer], [Layer(dict(layer.changes), 1.0)]):
        weights.patch(layers)
    assert weights.revision == 1


@pytest.mark.parametrize("failures", [1, 2])
def test_a_failure_part_way_changes_nothing(unet, monkeypatch, failures):
    weights = WeightMap(unet, torch.device("cpu"), torch.float32)
    resident, first = weights.resident(recipes_of(unet)), random_layer(weights, 1)
    weights.patch([first])
    before, addmm, calls = bits(resident), torch.addmm, iter(range(10**6))

    def failing(*arguments, **options):
        if 50 <= next(calls) < 50 + failures:
            raise torch.OutOfMemoryError
        return addmm(*arguments, **options)

    monkeypatch.setattr(torch, "addmm", failing)
    with pytest.raises(torch.OutOfMemoryError):
        weights.patch([random_layer(weights, 2)])
    if failures == 2:  # putting back failed too; every request starts with this call
        weights.patch(weights.layers)
    assert torch.equal(bits(resident), before)
    assert (weights.layers, weights.revision) == ([first], failures)


def test_overflow_is_refused_before_any_write(unet):
    weights = WeightMap(unet, torch.device("cpu"), torch.float16)
    resident = weights.resident(recipes_of(unet))
    before, huge = bits(resident), {"conv_out.bias": Change(((torch.full((4, 1), 4e4),),))}
    with pytest.raises(ModelError, match=r"conv_out\.bias past the range"):
        weights.patch([random_layer(weights, 1), Layer(huge, 2.0)])
    assert torch.equal(bits(resident), before)
    weights.patch([Layer(huge, 1.0)])
    assert resident["conv_out.bias"].isfinite().all()
