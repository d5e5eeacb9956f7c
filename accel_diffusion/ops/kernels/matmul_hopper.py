"""The matrix product on Hopper, in Gluon: each of two groups of warps multiplies one patch.

The fetcher runs ahead across tiles, so the next tile is waiting when a group has stored the last.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .gpu import await_inputs
from .hopper import accumulator, advance, await_group, barriers, buffers, fetch, release, retire, send
from .tiling import apply_gates, load_scales, locate, split_tile

PATCHES = gl.constexpr(2)


@gluon.jit
def _as_matrix(patch):
    return patch.reshape([patch.shape[1] * patch.shape[2], patch.shape[3]])


@gluon.jit
def _fetch(X, Weights, ring, sizes, SIDE: gl.constexpr, OVERLAP: gl.constexpr):
    xs, ws, filled, drained = ring
    _, height, width, channels, _, top, left, down, across, taps = sizes
    wide: gl.constexpr = Weights[0].block_shape[0]
    outputs: gl.constexpr = wide + Weights[len(Weights) - 1].block_shape[0] * (len(Weights) - 1)
    nbytes: gl.constexpr = PATCHES * X.block_type.nbytes + Weights[0].block_type.nbytes // wide * outputs
    stage, phase = 0, 1
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        m, n = split_tile(tile, down, across)
        first = 0
        if SIDE == 3:
            real = across * taps // 9
            first, n = n // real * taps, n % real
        corners = ()
        for p in gl.static_range(PATCHES):
            corners += (locate(m * PATCHES + p, height, width, X.block_shape[1], X.block_shape[2]),)
        await_inputs(OVERLAP)  # the other warps touch memory only after these loads have arrived
        for c in range(0, channels, X.block_shape[3]):
            for tap in range(first, first + (taps if SIDE == 3 else SIDE * SIDE)):
                full = filled.index(stage)
                mbarrier.wait(drained.index(stage), phase)
                mbarrier.expect(full, nbytes)
                for part in gl.static_range(len(Weights)):
                    place = [n * outputs + part * wide, tap * channels + c]
                    fetch(Weights[part], place, full, ws[part].index(stage))
                for p in gl.static_range(PATCHES):
                    b, i, j = corners[p]
                    corner = [b, i + top + tap // SIDE, j + left + tap % SIDE, c]
                    fetch(X, corner, full, xs.index(stage * PATCHES + p))
                stage, phase = advance(stage, phase, filled.shape[0])


@gluon.jit
def _settle(totals, running: gl.constexpr):
    if len(totals) == 1:
        return (hopper.warpgroup_mma_wait(running, deps=totals),)
    else:
        return hopper.warpgroup_mma_wait(running, deps=totals)


@gluon.jit
def _issue(ring, stage, phase, totals, add, p):
    """Start one stage's products, and wait for those of the stage before."""
    xs, ws, filled, _ = ring
    mbarrier.wait(filled.index(stage), phase)
    x, started = _as_matrix(xs.index(stage * PATCHES + p)), ()
    for part in gl.static_range(len(ws)):
        w = ws[part].index(stage).permute((1, 0))
        started += (hopper.warpgroup_mma(x, w, totals[part], use_acc=add, is_async=True),)
    return _settle(started, len(ws))


@gluon.jit
def _per_channel(Values, first, outputs, width: gl.constexpr, absent: gl.constexpr):
    channel = first + gl.arange(0, width, gl.BlockedLayout([2], [32], [4], [0]))
    if Values is None:
        return gl.full([width], absent, gl.float32, channel.type.layout)
    else:
        return gl.load(Values + channel, channel < outputs, 0.0)


@gluon.jit
def _spread(values, like, axis: gl.constexpr):
    return gl.convert_layout(values, gl.SliceLayout(axis, like.type.layout)).to(gl.float32).expand_dims(axis)


