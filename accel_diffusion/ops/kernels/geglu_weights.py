"""Makes a GEGLU layer's FP8 tensors in one launch, so that a LoRA switch does not wait for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import packing, quantization
from .eight_bits import TINY, dither, magnitude, round_to, scale_for
from .gpu import Gpu, await_inputs

GATE_RUN, GROWTH = tl.constexpr(packing.GATE_RUN), tl.constexpr(quantization.GEGLU_GROWTH)


@triton.jit
def _bound_gates(
    Weight, Bias, Values, Scale, NewBias, Bound,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one output's two rows: the value's and the gate's."""
    output, is_gate, column = tl.program_id(0), tl.arange(0, 2), tl.arange(0, BLOCK)[None, :]
    source = output + is_gate * tl.num_programs(0)
    target = (output // GATE_RUN * 2 + is_gate) * GATE_RUN + output % GATE_RUN
    await_inputs(OVERLAP)
    rows = tl.load(Weight + source[:, None] * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    bias = tl.load(Bias + source).to(tl.float32)
    value_length, gate_length = tl.sqrt(tl.sum(rows * rows, 1) + bias * bias).reshape(1, 2).split()
    bound = tl.maximum(value_length * gate_length * GROWTH, TINY)
    scale = dither(scale_for(tl.max(magnitude(rows), 1), Values.dtype.element_ty), target)
    values = round_to(rows * (1 / scale)[:, None], Values.dtype.element_ty)
    divisor = tl.where(is_gate == 0, bound, 1.0)
    tl.store(Values + target[:, None] * WIDTH + column, values, column < WIDTH)
    tl.store(Scale + target, scale / divisor)
    tl.store(NewBias + target, bias / divisor)
    tl.store(Bound + output + tl.arange(0, 1), bound)


def bound_gates(gpu: Gpu, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `quantization.bound_gates`. Both inputs are contiguous."""
    rows, width = weight.shape
    values = torch.empty_like(weight, dtype=quantization.FORMATS["fp8"].dtype)
    vectors = [weight.new_empty(length, dtype=torch.float32) for length in (rows, rows, rows // 2)]
    block = triton.next_power_of_2(width)
    gpu.launch(_bound_gates, (rows // 2,), weight, bias, values, *vectors, WIDTH=width, BLOCK=block)
    return values, vectors[0], vectors[1], vectors[2]
