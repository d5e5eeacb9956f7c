"""Each fused operation against the reference in FP32, on awkward shapes. On a GPU if there is one."""

import random

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from accel_diffusion.ops import fused, packing, tiles
from accel_diffusion.ops.kernels import attention as attention_kernels
from accel_diffusion.ops.kernels.elementwise import add_
from accel_diffusion.ops.kernels.gpu import Scaled
from accel_diffusion.ops.kernels.group_norm import HELD
from accel_diffusion.ops.reference import Affine, Ops
from tests.helpers import relative_error

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
REFERENCE, FUSED = Ops(), fused.FusedOps(DEVICE)
# A few roundings of the result: 2^-11, 2^-8 and 2^-4 each at most, and about 0.4 of that on average.
TOLERANCE = {torch.float16: 6e-4, torch.bfloat16: 5e-3, packing.FP8: 0.035}
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["library", "portable", *tiles.HOPPER_TILES, *tiles.CONVOLUTION_TILES], ids=str)
def tile(request, monkeypatch):
    """Force each way of computing a product in turn. FP8 has no library, and takes the usual choice."""

    def choose(gpu, shape, outputs, side, fp8, gated):
        if request.param == "library":
            return tiles.choose_tile(gpu, shape, outputs, side, fp8, gated) if fp8 else None
        if request.param == "portable":
            return tiles.portable_tile(side)
        return tiles.hopper_tile(*request.param, side, fp8, gated)

    if isinstance(request.param, tuple) and not FUSED.gpu.runs_gluon:
        pytest.skip("Gluon needs a Hopper GPU")
    monkeypatch.setattr(fused, "choose_tile", choose)


def randn(*shape, dtype=torch.float16, scale=1.0, mean=0.0):
    x = (torch.randn(shape) * scale + mean).to(DEVICE, dtype)
    return x.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else x


def layer(*shape, dtype=torch.float16):
    return Affine(
        randn(*shape, dtype=dtype, scale=torch.Size(shape[1:]).numel() ** -0.5), randn(shape[0], dtype=dtype)
    )


def exact(x):
    """On the CPU in FP32, with any FP8 scale multiplied in."""
    if isinstance(x, Scaled):
        per = (-1, 1, 1, 1) if x.values.ndim == 4 else (*x.values.shape[:-1], 1)
        return exact(x.values) * exact(x.scale).view(per)
    if isinstance(x, Affine):
        scale = 1 if x.scale is None else exact(x.scale).view(-1, *[1] * (x.weight.ndim - 1))
        return Affine(exact(x.weight) * scale, exact(x.bias))
    return x.cpu().float() if isinstance(x, torch.Tensor) else x


def check(op, *args, dtype=torch.float16):
    expected = getattr(REFERENCE, op)(*map(exact, args))
    assert relative_error(exact(getattr(FUSED, op)(*args)), expected) < TOLERANCE[dtype]


def quantised(affine):
    return Affine(packing.to_fp8(affine.weight), affine.bias, packing.fp8_scale(affine.weight))


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 16, 16), (77, 80, 176), (333, 128, 336)])
def test_linear(tile, tokens, inputs, outputs):
    check("linear", randn(2, tokens, inputs), layer(outputs, inputs), randn(2, tokens, outputs))


def test_linear_over_many_tiles(tile):
    tokens, inputs = (40_000, 720) if DEVICE.type == "cuda" else (2400, 16)  # several for each multiprocessor
    check("linear", randn(1, tokens, inputs), layer(272, inputs)._replace(bias=None), randn(1, tokens, 272))


def test_linear_norm(tile):
    args = randn(2, 37, 48), layer(96, 48), randn(2, 37, 96, mean=1), layer(96), 1e-5
    for actual, expected in zip(
        FUSED.linear_norm(*args), REFERENCE.linear_norm(*map(exact, args)), strict=True
    ):
        assert relative_error(actual, expected) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("scale", [1, 20])
def test_geglu(tile, scale):
    x, plain = randn(2, 75, 48, scale=scale), layer(352, 48)
    packed = Affine(*map(packing.interleave_gates, plain[:2]))
    expected = REFERENCE.geglu(exact(x), exact(plain))
    assert relative_error(FUSED.geglu(x, packed), expected) < TOLERANCE[torch.float16]


