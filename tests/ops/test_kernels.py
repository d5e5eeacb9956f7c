"""Each fused operation against the reference in FP32, on awkward shapes. On a GPU if there is one."""

import random

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from accel_diffusion.ops import packing, quantization, tiles
from accel_diffusion.ops.kernels import attention as attention_kernels
from accel_diffusion.ops.kernels.elementwise import add_
from accel_diffusion.ops.kernels.group_norm import HELD
from accel_diffusion.ops.quantization import FORMATS, rotate
from accel_diffusion.ops.reference import Affine, Ops
from tests.helpers import relative_error
from tests.ops.kernel_checks import (
    DEVICE,
    FUSED,
    GLUON,
    GPU,
    HALVES,
    PORTABLE,
    REFERENCE,
    TOLERANCE,
    check,
    exact,
    force,
    layer,
    precisions,
    quantised,
    randn,
)
from tests.ops.kernel_checks import precision as precision
from tests.ops.kernel_checks import seeded as seeded
from tests.ops.kernel_checks import tile as tile


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 16, 16), (77, 80, 176), (333, 128, 336)])
def test_linear(tile, tokens, inputs, outputs):
    check("linear", randn(2, tokens, inputs), layer(outputs, inputs), randn(2, tokens, outputs))


def test_linear_over_many_tiles(tile):
    tokens, inputs = (40_000, 720) if DEVICE.type == "cuda" else (2400, 16)  # several for each multiprocessor
    check("linear", randn(1, tokens, inputs), layer(272, inputs)._replace(bias=None), randn(1, tokens, 272))


@pytest.mark.parametrize("blank", [0, 1])
def test_linear_norm(tile, blank):
    args = randn(3 - blank, 37, 48), layer(96, 48), randn(3, 37, 96, mean=1), layer(96), 1e-5, False, blank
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
@pytest.mark.parametrize("shape", [*PORTABLE, *GLUON], ids=str)
def test_conv_in_parts(shape, splits, monkeypatch):
    force(monkeypatch, shape, splits)
    outputs = 2 * sum(shape[1:3])
    check("conv", randn(3, 80, 7, 9), layer(outputs, 80, 3, 3), randn(3, outputs, 7, 9))


def test_sum_of_parts():
    parts, bias, residual = randn(2, 35, 3 * 48), randn(48), randn(2, 35, 48)
    expected = exact(parts).unflatten(2, (3, 48)).sum(2) + exact(bias) + exact(residual)
    assert relative_error(add_(GPU, parts, bias, residual, 3), expected) < TOLERANCE[torch.float16]


@pytest.mark.parametrize(("inputs", "outputs"), [(4, 32), (32, 3)])
def test_thin_conv(inputs, outputs):
    check("conv", randn(2, inputs, 5, 6), layer(outputs, inputs, 3, 3))


@pytest.mark.parametrize("centred", [False, True])
def test_downsample(centred):
    check("downsample", randn(2, 16, 7, 10), layer(32, 16, 3, 3), centred)


@pytest.mark.parametrize("size", [(10, 18), (9, 18), (10, 17)])
def test_upsample(tile, size):
    conv = layer(32, 16, 3, 3)
    check(
        "upsample", randn(2, 16, 5, 9), conv._replace(phases=packing.fold_upsample(conv.weight).half()), size
    )


@precisions(None, *FORMATS)
@pytest.mark.parametrize("width", [24, 640, 1280, 3840])
def test_layer_norm(width, precision):
    width = max(width, 64) if precision == "int8" else width
    x = randn(2, 3, width, mean=300)
    x[0, 0, 5] = 30000
    check("layer_norm", x, layer(width), 1e-5, bool(precision), dtype=precision or torch.float16)


