"""One matrix product for linears, GEGLU and convolutions, in 16 or 8 bits.

A convolution is the sum over its taps of products with shifted tiles of the image; descriptor loads fill
what lies outside with zeros. A linear is the case of one tap on an image one row high. A tile is `WIDE +
NARROW` outputs wide, because SDXL's widths are multiples of 160 and Triton's blocks are powers of two.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import packing
from ..reference import Affine
from .gpu import INTERPRETED, Gpu, Scaled, await_inputs, describe

FP8_MAX = tl.constexpr(packing.FP8_MAX)
GATE_RUN = tl.constexpr(packing.GATE_RUN)
BAND = tl.constexpr(16)  # patches that sweep the weights together, so that both stay in cache


class Tile(NamedTuple):
    rows: int  # the patch of the image that one tile covers
    columns: int
    wide: int
    narrow: int
    depth: int  # bytes of each input row taken at a time
    warps: int
    stages: int
    resident: int = 1  # programs on each multiprocessor; 0 for one program a tile


@triton.jit
def gelu(x):
    # The normal distribution function as tanh of an odd polynomial: GELU within 3e-5 of the erf form.
    square = tl.minimum(x * x, 49.0)
    inner = x * (0.7975078843 + square * (0.0370056460 - square * 0.0003515168))
    if INTERPRETED:
        tanh = 2 * tl.sigmoid(2 * inner) - 1
    else:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
    return x * (0.5 + 0.5 * tanh)


@triton.jit
def _finish(total, Y, Residual, Bias, WeightScale, scale, shrink, b, i, j, n, outputs, GATED: tl.constexpr):
    pixels: tl.constexpr = total.shape[0]
    width: tl.constexpr = total.shape[1]
    channel = n + tl.arange(0, width)
    if WeightScale is not None:
        total *= scale[:, None] * tl.load(WeightScale + channel, channel < outputs, 0.0)[None, :]
    if Bias is not None:
        total += tl.load(Bias + channel, channel < outputs, 0.0).to(tl.float32)[None, :]
    if Residual is not None:
        total += Residual.load([b, i, j, n]).reshape(pixels, width).to(tl.float32)
    if GATED:
        value, gate = total.reshape(pixels, width // (2 * GATE_RUN), 2, GATE_RUN).permute(0, 1, 3, 2).split()
        total = (value * gelu(gate)).reshape(pixels, width // 2)
        n //= 2
        if WeightScale is not None:
            total *= shrink[:, None]
    Y.store([b, i, j, n], total.to(Y.dtype).reshape(Y.block_shape))


@triton.jit(do_not_specialize=["batch", "height", "width", "top", "left"])
def _matmul(
    X, XScale, W, WNarrow, WeightScale, Bias, Residual, ResidualNarrow, Y, YNarrow, YScale,
    batch, height, width, channels, outputs, top, left,
    SIDE: tl.constexpr, GATED: tl.constexpr, FLATTEN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    rows: tl.constexpr = X.block_shape[1]
    columns: tl.constexpr = X.block_shape[2]
    depth: tl.constexpr = X.block_shape[3]
    wide: tl.constexpr = W.block_shape[0]
    narrow: tl.constexpr = 0 if WNarrow is None else WNarrow.block_shape[0]
    across, down = tl.cdiv(width, columns), tl.cdiv(height, rows)
    patches, slices = batch * down * across, tl.cdiv(outputs, wide + narrow)
    steps = SIDE * SIDE * tl.cdiv(channels, depth)
    tl.assume(steps > 0)
    await_inputs(OVERLAP)

    for tile in tl.range(tl.program_id(0), patches * slices, tl.num_programs(0), flatten=FLATTEN):
        first = tile // (BAND * slices) * BAND
        band, within = tl.minimum(patches - first, BAND), tile - first * slices
        patch, n = first + within % band, within // band * (wide + narrow)
        b, i, j = patch // (down * across), patch // across % down * rows, patch % across * columns

        total = tl.zeros((rows * columns, wide), tl.float32)
        if WNarrow is not None:
            rest = tl.zeros((rows * columns, narrow), tl.float32)
        for step in range(steps):
            tap, c = step % (SIDE * SIDE), step // (SIDE * SIDE) * depth
            x = X.load([b, i + top + tap // SIDE, j + left + tap % SIDE, c]).reshape(rows * columns, depth)
            total = tl.dot(x, W.load([n, tap * channels + c]).T, total)
            if WNarrow is not None:
                rest = tl.dot(x, WNarrow.load([n + wide, tap * channels + c]).T, rest)

        scale, shrink = 1.0, 1.0
        if XScale is not None:
            token = j + tl.arange(0, rows * columns)
            if SIDE == 1:
                scale = tl.load(XScale + token, token < width, 1.0)
            else:
                scale = tl.load(XScale + b) + tl.zeros(token.shape, tl.float32)
            if GATED:  # `scale` is the token's length over FP8_MAX: see packing.geglu_reach
                reach = (scale * scale * (FP8_MAX * FP8_MAX) + 1) / FP8_MAX
                tl.store(YScale + token, reach, (token < width) & (n == 0))
                shrink = 1 / reach
        _finish(total, Y, Residual, Bias, WeightScale, scale, shrink, b, i, j, n, outputs, GATED)
        if WNarrow is not None:
            n += wide
            _finish(rest, YNarrow, ResidualNarrow, Bias, WeightScale, scale, shrink, b, i, j, n, outputs, GATED)


def count_tiles(shape: torch.Size | tuple[int, ...], outputs: int, tile: Tile) -> int:
    batch, height, width = shape[:3]
    patches = batch * -(-height // tile.rows) * -(-width // tile.columns)
    return patches * -(-outputs // (tile.wide + tile.narrow))


def matmul(
    gpu: Gpu,
    tile: Tile,
    x: Tensor | Scaled,
    layer: Affine,
    out: Tensor | Scaled,
    residual: Tensor | None = None,
    corner: tuple[int, int] = (0, 0),
) -> None:
    """`x`, `out` and `residual` are [batch, height, width, channels]; the weight is [out, side, side, in].

    `corner` is the first tap's offset. An `out` half as wide as the layer asks for GEGLU.
    """
    x, x_scale = x[:2] if isinstance(x, Scaled) else (x, None)
    out, out_scale = out[:2] if isinstance(out, Scaled) else (out, None)
    outputs, side, _, channels = layer.weight.shape
    fold, depth = outputs // out.shape[-1], tile.depth // x.itemsize
    patch, widths = [1, tile.rows, tile.columns], (tile.wide, tile.narrow)

    def pair(tensor: Tensor | None) -> list[TensorDescriptor | None]:
        return [_describe(tensor, [*patch, width // fold]) for width in widths]

    tiles = count_tiles(x.shape, outputs, tile)
    gpu.launch(
        _matmul,
        (min(tiles, tile.resident * gpu.multiprocessors or tiles),),
        _describe(x, [*patch, depth]),
        x_scale,
        *(_describe(layer.weight.flatten(1), [width, depth]) for width in widths),
        layer.scale,
        layer.bias,
        *pair(residual),
        *pair(out),
        out_scale,
        *x.shape,
        outputs,
        *corner,
        SIDE=side,
        GATED=fold == 2,
        FLATTEN=tile.resident == 1,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _describe(tensor: Tensor | None, block: list[int]) -> TensorDescriptor | None:
    return None if tensor is None or 0 in block else describe(tensor, block)