@HALVES
@pytest.mark.parametrize(("side", "height", "width"), [(3, 1, 1), (3, 9, 19), (1, 5, 7)])
def test_conv(tile, side, height, width, dtype):
    x, residual = randn(2, 80, height, width, dtype=dtype), randn(2, 176, height, width, dtype=dtype)
    check("conv", x, layer(176, 80, side, side, dtype=dtype), residual, dtype=dtype)


@pytest.mark.parametrize("splits", tiles.SPLITS)
@pytest.mark.parametrize("shape", [*tiles.HOPPER_TILES, *tiles.CONVOLUTION_TILES], ids=str)
def test_conv_in_parts(shape, splits, monkeypatch):
    if not FUSED.gpu.runs_gluon:
        pytest.skip("Gluon needs a Hopper GPU")
    tile = tiles.hopper_tile(*shape, 3, False, False)._replace(splits=splits)
    monkeypatch.setattr(fused, "choose_tile", lambda *_: tile)
    check("conv", randn(3, 80, 7, 9), layer(1280, 80, 3, 3), randn(3, 1280, 7, 9))


def test_sum_of_parts():
    parts, bias, residual = randn(2, 35, 3 * 48), randn(48), randn(2, 35, 48)
    expected = exact(parts).unflatten(2, (3, 48)).sum(2) + exact(bias) + exact(residual)
    assert relative_error(add_(FUSED.gpu, parts, bias, residual, 3), expected) < TOLERANCE[torch.float16]


@pytest.mark.parametrize(("inputs", "outputs"), [(4, 32), (32, 3)])
def test_thin_conv(inputs, outputs):
    check("conv", randn(2, inputs, 5, 6), layer(outputs, inputs, 3, 3))


@pytest.mark.parametrize("centred", [False, True])
def test_downsample(centred):
    check("downsample", randn(2, 16, 7, 10), layer(32, 16, 3, 3), centred)


@pytest.mark.parametrize("size", [(10, 18), (9, 18), (10, 17)])
@pytest.mark.parametrize("fold", [packing.fold_upsample, packing.transpose_upsample])
def test_upsample(tile, size, fold, monkeypatch):
    monkeypatch.setattr(FUSED, "phased", fold is packing.fold_upsample)
    conv = layer(32, 16, 3, 3)
    check("upsample", randn(2, 16, 5, 9), conv._replace(phases=fold(conv.weight).half()), size)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("width", [24, 640, 1280])
def test_layer_norm(width, fp8):
    x = randn(2, 3, width, mean=300)
    x[0, 0, 5] = 30000
    check("layer_norm", x, layer(width), 1e-5, fp8, dtype=packing.FP8 if fp8 else torch.float16)


@pytest.mark.parametrize("one_pass", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_group_norm(seed, one_pass):
    pick = random.Random(seed)
    dtype, fp8 = pick.choice([torch.float16, torch.bfloat16]), seed % 4 == 3
    groups, size, batch = pick.choice([4, 8]), pick.choice([2, 10, 30]), pick.randint(1, 2)
    height = pick.randint(1, 20)
    width = pick.randint(1, 20) + (0 if one_pass else HELD.value // size // height)
    x = randn(batch, groups * size, height, width, dtype=dtype, mean=100 * (seed % 2))
    shift = pick.choice([None, randn(1, groups * size), randn(batch, 500)[:, 8 : 8 + groups * size]])
    args = x, layer(groups * size, dtype=dtype), groups, 1e-5, pick.random() < 0.7, shift, fp8
    check("group_norm", *args, dtype=packing.FP8 if fp8 else dtype)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("own", "skipped", "height"), [(64, 16, 45), (128, 192, 23), (48, 32, 45), (64, 64, 1)]
)
def test_concat_norm(own, skipped, height, fp8):
    images = randn(2, own, height, 13, mean=3), randn(2, skipped, height, 13, scale=4)
    args = *images, layer(own + skipped), 4, 1e-5, fp8
    (joined, y), (whole, expected) = FUSED.concat_norm(*args), REFERENCE.concat_norm(*map(exact, args))
    assert torch.equal(exact(joined), whole)
    assert relative_error(exact(y), expected) < TOLERANCE[packing.FP8 if fp8 else torch.float16]


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "head"),
    [(1, 1, 1, 64), (70, 77, 2, 64), (65, 80, 3, 40), (70, 81, 2, 64), (130, 256, 1, 32), (67, 231, 2, 40)],
)
def test_attention(queries, keys, heads, head):
    q = randn(2, queries, 2 * heads * head, scale=2)[..., heads * head :]
    check("attention", q, *randn(2, keys, 2 * heads * head, scale=2).chunk(2, -1), heads)


