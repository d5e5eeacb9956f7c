"""One product for linears, GEGLU and convolutions, in 16 or 8 bits: the launcher, and a portable kernel."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..reference import Affine
from .gpu import Gpu, Scaled, await_inputs, describe
from .tiling import Tile, apply_gates, load_scales, locate, split_tile


@triton.jit(do_not_specialize=["batch", "height", "width", "top", "left"])
def _matmul(
    X, W, Residual, Y, XScale, WeightScale, Bias, YScale, batch, height, width, channels, outputs, top, left,
    SIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    rows: tl.constexpr = X.block_shape[1]
    columns: tl.constexpr = X.block_shape[2]
    depth: tl.constexpr = X.block_shape[3]
    span: tl.constexpr = W.block_shape[0]
    fold: tl.constexpr = span // Y.block_shape[3]  # 2 for GEGLU
    down, across = batch * tl.cdiv(height, rows) * tl.cdiv(width, columns), tl.cdiv(outputs, span)
    await_inputs(OVERLAP)

    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        m, n = split_tile(tile, down, across)
        b, i, j = locate(m, height, width, rows, columns)
        y = tl.zeros((rows * columns, span), tl.float32)
        for step in range(SIDE * SIDE * tl.cdiv(channels, depth)):
            tap, c = step % (SIDE * SIDE), step // (SIDE * SIDE) * depth
            x = X.load([b, i + top + tap // SIDE, j + left + tap % SIDE, c]).reshape(rows * columns, depth)
            y = tl.dot(x, W.load([n * span, tap * channels + c]).T, y)

        channel = n * span + tl.arange(0, span)
        if XScale is not None:
            token = j + tl.arange(0, rows * columns)
            scale, shrink = load_scales(XScale, YScale, b, token, batch, width, n == 0, SIDE)
            y *= scale[:, None] * tl.load(WeightScale + channel, channel < outputs, 0.0)[None, :]
        if Bias is not None:
            y += tl.load(Bias + channel, channel < outputs, 0.0).to(tl.float32)[None, :]
        if Residual is not None:
            y += Residual.load([b, i, j, n * span]).reshape(y.shape).to(tl.float32)
        if fold == 2:
            y = apply_gates(y, XScale is not None)
            if XScale is not None:
                y *= shrink[:, None]
        Y.store([b, i, j, n * span // fold], y.to(Y.dtype).reshape(Y.block_shape))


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
    outputs, side = layer.weight.shape[:2]
    patch, depth, fold = [1, tile.rows, tile.columns], tile.depth // x.itemsize, -(-outputs // out.shape[-1])

    if tile.patches == 1:
        kernel, blocks, widths = _matmul, describe, [tile.wide]
        constants = {"num_warps": tile.rows * tile.columns // 16, "num_stages": tile.stages}
    else:
        from . import hopper, matmul_hopper  # Gluon changes between releases: import it only where chosen

        kernel, blocks, widths = matmul_hopper.matmul_hopper, hopper.describe, [tile.wide, tile.narrow]
        constants = {"taps": side * side // tile.splits, "STAGES": tile.stages}

    descriptors: list[Any] = [blocks(x, [*patch, depth])]
    for width in widths:
        operands = [
            (layer.weight.flatten(1), [width, depth]),
            (residual, [*patch, width]),
            (out, [*patch, width // fold]),
        ]
        descriptors += [blocks(t, block) if width and t is not None else None for t, block in operands]
    grid = (min(tile.needed(x.shape, outputs), gpu.multiprocessors),)
    pointers = (x_scale, layer.scale, layer.bias, out_scale)
    gpu.launch(
        kernel,
        grid,
        *descriptors,
        *pointers,
        *x.shape,
        outputs * tile.splits,
        *corner,
        SIDE=side,
        **constants,
    )
