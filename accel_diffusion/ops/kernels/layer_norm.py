"""Layer norm, with the residual addition before it and the FP8 cast after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import packing
from ..reference import Affine
from .gpu import Gpu, Scaled, await_inputs
from .tiling import FP8_MAX

ROWS = tl.constexpr(4)  # a program, one for each warp


@triton.jit(do_not_specialize=["tokens"])
def _layer_norm(
    X, Residual, Weight, Bias, Y, YScale, tokens, eps,
    WIDTH: tl.constexpr, RUN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A token is held as several runs of channels, since a block would pad 1,280 to 2,048."""
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, RUN)[None, :]
    place = token.to(tl.int64) * WIDTH + lane
    weights, biases = (), ()
    if Weight is not None:
        for start in tl.static_range(0, WIDTH, RUN):
            channel = tl.broadcast_to(start + lane, (ROWS, RUN))
            weights += (tl.load(Weight + channel, channel < WIDTH, 0.0),)
            biases += (tl.load(Bias + channel, channel < WIDTH, 0.0),)
    await_inputs(OVERLAP)
    xs, total = (), tl.zeros((ROWS, RUN), tl.float32)
    for start in tl.static_range(0, WIDTH, RUN):
        inside = (token < tokens) & (start + lane < WIDTH)
        x = tl.load(X + place + start, inside, 0.0).to(tl.float32)
        if Residual is not None:
            x += tl.load(Residual + place + start, inside, 0.0).to(tl.float32)
        xs, total = xs + (x,), total + x
    ys = xs
    if Weight is not None:
        mean, squares = tl.sum(total, 1)[:, None] / WIDTH, tl.zeros_like(total)
        for start in tl.static_range(0, WIDTH, RUN):
            apart = tl.where(start + lane < WIDTH, xs[start // RUN] - mean, 0.0)
            squares += apart * apart
        ys, slope = (), tl.rsqrt(tl.sum(squares, 1)[:, None] / WIDTH + eps)
        for part in tl.static_range(len(xs)):
            ys += ((xs[part] - mean) * slope * weights[part].to(tl.float32) + biases[part].to(tl.float32),)
    shrink = 1.0
    if YScale is not None:  # by the token's length, which bounds every value and every product with it
        squares = tl.zeros_like(total)
        for part in tl.static_range(len(ys)):
            squares += ys[part] * ys[part]
        scale = tl.sqrt(tl.sum(squares, 1)[:, None] + 1e-20) / FP8_MAX
        tl.store(YScale + token, scale, token < tokens)
        shrink = 1 / scale
    for start in tl.static_range(0, WIDTH, RUN):
        inside = (token < tokens) & (start + lane < WIDTH)
        tl.store(Y + place + start, (ys[start // RUN] * shrink).to(Y.dtype.element_ty), inside)
        if Residual is not None:
            tl.store(X + place + start, xs[start // RUN].to(X.dtype.element_ty), inside)


def layer_norm(
    gpu: Gpu, x: Tensor, norm: Affine | None, eps: float, fp8: bool, residual: Tensor | None = None
) -> Tensor | Scaled:
    """Normalise contiguous `x` or, with no `norm`, only cast it. A `residual` is first added, in place."""
    width = x.shape[-1]
    tokens = x.numel() // width
    y = torch.empty_like(x, dtype=packing.FP8 if fp8 else None)
    scale = x.new_empty(tokens, dtype=torch.float32) if fp8 else None
    arguments = (x, residual, *(norm[:2] if norm else (None, None)), y, scale, tokens, eps)
    grid = (triton.cdiv(tokens, ROWS.value),)
    gpu.launch(_layer_norm, grid, *arguments, WIDTH=width, RUN=128 if width % 256 else 256)
    return y if scale is None else Scaled(y, scale, x.dtype)
