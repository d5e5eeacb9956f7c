"""The steps from a block of values to FP8 or INT8, for every kernel that writes them. See `quantization`."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import quantization

FP8_MAX, INT8_MAX = tl.constexpr(quantization.FP8_MAX), tl.constexpr(quantization.INT8_MAX)
ROTATION, TINY = tl.constexpr(quantization.ROTATION), tl.constexpr(quantization.TINY)
DITHER = tl.constexpr(quantization.DITHER)


@dataclass(frozen=True)
class Quantized:
    """An 8-bit activation that stands for `values * scale`: one scale a token, or one an image."""

    values: Tensor
    scale: Tensor
    dtype: torch.dtype  # of what is computed from it

    def __getitem__(self, batch: slice) -> "Quantized":
        return replace(self, values=self.values[batch], scale=self.scale[batch])


@triton.jit
def rotate(x):
    """Each factor pairs a low bit of the channel, within a thread, with a high one, across threads."""
    bits = x.reshape(x.numel // ROTATION, 2, 2, 2, 2, 2, 2)
    for bit in tl.static_range(1, 4):
        bits -= 0.5 * tl.sum(tl.sum(bits, bit + 3, keep_dims=True), bit, keep_dims=True)
    return bits.reshape(x.shape)


@triton.jit
def magnitude(x):
    """The bits of |x|. Their maximum is a NaN's if there is one, where that of floats would drop it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest, dtype: tl.constexpr):
    """What brings `largest`, a `magnitude`, to the end of the range of `dtype`."""
    return (largest.to(tl.float32, bitcast=True) + TINY) / (INT8_MAX if dtype == tl.int8 else FP8_MAX)


@triton.jit
def dither(scale, row):
    """The scale of a row of FP8 weights. See `quantization.DITHER`."""
    return scale * (1 + (row * DITHER % 256).to(tl.float32) / 256)


@triton.jit
def round_to(x, dtype: tl.constexpr):
    if dtype == tl.int8:  # adding 1.5 * 2^23 leaves the nearest integer in the low bits, faster than `cvt`
        return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        return x.to(dtype)