@pytest.mark.parametrize("one_pass", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_group_norm(seed, one_pass, monkeypatch):
    pick = random.Random(seed)
    dtype, fp8 = pick.choice([torch.float16, torch.bfloat16]), seed % 4 == 3 and GPU.capability >= 89
    monkeypatch.setattr(FUSED, "precision", "fp8")
    groups, size, batch = pick.choice([4, 8]), pick.choice([2, 10, 30]), pick.randint(1, 2)
    height = pick.randint(1, 20)
    width = pick.randint(1, 20) + (0 if one_pass else HELD.value // size // height)
    x = randn(batch, groups * size, height, width, dtype=dtype, mean=100 * (seed % 2))
    shift = pick.choice([None, randn(1, groups * size), randn(batch, 500)[:, 8 : 8 + groups * size]])
    args = x, layer(groups * size, dtype=dtype), groups, 1e-5, pick.random() < 0.7, shift, fp8
    args += (pick.choice([1.0, 0.25]),)
    check("group_norm", *args, dtype="fp8" if fp8 else dtype)


@precisions(None, "fp8")
@pytest.mark.parametrize(
    ("own", "skipped", "height"), [(64, 16, 45), (128, 192, 23), (48, 32, 45), (64, 64, 1)]
)
def test_concat_norm(own, skipped, height, precision):
    images = randn(2, own, height, 13, mean=3), randn(2, skipped, height, 13, scale=4)
    args = *images, layer(own + skipped), 4, 1e-5, bool(precision)
    (joined, y), (whole, expected) = FUSED.concat_norm(*args), REFERENCE.concat_norm(*map(exact, args))
    assert torch.equal(exact(joined), whole)
    assert relative_error(exact(y), expected) < TOLERANCE[precision or torch.float16]


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "head"),
    [(1, 1, 1, 64), (70, 77, 2, 64), (65, 80, 3, 40), (70, 81, 2, 64), (130, 256, 1, 32), (67, 231, 2, 40)],
)
def test_attention(queries, keys, heads, head):
    q = randn(2, queries, 2 * heads * head, scale=2)[..., heads * head :]
    check("attention", q, *randn(2, keys, 2 * heads * head, scale=2).chunk(2, -1), heads)


@pytest.mark.parametrize(("keys", "head"), [(12, 128), (16, 72), (90, 32)])
def test_attention_with_values_of_other_strides_than_the_keys(keys, head):
    q, k = (randn(3, keys, 2 * head) for _ in "qk")
    check("attention", q, k, randn(3, keys, 6 * head)[..., 4 * head :], 2)


@HALVES
def test_wide_attention_in_runs(dtype, monkeypatch):
    monkeypatch.setattr(attention_kernels, "MAX_SCORES", 1)
    check("attention", *randn(1, 131, 3 * 272, dtype=dtype, scale=2).chunk(3, -1), 1, dtype=dtype)


@precisions(*FORMATS)
class TestEightBits:
    @pytest.mark.parametrize("width", [64, 1280, 5760])
    def test_weights_round_as_the_reference_does(self, precision, width):
        weight = randn(5, width) * torch.logspace(-3, 2, 5, device=DEVICE).half()[:, None]
        weight[1] = 0
        (values, scale), expected = FUSED.quantize(weight), quantization.quantize(weight, precision)
        torch.testing.assert_close(scale, expected[1], rtol=1e-6, atol=0)
        assert (exact(values) != exact(expected[0])).float().mean() < 0.01  # but for ties
        assert relative_error(exact(Affine(values, None, scale)).weight, weight) < TOLERANCE[precision]

    def test_linear(self, precision, tile):
        x = FUSED.layer_norm(randn(2, 70, 192), layer(192), 1e-5, quantize=True)
        check("linear", x, quantised(layer(176, 192)), randn(2, 70, 176))
        check("linear", x[1:], quantised(layer(176, 192)))

    def test_conv(self, precision, tile):
        image = randn(2, 64, 9, 19)
        image[1, 0, 4, 4] = 100  # so that the two images' scales differ
        x = FUSED.group_norm(image, layer(64), 4, 1e-5, True, quantize=True)
        check("conv", x, quantised(layer(176, 64, 3, 3)), randn(2, 176, 9, 19))

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_a_value_that_is_not_finite_reaches_the_result(self, precision, bad):
        tokens, image = randn(1, 3, 256), randn(2, 128, 9, 9)
        tokens[0, 1, 70] = image[1, 70, 3, 3] = bad
        y = FUSED.linear(tokens, quantised(layer(16, 256)))
        assert y.isfinite().all(-1).tolist() == [[True, False, True]]
        x = FUSED.group_norm(image, layer(128), 4, 1e-5, True, quantize=True)
        assert FUSED.conv(x, quantised(layer(16, 128, 3, 3))).isfinite().flatten(1).all(1).tolist() == [
            True,
            False,
        ]


