"""One pass over tokens: gates, the residual addition, a norm and the cast to 8 bits, each optional."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quantization import FORMATS
from ..reference import Modulation
from .eight_bits import Quantized, dither, magnitude, rotate, round_to, scale_for
from .gpu import Gpu, await_inputs

WARP_CHANNELS = 1536  # the most that one warp holds of a token


@triton.jit
def _vector(Values, row, lane, WIDTH: tl.constexpr):
    """In runs, for each row of `lane`."""
    runs = ()
    if Values is not None:
        for start in tl.static_range(0, WIDTH, lane.shape[1]):
            runs += (tl.load(Values + row * WIDTH + start + lane, start + lane < WIDTH, 0.0),)
    return runs


@triton.jit
def _normalised(runs, lane, eps, WIDTH: tl.constexpr, CENTRED: tl.constexpr):
    mean, squares, result = 0.0, tl.zeros_like(runs[0]), ()
    if CENTRED:
        total = runs[0]
        for part in tl.static_range(1, len(runs)):
            total += runs[part]
        mean = tl.sum(total, 1)[:, None] / WIDTH
    for part in tl.static_range(len(runs)):
        apart = tl.where(part * lane.shape[1] + lane < WIDTH, runs[part] - mean, 0.0)
        squares += apart * apart
    slope = tl.rsqrt(tl.sum(squares, 1)[:, None] / WIDTH + eps)
    for part in tl.static_range(len(runs)):
        result += ((runs[part] - mean) * slope,)
    return result


@triton.jit
def _combined(runs, others, MULTIPLY: tl.constexpr):
    """`others` may be empty. Triton confuses two calls that differ only in which argument is empty."""
    if len(others) == 0:
        return runs
    else:
        result = ()
        for part in tl.static_range(len(runs)):
            other = others[part].to(tl.float32)
            result += (runs[part] * other if MULTIPLY else runs[part] + other,)
        return result


@triton.jit(do_not_specialize=["tokens", "blank", "second", "third"])
def _layer_norm(
    X, Fill, Logits, Gate, Residual, Sum, Weight, Bias, Y, YScale,
    tokens, blank, second, third, branch_eps, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, RUN: tl.constexpr, CENTRED: tl.constexpr, LEARNT: tl.constexpr,
    DITHERED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A token is held as several runs of channels, since a block would pad 1,280 to 2,048.

    `LEARNT`: `Weight` and `Bias` are a layer's own, and not computed by an earlier kernel.
    """
    dtype: tl.constexpr = Y.dtype.element_ty
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.broadcast_to(tl.arange(0, RUN)[None, :], (ROWS, RUN))
    place = token.to(tl.int64) * WIDTH + lane
    row = 0 if second is None else (token >= second).to(tl.int32) + (token >= third).to(tl.int32)
    if LEARNT:
        weights, biases = _vector(Weight, row, lane, WIDTH), _vector(Bias, row, lane, WIDTH)
    await_inputs(OVERLAP)
    xs, residuals = (), ()
    for start in tl.static_range(0, WIDTH, RUN):
        inside = (token < tokens) & (start + lane < WIDTH)
        if Fill is None:
            x = tl.load(X + place + start, inside, 0.0)
        else:
            x = tl.load(X + (place - blank.to(tl.int64) * WIDTH) + start, inside & (token >= blank), 0.0)
            x += tl.load(Fill + start + lane, inside & (token < blank), 0.0)
        x = x.to(tl.float32)
        if Logits is not None:
            x *= tl.sigmoid(tl.load(Logits + place + start, inside, 0.0).to(tl.float32))
        xs += (x,)
        if Residual is not None:
            residuals += (tl.load(Residual + place + start, inside, 0.0),)
    if branch_eps is not None:
        xs = _normalised(xs, lane, branch_eps, WIDTH, False)
    xs = _combined(_combined(xs, _vector(Gate, row, lane, WIDTH), True), residuals, False)
    ys = xs
    if Weight is not None:
        if not LEARNT:
            weights, biases = _vector(Weight, row, lane, WIDTH), _vector(Bias, row, lane, WIDTH)
        ys = _combined(_combined(_normalised(xs, lane, eps, WIDTH, CENTRED), weights, True), biases, False)
    shrink = 1.0
    if YScale is not None:
        ys, scale = _scaled(ys, dtype, LEARNT)
        if DITHERED:
            scale = dither(scale, token)
        tl.store(YScale + token, scale, token < tokens)
        shrink = 1 / scale
    for start in tl.static_range(0, WIDTH, RUN):
        inside = (token < tokens) & (start + lane < WIDTH)
        tl.store(Y + place + start, round_to(ys[start // RUN] * shrink, dtype), inside)
        if Residual is not None:
            tl.store(Sum + place + start, xs[start // RUN].to(Sum.dtype.element_ty), inside)


@triton.jit
def _scaled(runs, dtype: tl.constexpr, BY_LENGTH: tl.constexpr):
    """The runs as they are to be rounded, and each token's scale."""
    if dtype != tl.int8 and BY_LENGTH:  # the token's length, which also bounds every product with it
        squares = tl.zeros_like(runs[0])
        for part in tl.static_range(len(runs)):
            squares += runs[part] * runs[part]
        return runs, scale_for(magnitude(tl.sqrt(tl.sum(squares, 1)[:, None])), dtype)
    else:
        rotated, largest = (), tl.zeros_like(runs[0])
        for part in tl.static_range(len(runs)):
            rotated += (rotate(runs[part]) if dtype == tl.int8 else runs[part],)
            largest = tl.maximum(largest, tl.abs(rotated[part]), tl.PropagateNan.ALL)
        return rotated, scale_for(tl.max(magnitude(largest), 1)[:, None], dtype)


class Joining(NamedTuple):
    """How `x` joins a residual stream."""

    residual: Tensor | None = None
    fill: Tensor | None = None  # stands for each of the first tokens, where `x` has fewer than `residual`
    gate: Tensor | None = None
    eps: float | None = None  # of an RMS norm before the gate
    starts: Sequence[int] = ()  # as in `Modulation`, for the gate
    logits: Tensor | None = None  # one for each value of `x`, which their sigmoid multiplies first


ALONE = Joining()


def layer_norm(
    gpu: Gpu,
    x: Tensor,
    norm: Modulation | None,
    precision: str | None,
    joining: Joining = ALONE,
    learnt: bool = False,
    dithered: bool = False,
) -> tuple[Tensor, Tensor | Quantized]:
    """The stream that `x` joins, which may overwrite it, and its norm in `precision`. All are contiguous.

    With no `norm`, the stream is only cast. A `learnt` norm's FP8 scale bounds each token's length.
    """
    residual, fill, gate, branch_eps, gate_starts, logits = joining
    scale, shift, eps, centred, starts = norm or (None, None, 0.0, False, gate_starts)
    assert gate is None or list(starts) == list(gate_starts)
    total = x if residual is None or fill is None else torch.empty_like(residual)
    width, tokens = x.shape[-1], total.shape[:-1].numel()
    y = torch.empty_like(total, dtype=FORMATS[precision].dtype if precision else None)
    y_scale = x.new_empty(total.shape[:-1], dtype=torch.float32) if precision else None
    token_warps = 1 << ((width - 1) // WARP_CHANNELS).bit_length()
    rows = max(1, 4 // token_warps)
    gpu.launch(
        _layer_norm,
        (-(-tokens // rows),),
        *(x, fill, logits, gate, residual, None if residual is None else total, scale, shift, y, y_scale),
        *(
            tokens,
            tokens - x.shape[:-1].numel(),
            *([*starts, tokens][:2] if starts else (None, None)),
            branch_eps,
            eps,
        ),
        WIDTH=width,
        ROWS=rows,
        RUN=128 if width % 256 and token_warps == 1 else 256 * token_warps,
        CENTRED=centred,
        LEARNT=learnt,
        DITHERED=dithered,
        num_warps=rows * token_warps,
    )
    return total, y if y_scale is None else Quantized(y, y_scale, x.dtype)