@HALVES
def test_wide_attention_in_runs(dtype, monkeypatch):
    monkeypatch.setattr(attention_kernels, "MAX_SCORES", 1)
    check("attention", *randn(1, 131, 3 * 272, dtype=dtype, scale=2).chunk(3, -1), 1, dtype=dtype)


class TestFp8:
    @pytest.fixture(autouse=True)
    def supported(self):
        if FUSED.gpu.capability < 89:
            pytest.skip("this GPU has no FP8")

    def test_linear(self, tile):
        x = FUSED.layer_norm(randn(2, 70, 144), layer(144), 1e-5, fp8=True)
        check("linear", x, quantised(layer(176, 144)), randn(2, 70, 176))

    def test_conv(self, tile):
        image = randn(2, 48, 9, 19)
        image[1, 0, 4, 4] = 100  # so that the two images' scales differ
        x = FUSED.group_norm(image, layer(48), 4, 1e-5, True, fp8=True)
        check("conv", x, quantised(layer(176, 48, 3, 3)), randn(2, 176, 9, 19))

    @pytest.mark.parametrize("aligned", [False, True])
    def test_geglu_never_saturates(self, tile, aligned):
        tokens, (weight, bias) = randn(1, 40, 64), layer(96, 64)[:2]
        weight[3] *= 1000
        if aligned:  # the worst case: a value row and its gate both point along a token
            weight[5] = weight[53] = F.layer_norm(tokens[0, 0].float(), [64])
        norm = Affine(torch.ones_like(tokens[0, 0]), torch.zeros_like(tokens[0, 0]))
        x = FUSED.layer_norm(tokens, norm, 1e-5, fp8=True)
        shrunk = Affine(*(packing.without_reach(t, weight, bias) for t in (weight, bias)))
        y = FUSED.geglu(x, quantised(Affine(*map(packing.interleave_gates, shrunk[:2]))))
        assert exact(y.values).abs().max() < packing.FP8_MAX
        assert (
            relative_error(exact(y), REFERENCE.geglu(exact(x), exact(quantised(shrunk))))
            < TOLERANCE[packing.FP8]
        )

    @pytest.mark.parametrize(("keys", "head"), [(77, 64), (130, 64), (130, 40)])
    @pytest.mark.parametrize("rows", [1, 2])
    def test_attention_then_linear(self, keys, head, rows):
        q, (k, v) = randn(2, 70, 2 * head, scale=2), randn(2, keys, 4 * head, scale=2).chunk(2, -1)
        v[1, :, 3] = 5000  # far past FP8's range
        reach, out = v.abs().amax(1), quantised(layer(48, 2 * head))
        y = FUSED.attention(q, k, v, 2, reach=reach if rows == 2 else reach.amax(0, keepdim=True))
        expected = REFERENCE.linear(REFERENCE.attention(exact(q), exact(k), exact(v), 2), exact(out))
        for image, wanted in zip(FUSED.linear(y, out), expected, strict=True):
            assert relative_error(image, wanted) < TOLERANCE[packing.FP8]

    def test_the_reach_after_a_norm_holds_in_the_worst_case(self):
        tokens, norm = randn(1, 16, 64), Affine(randn(64, scale=0.01, mean=3), randn(64, scale=0.01))
        x = FUSED.layer_norm(tokens, norm, 1e-5, fp8=True)
        weight = REFERENCE.layer_norm(tokens[0], norm, 1e-5)  # each row points along a token
        largest = FUSED.linear(x, quantised(Affine(weight)))[0].abs().amax(0)
        share = largest / packing.normed_reach(weight, *norm[:2])
        assert 0.8 < share.min() <= share.max() <= 1
