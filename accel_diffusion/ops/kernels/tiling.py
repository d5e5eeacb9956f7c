"""What the two matrix-product kernels share: the order of the tiles, and the arithmetic after the product.

A convolution is the sum over its taps of products with shifted pixels, which are zero outside the image.
A linear is the case of one tap on an image one row high.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from .. import packing
from .eight_bits import FP8_MAX
from .gpu import INTERPRETED

GATE_RUN = tl.constexpr(packing.GATE_RUN)
BAND = tl.constexpr(16)  # about as many tiles sweep the weights together, so that both stay in cache


class Tile(NamedTuple):
    """`pixels` by `wide + narrow` outputs.

    The outputs come in two parts because SDXL's widths are multiples of 160, and blocks are powers of two.
    """

    pixels: int
    wide: int
    narrow: int
    warps: int  # that multiply
    depth: int  # bytes of each input pixel taken at a time
    stages: int
    blocks: int = 1  # that share a multiprocessor, and so its registers
    gluon: bool = False
    splits: int = 1  # a small image's taps are shared among this many tiles, whose results lie side by side

    @property
    def outputs(self) -> int:
        return self.wide + self.narrow

    def patch(self, side: int) -> tuple[int, int]:
        """The Gluon kernel takes its pixels as two patches, of this many rows and columns."""
        rows = 1 if side == 1 else 8
        return rows, self.pixels // 2 // rows

    def needed(self, size: tuple[int, ...], outputs: int, side: int) -> int:
        """How many tiles cover the product of a [batch, height, width] input."""
        pixels = math.prod(size)
        if self.gluon:
            rows, columns = self.patch(side)
            pixels = size[0] * -(-size[1] // rows) * rows * -(-size[2] // columns) * columns
        return -(-pixels // self.pixels) * -(-outputs // self.outputs) * self.splits


@triton.jit
def split_tile(tile, down, across, SIDE: tl.constexpr):
    """A tile's place in a grid that is walked band by band."""
    height = BAND  # a convolution has few weights, and no register to spare
    if SIDE == 1:  # bands of even height, since a thin last one would wait for the weights
        height = tl.cdiv(down, tl.maximum(tl.cdiv(down - BAND // 4, BAND), 1))
    first = tile // (height * across) * height
    band, within = tl.minimum(down - first, height), tile - first * across
    return first + within % band, within // band


@triton.jit
def geglu_scale(scale):
    """FP8: the scale of a token's GEGLU result, from that of the token. See `quantization.bound_gates`."""
    return scale * scale * FP8_MAX + 1 / FP8_MAX


@triton.jit
def activate(x, KIND: tl.constexpr, COARSE: tl.constexpr):
    """SiLU or GELU, as x times a tanh. GEGLU's is within 3e-5 of the erf form, or 5e-4 if `COARSE`."""
    if KIND == "swiglu":
        inner = 0.5 * x
    elif COARSE or KIND == "gelu_linear":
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
def apply_gates(total, KIND: tl.constexpr, COARSE: tl.constexpr):
    pixels: tl.constexpr = total.shape[0]
    width: tl.constexpr = total.shape[1]
    value, gate = total.reshape(pixels, width // (2 * GATE_RUN), 2, GATE_RUN).permute(0, 1, 3, 2).split()
    return (value * activate(gate, KIND, COARSE)).reshape(pixels, width // 2)
