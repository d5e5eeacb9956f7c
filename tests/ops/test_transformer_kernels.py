"""The transformers' fused operations against the reference in FP32. On a GPU if there is one."""

import pytest
import torch

pytest.importorskip("triton")

from accel_diffusion.ops import packing
from accel_diffusion.ops.kernels import heads
from accel_diffusion.ops.kernels.heads import prepare_heads
from accel_diffusion.ops.quantization import rotate
from accel_diffusion.ops.reference import Affine, Branch, Modulation
from tests.helpers import relative_error
from tests.ops.kernel_checks import (
    DEVICE,
    FUSED,
    GPU,
    REFERENCE,
    TOLERANCE,
    check,
    exact,
    layer,
    precisions,
    quantised,
    randn,
)
from tests.ops.kernel_checks import precision as precision
from tests.ops.kernel_checks import seeded as seeded
from tests.ops.kernel_checks import tile as tile

ROUNDING = TOLERANCE[torch.float16]


def linear(outputs, inputs, bias=False):
    plain = layer(outputs, inputs)
    plain = plain if bias else plain._replace(bias=None)
    return quantised(plain) if FUSED.precision else plain


def tokens(count, width):
    """As a layer of the precision in use reads them."""
    x = randn(1, count, width)
    return FUSED._quantized(x) if FUSED.precision else x


