"""What the two matrix-product kernels share: the order of the tiles, and the arithmetic after the product.

A convolution is the sum over its taps of products with shifted patches of the image; descriptor loads fill
what lies outside with zeros. A linear is the case of one tap on an image one row high.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import packing
from .gpu import INTERPRETED

FP8_MAX = tl.constexpr(packing.FP8_MAX)
GATE_RUN = tl.constexpr(packing.GATE_RUN)
BAND = tl.constexpr(16)  # tiles that sweep the weights together, so that both stay in cache


class Tile(NamedTuple):
    """`patches` patches of `rows` x `columns` pixels, by `wide + narrow` outputs.

    The outputs come in two parts because SDXL's widths are multiples of 160, and blocks are powers of two.
    """

    rows: int
    columns: int
    patches: int
    wide: int
    narrow: int
    stages: int
    depth: int = 128  # bytes of each input pixel taken at a time
    splits: int = 1  # a small image's taps are shared among this many tiles, whose results lie side by side

    def needed(self, shape: tuple[int, ...], outputs: int) -> int:
        patches = shape[0] * -(-shape[1] // self.rows) * -(-shape[2] // self.columns)
        return -(-patches // self.patches) * -(-outputs // (self.wide + self.narrow)) * self.splits


@triton.jit
def split_tile(tile, down, across):
    """A tile's place in a grid that is walked band by band."""
    first = tile // (BAND * across) * BAND
    band, within = tl.minimum(down - first, BAND), tile - first * across
    return first + within % band, within // band


@triton.jit
def locate(patch, height, width, rows: tl.constexpr, columns: tl.constexpr):
    """A patch's image, and its first row and column."""
    if rows == 1:  # a linear, whose first loads need not wait for three divisions
        return patch * 0, patch * 0, patch * columns
    else:
        down, across = (height + rows - 1) // rows, (width + columns - 1) // columns
        return patch // (down * across), patch // across % down * rows, patch % across * columns


@triton.jit
def load_scales(XScale, YScale, b, token, batch, width, writes, SIDE: tl.constexpr):
    """FP8: what multiplies each pixel's products, and what multiplies its GEGLU result."""
    inside = (b < batch) & (token < width) if SIDE == 1 else (b < batch) & (token >= 0)
    scale = tl.load(XScale + (token if SIDE == 1 else token * 0 + b), inside, 1.0)
    reach = scale * scale * FP8_MAX + 1 / FP8_MAX  # see packing.geglu_reach
    if YScale is not None:
        tl.store(YScale + token, reach, inside & writes)
    return scale, 1 / reach


@triton.jit
def gelu(x, COARSE: tl.constexpr):
    """By tanh of an odd polynomial: within 3e-5 of the erf form, or 5e-4 if `COARSE`."""
    if COARSE:
        inner = x * (0.7978845608 + x * x * 0.0356774081)
    else:
        square = tl.minimum(x * x, 49.0)
        inner = x * (0.7975078843 + square * (0.0370056460 - square * 0.0003515168))
    if INTERPRETED:
        tanh = 2 / (1 + tl.exp(-2 * inner)) - 1
    else:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
    return x * (0.5 + 0.5 * tanh)


@triton.jit
def apply_gates(total, FP8: tl.constexpr):
    pixels: tl.constexpr = total.shape[0]
    width: tl.constexpr = total.shape[1]
    value, gate = total.reshape(pixels, width // (2 * GATE_RUN), 2, GATE_RUN).permute(0, 1, 3, 2).split()
    return (value * gelu(gate, FP8)).reshape(pixels, width // 2)
