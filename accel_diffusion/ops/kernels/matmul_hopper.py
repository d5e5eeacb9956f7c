"""The matrix product on Hopper, in Gluon. A tile is two patches, and its warps have three roles.

The fetcher fills a ring of stages, and runs ahead across tiles. Each patch has a group of four warps that
multiplies, and one warp that serves it: the group then never waits for global memory.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .gpu import await_inputs
from .hopper import accumulator, advance, await_group, barriers, buffers, fetch, floats, retire, send, signal
from .tiling import activate, apply_gates, geglu_scale, split_tile

PATCHES = gl.constexpr(2)
LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))  # of a lone warp


@gluon.jit
def _as_matrix(patch):
    return patch.reshape([patch.shape[1] * patch.shape[2], patch.shape[3]])


@gluon.jit
def _locate(patch, height, width, rows: gl.constexpr, columns: gl.constexpr):
    """A patch's image, and its first row and column."""
    if rows == 1:  # a linear, whose first loads need not wait for three divisions
        return patch * 0, patch * 0, patch * columns
    else:
        down, across = (height + rows - 1) // rows, (width + columns - 1) // columns
        return patch // (down * across), patch // across % down * rows, patch % across * columns


@gluon.jit
def _fetch(X, Weights, ring, sizes, SIDE: gl.constexpr, OVERLAP: gl.constexpr):
    xs, ws, filled, drained = ring
    _, height, width, channels, _, top, left, down, across, taps = sizes
    wide: gl.constexpr = Weights[0].block_shape[0]
    span: gl.constexpr = wide + Weights[len(Weights) - 1].block_shape[0] * (len(Weights) - 1)
    nbytes: gl.constexpr = PATCHES * X.block_type.nbytes + Weights[0].block_type.nbytes // wide * span
    stage, phase = 0, 1
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        m, n = split_tile(tile, down, across, SIDE)
        first = 0
        if SIDE == 3:
            real = across * taps // 9
            first, n = n // real * taps, n % real
        corners = ()
        for p in gl.static_range(PATCHES):
            corners += (_locate(m * PATCHES + p, height, width, X.block_shape[1], X.block_shape[2]),)
        await_inputs(OVERLAP)
        for c in range(0, channels, X.block_shape[3]):
            for tap in range(first, first + (taps if SIDE == 3 else SIDE * SIDE)):
                full = filled.index(stage)
                mbarrier.wait(drained.index(stage), phase)
                mbarrier.expect(full, nbytes)
                for part in gl.static_range(len(Weights)):
                    place = [n * span + part * wide, tap * channels + c]
                    fetch(Weights[part], place, full, ws[part].index(stage))
                for p in gl.static_range(PATCHES):
                    b, i, j = corners[p]
                    corner = [b, i + top + tap // SIDE, j + left + tap % SIDE, c]
                    fetch(X, corner, full, xs.index(stage * PATCHES + p))
                stage, phase = advance(stage, phase, filled.shape[0])


@gluon.jit
def _load_vector(Values, Gate, first, outputs, vector):
    if Values is not None:
        channel = first + gl.arange(0, vector.shape[0], LANES)
        values = gl.load(Values + channel, channel < outputs, 0.0).to(gl.float32)
        if Gate is not None:
            values *= gl.load(Gate + channel, channel < outputs, 0.0).to(gl.float32)
        vector.store(values)


@gluon.jit
def _serve(
    p, Ys, Residuals, epilogue, sizes, XScale, WeightScale, Bias, Gate, YScale,
    SIDE: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """Load a patch's biases, scales and residual into shared memory, then store its result from there."""
    staging, biases, weight_scales, by_pixel, ready, staged = epilogue
    batch, height, width, _, outputs, _, _, down, across, _ = sizes
    wide: gl.constexpr = biases[0].shape[1]
    span: gl.constexpr = wide + biases[len(Ys) - 1].shape[1] * (len(Ys) - 1)
    fold: gl.constexpr = wide // Ys[0].block_shape[3]  # 2 with gates
    phase = 0
    await_inputs(OVERLAP)
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        m, n = split_tile(tile, down, across, SIDE)
        b, i, j = _locate(m * PATCHES + p, height, width, Ys[0].block_shape[1], Ys[0].block_shape[2])
        for part in gl.static_range(len(Ys)):
            _load_vector(Bias, Gate, n * span + part * wide, outputs, biases[part].index(p))
            _load_vector(WeightScale, Gate, n * span + part * wide, outputs, weight_scales[part].index(p))
        if XScale is not None:
            token = j + gl.arange(0, by_pixel.shape[1], LANES)
            inside = (b < batch) & (token < width) if SIDE == 1 else (b < batch) & (token >= 0)
            scale = gl.load(XScale + (token if SIDE == 1 else token * 0 + b), inside, 1.0)
            by_pixel.index(2 * p).store(scale)
            if YScale is not None:
                gl.store(YScale + token, geglu_scale(scale), inside & (n == 0))
                by_pixel.index(2 * p + 1).store(1 / geglu_scale(scale))
        tma.store_wait(0)
        if len(Residuals) == 0:
            signal(ready, p)
        else:
            await_group()
            mbarrier.expect(ready.index(p), Ys[0].block_type.nbytes // wide * span)
            for part in gl.static_range(len(Ys)):
                corner = [b, i, j, n * span + part * wide]
                fetch(Residuals[part], corner, ready.index(p), staging[part].index(p))

        mbarrier.wait(staged.index(p), phase)
        for part in gl.static_range(len(Ys)):
            send(Ys[part], [b, i, j, (n * span + part * wide) // fold], staging[part].index(p))
        phase ^= 1
    tma.store_wait(0)


@gluon.jit
def _await_products(totals, running: gl.constexpr):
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
    return _await_products(started, len(ws))


@gluon.jit
def _broadcast(vector, like, axis: gl.constexpr):
    return vector.load(gl.SliceLayout(axis, like.type.layout)).expand_dims(axis)


@gluon.jit
def _multiply(
    p, ring, epilogue, tiles, steps, BIAS: gl.constexpr, RESIDUAL: gl.constexpr, ACTIVATION: gl.constexpr
):
    xs, ws, filled, drained = ring
    staging, biases, weight_scales, by_pixel, ready, staged = epilogue
    eight_bits: gl.constexpr = xs.dtype.primitive_bitwidth == 8
    sums: gl.constexpr = gl.int32 if xs.dtype == gl.int8 else gl.float32
    stage, phase, epilogue_phase = 0, 0, 0
    for _tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        totals = ()
        for part in gl.static_range(len(ws)):
            totals += (
                gl.full(
                    [by_pixel.shape[1], ws[part].shape[1]],
                    0,
                    sums,
                    accumulator(ws[part].shape[1], xs.dtype),
                ),
            )
        totals = _issue(ring, stage, phase, totals, False, p)
        for _step in range(1, steps):
            previous = stage
            stage, phase = advance(stage, phase, filled.shape[0])
            totals = _issue(ring, stage, phase, totals, True, p)
            signal(drained, previous)
        mbarrier.wait(ready.index(p), epilogue_phase)
        totals = _await_products(totals, 0)
        signal(drained, stage)
        stage, phase = advance(stage, phase, filled.shape[0])

        for part in gl.static_range(len(ws)):
            y, out = totals[part].to(gl.float32), _as_matrix(staging[part].index(p))
            if eight_bits:
                weight_scale = _broadcast(weight_scales[part].index(p), y, 0)
                y *= _broadcast(by_pixel.index(2 * p), y, 1) * weight_scale
            if BIAS:
                y += _broadcast(biases[part].index(p), y, 0)
            if RESIDUAL:
                y += out.load(y.type.layout).to(gl.float32)
                if (
                    eight_bits and not BIAS
                ):  # or Triton 3.9 holds every residual and scale at once, and spills
                    y = hopper.warpgroup_mma_wait(0, deps=[y])
            if ACTIVATION == "gelu_linear":
                y = activate(y, ACTIVATION, True)
            elif ACTIVATION is not None:
                y = apply_gates(y, ACTIVATION, out.dtype.primitive_bitwidth == 8)
                y = gl.convert_layout(y, accumulator(out.shape[1], xs.dtype), assert_trivial=True)
                if out.dtype.primitive_bitwidth == 8:
                    y *= _broadcast(by_pixel.index(2 * p + 1), y, 1)
            out.store(y.to(out.dtype))
        hopper.fence_async_shared()
        signal(staged, p)
        epilogue_phase ^= 1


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
    X, W, Residual, Y, WNarrow, ResidualNarrow, YNarrow, XScale, WeightScale, Bias, Gate, YScale,
    batch, height, width, channels, outputs, top, left, taps,
    SIDE: gl.constexpr, STAGES: gl.constexpr, ACTIVATION: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    Weights, Residuals, Ys = _present(W, WNarrow), _present(Residual, ResidualNarrow), _present(Y, YNarrow)
    across = gl.cdiv(outputs, W.block_shape[0] + (0 if WNarrow is None else WNarrow.block_shape[0]))
    down = gl.cdiv(batch * gl.cdiv(height, X.block_shape[1]) * gl.cdiv(width, X.block_shape[2]), PATCHES)
    sizes = (batch, height, width, channels, outputs, top, left, down, across, taps)
    tiles, steps = down * across, taps * gl.cdiv(channels, X.block_shape[3])

    ws, staging, biases, weight_scales = (), (), (), ()
    for part in gl.static_range(len(Weights)):
        ws += (buffers(Weights[part], STAGES),)
        staging += (buffers(Ys[part], PATCHES),)
        biases += (floats(PATCHES, Weights[part].block_shape[0]),)  # what goes unused takes no room
        weight_scales += (floats(PATCHES, Weights[part].block_shape[0]),)
    by_pixel = floats(2 * PATCHES, X.block_shape[1] * X.block_shape[2])  # the scales of x, and of GEGLU
    ring = (buffers(X, STAGES * PATCHES), ws, barriers(STAGES, 1), barriers(STAGES, PATCHES))
    epilogue = (staging, biases, weight_scales, by_pixel, barriers(PATCHES, 1), barriers(PATCHES, 1))
    hopper.fence_async_shared()
    first, second = gl.to_tensor(0), gl.to_tensor(1)
    gl.warp_specialize(
        [
            (
                _multiply,
                (first, ring, epilogue, tiles, steps, Bias is not None, Residual is not None, ACTIVATION),
            ),
            (
                _multiply,
                (second, ring, epilogue, tiles, steps, Bias is not None, Residual is not None, ACTIVATION),
            ),
            (_fetch, (X, Weights, ring, sizes, SIDE, OVERLAP)),
            (
                _serve,
                (
                    first,
                    Ys,
                    Residuals,
                    epilogue,
                    sizes,
                    XScale,
                    WeightScale,
                    Bias,
                    Gate,
                    YScale,
                    SIDE,
                    OVERLAP,
                ),
            ),
            (
                _serve,
                (
                    second,
                    Ys,
                    Residuals,
                    epilogue,
                    sizes,
                    XScale,
                    WeightScale,
                    Bias,
                    Gate,
                    YScale,
                    SIDE,
                    OVERLAP,
                ),
            ),
        ],
        [4, 1, 1, 1],
        [232, 40, 40, 40],
    )
    retire(ring[2])
    retire(ring[3])
    retire(epilogue[4])
    retire(epilogue[5])