def turns(count, head):
    angles = 6 * torch.rand(count, head // 2, device=DEVICE)
    return torch.stack([angles.cos(), angles.sin()], -1).flatten(1)


@precisions(None, "int8", "fp8")
def test_swiglu(tile, precision):
    x, plain = tokens(75, 64), linear(352, 64)
    interleaved = Affine(*(None if t is None else packing.interleave_gates(t) for t in plain))
    expected = REFERENCE.swiglu(exact(x), exact(plain))
    assert relative_error(FUSED.swiglu(x, interleaved), expected) < 2 * ROUNDING  # two factors


@precisions(None, "int8")
def test_gelu_linear(tile, precision):
    x, plain = tokens(75, 64), linear(176, 64, bias=True)
    assert relative_error(FUSED.gelu_linear(x, plain), REFERENCE.gelu_linear(*exact([x, plain]))) < ROUNDING


@precisions(None, "int8", "fp8")
@pytest.mark.parametrize("width", [64, 320, 6144])
def test_sigmoid_gate(precision, width):
    x, logits = randn(1, 5, width), randn(1, 5, width, scale=4)
    logits[0, 0, :2] = torch.tensor([-60_000, 60_000])
    found, expected = FUSED.sigmoid_gate(x, logits, True), REFERENCE.sigmoid_gate(*exact([x, logits]))
    assert relative_error(exact(found), expected) < TOLERANCE.get(precision, ROUNDING)


@precisions(None, "int8")
@pytest.mark.parametrize("starts", [(3,), (1, 7)])
def test_runs_of_tokens_take_their_own_modulation(precision, starts):
    stream, (gate, scale, shift) = randn(1, 9, 64), randn(3, len(starts) + 1, 64)
    x, projection = tokens(9, 64), linear(64, 64)
    branch, norm = (
        Branch([(x, projection)], gate, starts=starts),
        Modulation(scale, shift, 1e-6, True, starts),
    )
    for ops, given in ((FUSED, [stream, branch, norm]), (REFERENCE, exact([stream, branch, norm]))):
        found = ops.modulate(*given)[1]
        for row, run in enumerate(torch.arange(9).tensor_split(starts)):
            alone = (
                stream,
                Branch([(x, projection)], gate[row]),
                Modulation(scale[row], shift[row], 1e-6, True),
            )
            assert relative_error(found[:, run], REFERENCE.modulate(*exact(alone))[1][:, run]) < ROUNDING
    check("add_branch", stream, branch)


@precisions(None, "int8", "fp8")
@pytest.mark.parametrize("eps", [None, 1e-5])
def test_a_branch_of_two_linears(tile, precision, eps):
    terms = [(tokens(70, 64), linear(192, 64, bias=True)), (tokens(70, 128), linear(192, 128))]
    stream = randn(1, 70, 192)
    before = stream.clone()
    check("add_branch", stream, Branch(terms, randn(192), eps))
    assert torch.equal(stream, before)


@precisions(None, "int8", "fp8")
@pytest.mark.parametrize(("width", "centred"), [(64, True), (320, False), (3072, True), (3840, False)])
@pytest.mark.parametrize("branch", ["none", "plain", "gated", "normed"])
def test_modulate(precision, width, centred, branch):
    stream = randn(1, 5, width, mean=1)
    stream[0, 2, 7] = 10_000
    terms = [(tokens(5, 64), linear(width, 64))]
    options = {"plain": (), "gated": (randn(width),), "normed": (randn(width).float(), 1e-5)}
    branch = None if branch == "none" else Branch(terms, *options[branch])
    norm = Modulation(randn(width, mean=1), randn(width) if centred else None, 1e-6, centred)
    found = exact(FUSED.modulate(stream, branch, norm, quantize=True))
    expected = REFERENCE.modulate(*exact([stream, branch, norm]))
    for token in range(5):
        assert relative_error(found[0][0, token], expected[0][0, token]) < ROUNDING
        assert relative_error(found[1][0, token], expected[1][0, token]) < TOLERANCE.get(precision, ROUNDING)


ATTENTION = [((37,), 2, 2, 24), ((5, 130), 4, 1, 32), ((16, 3, 200), 2, 2, 128), ((128,), 2, 1, 128)]
if DEVICE.type == "cuda":  # several tiles for each multiprocessor, and more blocks than stages
    ATTENTION += [((77, 1200), 32, 8, 128)]


def attention_limit(head):
    """In 8 bits, queries and keys are each rounded to INT8; with FP8, weights and values are rounded too."""
    return (
        1.5 * TOLERANCE[FUSED.precision]
        if FUSED.precision and GPU.runs_gluon and head == 128
        else 2 * ROUNDING
    )


def attention_operands(counts, query_heads, key_heads, head):
    streams = [(tokens(count, 64), linear((query_heads + 2 * key_heads) * head, 64)) for count in counts]
    return (
        streams,
        randn(len(counts), 2, head, scale=0.3, mean=1),
        turns(sum(counts), head),
        query_heads,
        1e-6,
    )


@precisions(None, "int8", "fp8")
@pytest.mark.parametrize("shape", ATTENTION, ids=str)
def test_joint_attention(precision, shape):
    operands = attention_operands(*shape)
    expected = REFERENCE.joint_attention(*exact(operands))
    assert relative_error(FUSED.joint_attention(*operands), expected) < attention_limit(shape[-1])


@precisions(None, "int8", "fp8")
def test_cached_keys_and_values_are_attended_to_as_a_later_streams_are(precision):
    streams, norms, *rest = attention_operands((150, 140), 2, 1, 128)
    norms[1] = norms[0]
    made = FUSED.linear(*streams[1])
    expected = REFERENCE.joint_attention(*exact([[streams[0], (made, None)], norms, *rest]))
    whole = FUSED.joint_attention([(FUSED.linear(*streams[0]), None), (made, None)], norms, *rest)
    assert relative_error(whole, expected) < 2 * ROUNDING
    given = [streams[:1], norms[:1], *rest, None, made[..., 256:]]
    assert relative_error(REFERENCE.joint_attention(*exact(given)), expected[:, :150]) < 1e-5
    assert relative_error(FUSED.joint_attention(*given), expected[:, :150]) < attention_limit(128)


def test_joint_attention_with_a_bias():
    operands = attention_operands((40,), 4, 2, 128)
    bias = torch.full((40, 40), -torch.inf).triu(1).to(DEVICE, torch.float16)
    expected = REFERENCE.joint_attention(*exact([*operands, bias]))
    assert relative_error(FUSED.joint_attention(*operands, bias), expected) < 2 * ROUNDING


@precisions("int8", "fp8")
def test_heads_in_eight_bits_stand_for_those_in_sixteen(precision):
    qkv, rest = randn(150, 4 * 128), ([20, 150], randn(2, 2, 128, mean=1), turns(150, 128), 2, 1e-6)
    qkv[128:, -128:] *= 100
    found = exact(prepare_heads(GPU, qkv.clone(), *rest, precision))
    expected = prepare_heads(GPU, qkv, *rest, None)
    scales = found.scales.repeat_interleave(heads.BLOCK, 1).repeat_interleave(128, 0).T
    both = rotate(torch.cat(found[:2], 1) * scales[:150, :384])
    assert relative_error(both, torch.cat(expected[:2], 1)) < TOLERANCE["int8"]
    if precision == "fp8":
        v = (found.v.T * scales[:, 384:]).view(-1, 4, 2, 2, 128).transpose(1, 2).reshape(-1, 128)
        assert not v[150:].any()
        for block in (slice(128), slice(128, 150)):
            assert relative_error(v[block], expected.v[block]) < TOLERANCE["fp8"]