@gluon.jit
def _multiply(p, work, XScale, WeightScale, Bias, YScale, SIDE: gl.constexpr):
    Ys, Residuals, ring, staging, arrived, sizes = work
    xs, ws, filled, drained = ring
    batch, height, width, channels, outputs, _, _, down, across, taps = sizes
    steps = taps * gl.cdiv(channels, xs.shape[4])
    parts: gl.constexpr = len(ws)
    pixels: gl.constexpr = xs.shape[2] * xs.shape[3]
    wide: gl.constexpr = ws[0].shape[1]
    span: gl.constexpr = wide + ws[parts - 1].shape[1] * (parts - 1)
    fold: gl.constexpr = wide // Ys[0].block_shape[3]  # 2 for GEGLU
    stage, phase, residual_phase = 0, 0, 0
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        totals = ()
        for part in gl.static_range(parts):
            totals += (
                gl.full([pixels, ws[part].shape[1]], 0, gl.float32, accumulator(ws[part].shape[1], xs.dtype)),
            )
        totals = _issue(ring, stage, phase, totals, False, p)

        # Ask now for all that the end of the tile needs, while the first products run.
        m, n = split_tile(tile, down, across)
        b, i, j = locate(m * PATCHES + p, height, width, xs.shape[2], xs.shape[3])
        tma.store_wait(0)
        if len(Residuals) > 0:
            mbarrier.expect(arrived.index(p), Ys[0].block_type.nbytes // wide * span)
            for part in gl.static_range(parts):
                corner = [b, i, j, n * span + part * wide]
                fetch(Residuals[part], corner, arrived.index(p), staging[part].index(p))
        biases, weight_scales = (), ()
        for part in gl.static_range(parts):
            biases += (_per_channel(Bias, n * span + part * wide, outputs, ws[part].shape[1], 0.0),)
            weight_scales += (
                _per_channel(WeightScale, n * span + part * wide, outputs, ws[part].shape[1], 1.0),
            )
        if XScale is not None:
            token = j + gl.arange(0, pixels, gl.SliceLayout(1, accumulator(wide, xs.dtype)))
            scale, shrink = load_scales(XScale, YScale, b, token, batch, width, n == 0, SIDE)

        for _step in range(1, steps):
            previous = stage
            stage, phase = advance(stage, phase, filled.shape[0])
            totals = _issue(ring, stage, phase, totals, True, p)
            release(drained, previous)
        totals = _settle(totals, 0)
        release(drained, stage)
        stage, phase = advance(stage, phase, filled.shape[0])

        if len(Residuals) > 0:
            mbarrier.wait(arrived.index(p), residual_phase)
            residual_phase ^= 1
        for part in gl.static_range(parts):
            y, out = totals[part], _as_matrix(staging[part].index(p))
            if XScale is not None:
                y *= _spread(scale, y, 1) * _spread(weight_scales[part], y, 0)
            if Bias is not None:
                y += _spread(biases[part], y, 0)
            if len(Residuals) > 0:
                y += out.load(y.type.layout).to(gl.float32)
            if fold == 2:
                y = gl.convert_layout(
                    apply_gates(y), accumulator(out.shape[1], xs.dtype), assert_trivial=True
                )
                if XScale is not None:
                    y *= _spread(shrink, y, 1)
            out.store(y.to(out.dtype))
        hopper.fence_async_shared()
        await_group()
        for part in gl.static_range(parts):
            corner = [b, i, j, (n * span + part * wide) // fold]
            send(Ys[part], corner, staging[part].index(p))
    tma.store_wait(0)


@gluon.jit
def _present(wide, narrow):
    parts = ()
    if wide is not None:
        parts += (wide,)
    if narrow is not None:
        parts += (narrow,)
    return parts


@gluon.jit(do_not_specialize=["batch", "height", "width", "top", "left", "taps"])
def matmul_hopper(
    X, W, Residual, Y, WNarrow, ResidualNarrow, YNarrow, XScale, WeightScale, Bias, YScale,
    batch, height, width, channels, outputs, top, left, taps,
    SIDE: gl.constexpr, STAGES: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    Weights, Residuals, Ys = _present(W, WNarrow), _present(Residual, ResidualNarrow), _present(Y, YNarrow)
    across = gl.cdiv(outputs, W.block_shape[0] + (0 if WNarrow is None else WNarrow.block_shape[0]))
    down = gl.cdiv(batch * gl.cdiv(height, X.block_shape[1]) * gl.cdiv(width, X.block_shape[2]), PATCHES)
    sizes = (batch, height, width, channels, outputs, top, left, down, across, taps)

    ws, staging = (), ()
    for part in gl.static_range(len(Weights)):
        ws += (buffers(Weights[part], STAGES),)
        staging += (buffers(Ys[part], PATCHES),)
    ring = (buffers(X, STAGES * PATCHES), ws, barriers(STAGES, 1), barriers(STAGES, PATCHES))
    work = (Ys, Residuals, ring, staging, barriers(PATCHES, 1), sizes)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (gl.to_tensor(0), work, XScale, WeightScale, Bias, YScale, SIDE)),
            (_multiply, (gl.to_tensor(1), work, XScale, WeightScale, Bias, YScale, SIDE)),
            (_fetch, (X, Weights, ring, sizes, SIDE, OVERLAP)),
        ],
        [4, 1],
        [232, 40],
    )
    retire(ring[2])
    retire(ring[3])
    retire(work[4])
