"""The matrix product on every GPU. It reads through plain pointers, which become 16-byte `cp.async` loads.

On Hopper the weights, and a linear's input, come through descriptors instead. A tile is a run of pixels in
memory order, so no image size wastes any of it.
"""

import triton
import triton.language as tl

from .gpu import await_inputs
from .tiling import activate, apply_gates, geglu_scale, split_tile

BIAS, RESIDUAL = tl.constexpr(1), tl.constexpr(2)  # the bits of `adds`, which is no reason to compile


@triton.jit
def _taps_inside(pixel, height, width, top, left, SIDE: tl.constexpr):
    """For each pixel, a bit for each tap that falls inside its image."""
    row, column = pixel // width % height + top, pixel % width + left
    bits = tl.zeros_like(pixel)
    for tap in tl.static_range(SIDE * SIDE):
        i, j = row + tap // SIDE, column + tap % SIDE
        bits |= ((i >= 0) & (i < height) & (j >= 0) & (j < width)).to(tl.int32) << tap
    return bits


@triton.jit
def _rows(Matrix, first, rows, length, COUNT: tl.constexpr, DEPTH: tl.constexpr):
    """[COUNT, DEPTH] pointers. Rows past the end repeat the last, so that the loads need no mask."""
    row = tl.minimum(tl.arange(0, COUNT), rows - 1 - first)
    return Matrix + first.to(tl.int64) * length + (row[:, None] * length + tl.arange(0, DEPTH)[None, :])


@triton.jit
def _load(Blocks, pointers, first, start, within):
    if Blocks is not None:
        return Blocks.load([first, start])
    elif within is None:
        return tl.load(pointers + start)
    else:
        return tl.load(pointers + start, within, 0.0)


@triton.jit
def _vectors(WeightScale, Bias, Gate, adds, first, outputs, COUNT: tl.constexpr):
    """The weights' scales and the biases, for outputs from `first` on."""
    channel, scale = first + tl.arange(0, COUNT), 1.0
    if WeightScale is not None:
        scale = tl.load(WeightScale + channel, channel < outputs, 0.0)
    bias = tl.load(Bias + channel, (channel < outputs) & (adds & BIAS != 0), 0.0)
    if Gate is not None:
        gate = tl.load(Gate + channel, channel < outputs, 0.0).to(tl.float32)
        scale, bias = scale * gate, bias * gate
    return scale, bias


