"""The two 8-bit formats. Neither is calibrated, and neither saturates.

INT8 first rotates each group of channels, in weights and activations alike. Products do not change, and an
outlier is spread over its group. Each row is then scaled by its largest value.

FP8 keeps its relative precision over a wide range, so an activation's scale need only bound its values.
The bounds here let a kernel write FP8 without first finding a maximum.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from .packing import interleave, interleave_gates

FP8_MAX, INT8_MAX = 448.0, 127.0
ROTATION = 64  # channels in a group
FP8_GROWTH = 1 + 2**-4  # the most that rounding to FP8 lengthens a vector
GEGLU_GROWTH = FP8_GROWTH**4  # rounded are the value's row, the gate's row, and the token in each product
# FP8 weights' scales are multiplied by factors from 1 to 2, this many 256ths apart, at no cost in precision.
# Otherwise weights that were stored in FP8 would lie on our grid, and a weak LoRA would be rounded away.
DITHER = 159
TINY = 1e-20  # keeps the scale of a row of zeros from being zero


class Format(NamedTuple):
    dtype: torch.dtype
    largest: float
    multiple: int  # of a layer's widths: rows are fetched 16 bytes at a time, and rotated in groups
    capability: int  # of the first GPUs that multiply it


FORMATS = {
    "fp8": Format(torch.float8_e4m3fn, FP8_MAX, 16, 89),
    "int8": Format(torch.int8, INT8_MAX, ROTATION, 80),
}


def rotate(x: Tensor) -> Tensor:
    """Multiply each group of channels by a Hadamard matrix that is its own inverse. The result is FP32.

    The matrix is the third Kronecker power of the reflection I - 1/2. Its rows all sum to -1, so a mean
    that the channels share stays spread over them. Each factor acts on two bits of a channel's number.
    """
    bits = x.float().reshape(-1, 2, 2, 2, 2, 2, 2)
    return reduce(lambda y, bit: y - 0.5 * y.sum((bit, bit + 3), keepdim=True), (1, 2, 3), bits).view(x.shape)


def quantize(rows: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    """A matrix in 8 bits, and the scale of each row."""
    integer = precision == "int8"
    rows = rotate(rows) if integer else rows.float()
    scale = (rows.abs().amax(1) + TINY) / FORMATS[precision].largest
    if not integer:
        scale *= 1 + torch.arange(len(rows), device=rows.device) * DITHER % 256 / 256
    rows = rows / scale[:, None]
    return (rows.round() if integer else rows).to(FORMATS[precision].dtype), scale


def bound_after_norm(weight: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """For each output of a linear that reads a layer norm, a bound on its size, by Cauchy-Schwarz."""
    longest_token = _length(shift).add(_length(gain, torch.inf), alpha=len(gain) ** 0.5)
    return _length(weight) * (longest_token * FP8_GROWTH**2)


def bound_gates(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A GEGLU layer in FP8, with its rows interleaved: the weight, its scale, the bias, and `bound`.

    For each output, |geglu(x)| <= bound * (|x|^2 + 1), by Cauchy-Schwarz. The layer's outputs are divided
    by `bound`, so a token's length alone gives their FP8 scale. The next layer's weights multiply it back.
    """
    bound = _length(weight).hypot(bias).view(2, -1).prod(0).mul(GEGLU_GROWTH).clamp_min(TINY)
    divisor = interleave(bound, torch.ones_like(bound))
    values, scale = quantize(interleave_gates(weight), "fp8")
    return values, scale / divisor, interleave_gates(bias) / divisor, bound


def _length(x: Tensor, order: float = 2) -> Tensor:
    return torch.linalg.vector_norm(x, order, dim=-1, dtype=torch.float32)