@precisions("int8")
class TestInt8:
    def test_the_rotation_is_a_hadamard_matrix_that_undoes_itself(self, precision):
        matrix = rotate(torch.eye(64))
        assert torch.equal(matrix.abs(), torch.full((64, 64), 1 / 8))
        assert torch.equal(matrix @ matrix.T, torch.eye(64)) and torch.equal(matrix, matrix.T)

    @pytest.mark.parametrize("skipped", [0, 64])
    def test_group_norm_fills_the_range_of_each_image(self, precision, skipped):
        x, norm = (
            randn(2, 128, 9, 19, mean=3),
            Affine(randn(128 + skipped, mean=1, scale=0.2), randn(128 + skipped)),
        )
        op, args = "group_norm", (x, norm, 4, 1e-5, True, None, True)
        if skipped:
            op, args = "concat_norm", (x, randn(2, skipped, 9, 19), norm, 4, 1e-5, True)
        y, expected = getattr(FUSED, op)(*args), getattr(REFERENCE, op)(*map(exact, args))
        y, expected = (y[1], expected[1]) if skipped else (y, expected)
        assert exact(y.values).abs().flatten(1).amax(1).tolist() == [127, 127]
        assert relative_error(exact(y), expected) < TOLERANCE[precision]

    def test_geglu(self, precision, tile):
        x, plain = FUSED.layer_norm(randn(2, 75, 64), layer(64), 1e-5, quantize=True), layer(352, 64)
        packed = quantised(Affine(*map(packing.interleave_gates, plain[:2])))
        expected = REFERENCE.geglu(exact(x), exact(quantised(plain)))
        assert relative_error(FUSED.geglu(x, packed), expected) < TOLERANCE[torch.float16]


@precisions("fp8")
@pytest.mark.usefixtures("precision")
class TestFp8:
    @pytest.mark.parametrize("aligned", [False, True])
    def test_geglu_never_saturates(self, tile, aligned):
        tokens, (weight, bias) = randn(1, 40, 64), layer(96, 64)[:2]
        weight[3] *= 1000
        if aligned:  # the worst case: a value row and its gate both point along a token
            weight[5] = weight[53] = F.layer_norm(tokens[0, 0].float(), [64])
        norm = Affine(torch.ones_like(tokens[0, 0]), torch.zeros_like(tokens[0, 0]))
        x = FUSED.layer_norm(tokens, norm, 1e-5, quantize=True)
        packed, scale, shrunk_bias, *_ = FUSED.quantize_feed_forward(weight, bias, randn(16, 48))
        y = FUSED.geglu(x, Affine(packed, shrunk_bias, scale))
        apart = packing.interleave_gates(torch.arange(96, device=DEVICE)).argsort()
        shrunk = Affine(packed.view(torch.int8)[apart].view(packed.dtype), shrunk_bias[apart], scale[apart])
        assert exact(y.values).abs().max() < quantization.FP8_MAX
        assert relative_error(exact(y), REFERENCE.geglu(exact(x), exact(shrunk))) < TOLERANCE["fp8"]

    @pytest.mark.parametrize(("width", "hidden"), [(16, 16), (80, 48), (320, 144)])
    def test_a_feed_forwards_weights_are_the_references(self, width, hidden):
        (weight, bias), out = layer(2 * hidden, width)[:2], randn(width, hidden)
        weight[3] *= 1000
        weight[5], bias[5] = 0, 0
        found = FUSED.quantize_feed_forward(weight, bias, out)
        expected = Ops.quantize_feed_forward(FUSED, weight, bias, out)
        for own, wanted in zip(found, expected, strict=True):
            if own.itemsize == 1:  # a value halfway between two may go to either
                assert (own.view(torch.int8) != wanted.view(torch.int8)).float().mean() < 0.01
            else:
                torch.testing.assert_close(own, wanted, rtol=1e-5, atol=0)

    @pytest.mark.parametrize(("keys", "head"), [(77, 64), (130, 64), (130, 40)])
    @pytest.mark.parametrize("rows", [1, 2])
    def test_attention_then_linear(self, keys, head, rows):
        q, (k, v) = randn(2, 70, 2 * head, scale=2), randn(2, keys, 4 * head, scale=2).chunk(2, -1)
        v[1, :, 3] = 5000  # far past FP8's range
        bound, out = v.abs().amax(1), quantised(layer(48, 2 * head))
        y = FUSED.attention(q, k, v, 2, bound=bound if rows == 2 else bound.amax(0, keepdim=True))
        expected = REFERENCE.linear(REFERENCE.attention(exact(q), exact(k), exact(v), 2), exact(out))
        for image, wanted in zip(FUSED.linear(y, out), expected, strict=True):
            assert relative_error(image, wanted) < TOLERANCE["fp8"]

    def test_the_bound_after_a_norm_holds_in_the_worst_case(self):
        tokens, norm = randn(1, 16, 64), Affine(randn(64, scale=0.01, mean=3), randn(64, scale=0.01))
        x = FUSED.layer_norm(tokens, norm, 1e-5, quantize=True)
        weight = REFERENCE.layer_norm(tokens[0], norm, 1e-5)  # each row points along a token
        largest = FUSED.linear(x, quantised(Affine(weight)))[0].abs().amax(0)
        share = largest / quantization.bound_after_norm(weight, *norm[:2])
        assert 0.8 < share.min() <= share.max() <= 1