@triton.jit
def _columns(total, PART: tl.constexpr):
    """`total` as one, two or four blocks of `PART` columns. They stay in their registers."""
    parts = (total,)
    for _ in tl.static_range(total.shape[1] // PART // 2):
        halves = ()
        for i in tl.static_range(len(parts)):
            left, right = parts[i].reshape(total.shape[0], 2, parts[i].shape[1] // 2).permute(0, 2, 1).split()
            halves += (left, right)
        parts = halves
    return parts


@triton.jit
def _finish(total, first, outputs, places, scale, shrink, vectors, adds, ACTIVATION):
    """The epilogue, for outputs from `first` on."""
    residuals, rows, inside, width = places  # each pixel's pointers, whether it exists, and a row's length
    y, channel = total.to(tl.float32), first + tl.arange(0, total.shape[1])[None, :]
    if scale is not None:
        y = y * scale[:, None] * vectors[0][None, :]
    y += vectors[1].to(tl.float32)[None, :]
    if ACTIVATION == "gelu_linear":
        y = activate(y, ACTIVATION, True)
    if ACTIVATION == "geglu" or ACTIVATION == "swiglu":
        gated = apply_gates(y, ACTIVATION, shrink is not None)
        if shrink is not None:
            gated *= shrink[:, None]
        half = first // 2 + tl.arange(0, gated.shape[1])[None, :]
        tl.store(rows[:, None] + half, gated.to(rows.dtype.element_ty), inside[:, None] & (half < width))
    else:
        kept = inside[:, None] & (channel < outputs)
        if adds & RESIDUAL:
            y += tl.load(residuals[:, None] + channel, kept).to(tl.float32)
        tl.store(rows[:, None] + channel, y.to(rows.dtype.element_ty), kept)


@triton.jit(do_not_specialize=["batch", "height", "width", "top", "left", "taps", "adds"])
def matmul_portable(
    X, W, Residual, Y, XScale, WeightScale, Bias, Gate, YScale, XBlocks, WideBlocks, NarrowBlocks,
    y_row, y_pixel, batch, height, width, channels, outputs, top, left, taps, adds,
    SIDE: tl.constexpr, PIXELS: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr, DEPTH: tl.constexpr,
    EVEN: tl.constexpr, ACTIVATION: tl.constexpr, PART: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid's second axis splits the taps, `taps` to each. `EVEN`: `DEPTH` divides the channels.

    The epilogue takes `PART` outputs at a time: a large tile at once would spill registers.
    """
    sums: tl.constexpr = tl.int32 if X.dtype.element_ty == tl.int8 else tl.float32
    pixels = batch * height * width
    m, n = split_tile(tl.program_id(0), tl.cdiv(pixels, PIXELS), tl.cdiv(outputs, WIDE + NARROW), SIDE)
    pixel, first = m * PIXELS + tl.arange(0, PIXELS), n * (WIDE + NARROW)
    inside, xs = pixel < pixels, _rows(X, m * PIXELS, pixels, channels, PIXELS, DEPTH)
    if SIDE > 1:
        taps_inside = tl.where(inside, _taps_inside(pixel, height, width, top, left, SIDE), 0)[:, None]
    wide = tl.zeros((PIXELS, WIDE), sums)
    wide_rows = _rows(W, first, outputs, SIDE * SIDE * channels, WIDE, DEPTH)
    if NARROW:
        narrow = tl.zeros((PIXELS, NARROW), sums)
        narrow_rows = _rows(W, first + WIDE, outputs, SIDE * SIDE * channels, NARROW, DEPTH)
    # Asked for now, the epilogue's vectors cost it no wait. That pays if each thread holds one value.
    early: tl.constexpr = PART == WIDE and WIDE >= 128 and Gate is None
    if early:
        vectors = _vectors(WeightScale, Bias, Gate, adds, first, outputs, WIDE)

    await_inputs(OVERLAP)
    scale, shrink = None, None
    if XScale is not None:
        scale = tl.load(XScale + (pixel if SIDE == 1 else pixel // (height * width)), inside, 1.0)
    first_tap, count = tl.program_id(1) * taps if SIDE == 3 else 0, taps if SIDE == 3 else SIDE * SIDE
    for step in range(count * tl.cdiv(channels, DEPTH)):
        block = step // (SIDE * SIDE)
        if SIDE == 3:  # a split has 1, 3 or 9 taps, and dividing by a run-time number is slow
            block = tl.where(taps == 9, block, tl.where(taps == 3, step // 3, step))
        tap, start = first_tap + step - block * count, block * DEPTH
        within = None if EVEN else tl.arange(0, DEPTH)[None, :] < channels - start
        if SIDE == 1:
            x = _load(XBlocks, xs, m * PIXELS, start, within)
        else:
            present = (taps_inside >> tap) & 1 == 1
            offset = ((top + tap // SIDE) * width + left + tap % SIDE) * channels + start
            x = tl.load(xs + offset, present if EVEN else present & within, 0.0)
        start += tap * channels
        wide = tl.dot(x, _load(WideBlocks, wide_rows, first, start, within).T, wide, out_dtype=sums)
        if NARROW:
            w = _load(NarrowBlocks, narrow_rows, first + WIDE, start, within)
            narrow = tl.dot(x, w.T, narrow, out_dtype=sums)

    if YScale is not None:
        tl.store(YScale + pixel, geglu_scale(scale), inside & (n == 0))
        shrink = 1 / geglu_scale(scale)
    if SIDE == 2:  # one parity of a doubled image
        rows = Y + (pixel // width).to(tl.int64) * y_row + pixel % width * y_pixel
    else:
        rows = Y + pixel.to(tl.int64) * y_pixel + tl.program_id(1) * outputs
    places = (Residual + pixel.to(tl.int64) * outputs, rows, inside, y_pixel)
    parts = _columns(wide, PART)
    if NARROW:
        parts += (narrow,)
    for part in tl.static_range(len(parts)):
        if not early:
            vectors = _vectors(
                WeightScale, Bias, Gate, adds, first + part * PART, outputs, parts[part].shape[1]
            )
        _finish(parts[part], first + part * PART, outputs, places, scale, shrink, vectors, adds, ACTIVATION)
