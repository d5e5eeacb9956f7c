"""Group norm and SiLU on channels-last images, in three passes: sum, combine, apply. Small ones take one.

Sums are taken about each channel's first pixel, so that a mean far from zero costs no precision, and in a
fixed order, so that every run gives the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import packing
from ..reference import Affine
from .gpu import Gpu, Scaled, await_inputs
from .tiling import FP8_MAX

CHANNELS, PIXELS = tl.constexpr(64), tl.constexpr(64)  # one block
HELD = tl.constexpr(16384)  # a group of up to this many values takes one pass


@triton.jit
def _silu(x):
    return tl.fdiv(x, 1 + tl.exp(-x))


@triton.jit(do_not_specialize=["pixels", "run"])
def _sum(X, Sums, pixels, channels, run, OVERLAP: tl.constexpr):
    """Sums[batch, runs, 2, channels]: the sum and the sum of squares."""
    part, b = tl.program_id(1), tl.program_id(2).to(tl.int64)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    X += b * pixels * channels + channel[None, :]
    await_inputs(OVERLAP)
    pivot = tl.load(X, (channel < channels)[None, :], 0.0).to(tl.float32)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    squares = total
    for start in range(part * run, tl.minimum((part + 1) * run, pixels), PIXELS):
        pixel = (start + tl.arange(0, PIXELS))[:, None].to(tl.int64)
        inside = (pixel < pixels) & (channel < channels)[None, :]
        x = tl.where(inside, tl.load(X + pixel * channels, inside).to(tl.float32) - pivot, 0.0)
        total += x
        squares += x * x
    Sums += (b * tl.num_programs(1) + part) * 2 * channels + channel
    tl.store(Sums, tl.sum(total, 0), channel < channels)
    tl.store(Sums + channels, tl.sum(squares, 0), channel < channels)


@triton.jit(do_not_specialize=["pixels", "channels", "runs", "shift_stride"])
def _combine(
    X, Sums, Shift, Weight, Bias, Lines, Reach, pixels, channels, runs, shift_stride, eps,
    GROUP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Lines[batch, 2, channels]: slopes and intercepts. Reach[batch, groups] bounds the result."""
    group, b, size = tl.program_id(0), tl.program_id(1).to(tl.int64), channels // tl.num_programs(0)
    inside, channel = tl.arange(0, GROUP) < size, group * size + tl.arange(0, GROUP)
    total = tl.zeros((2048 // GROUP, GROUP), tl.float32)
    squares, largest = total, total
    await_inputs(OVERLAP)
    pivot = tl.load(X + b * pixels * channels + channel, inside, 0.0).to(tl.float32)
    weight = tl.load(Weight + channel, inside, 0.0).to(tl.float32)
    bias = tl.load(Bias + channel, inside, 0.0).to(tl.float32)
    origin = pivot
    if Shift is not None:
        origin += tl.load(Shift + b * shift_stride + channel, inside, 0.0).to(tl.float32)
    for start in range(0, runs, 2048 // GROUP):
        part = start + tl.arange(0, 2048 // GROUP)[:, None]
        place, present = (
            Sums + (b * runs + part) * 2 * channels + channel[None, :],
            inside[None, :] & (part < runs),
        )
        total += tl.load(place, present, 0.0)
        square = tl.load(place + channels, present, 0.0)
        squares, largest = squares + square, tl.maximum(largest, square)

    offset = tl.sum(total, 0) / pixels
    mean = tl.sum(origin + offset) / size
    apart = tl.where(inside, origin + offset - mean, 0.0)
    variance = tl.sum(tl.maximum(tl.sum(squares, 0) / pixels - offset * offset, 0.0) + apart * apart) / size
    slope = weight * tl.rsqrt(variance + eps)
    at_pivot = (origin - mean) * slope + bias
    tl.store(Lines + 2 * b * channels + channel, slope, inside)
    tl.store(Lines + (2 * b + 1) * channels + channel, at_pivot - pivot * slope, inside)
    if Reach is not None:  # no deviation is larger than the root of its run's sum of squares
        reach = tl.max(tl.abs(at_pivot) + tl.abs(slope) * tl.sqrt(tl.max(largest, 0)))
        tl.store(Reach + b * tl.num_programs(0) + group, reach)


@triton.jit(do_not_specialize=["pixels"])
def _apply(
    X, Lines, Reach, Y, YScale, pixels, channels, groups,
    SILU: tl.constexpr, GROUPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    b, blocks = tl.program_id(1).to(tl.int64), tl.cdiv(channels, CHANNELS)
    channel = (tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    pixel = (tl.program_id(0) // blocks * PIXELS + tl.arange(0, PIXELS))[:, None]
    place, inside = (b * pixels + pixel) * channels + channel, (pixel < pixels) & (channel < channels)
    await_inputs(OVERLAP)
    y = tl.load(X + place, inside).to(tl.float32)
    y *= tl.load(Lines + 2 * b * channels + channel, channel < channels)
    y += tl.load(Lines + (2 * b + 1) * channels + channel, channel < channels)
    if SILU:
        y = _silu(y)
    if Reach is not None:
        group = tl.arange(0, GROUPS)
        scale = (tl.max(tl.load(Reach + b * groups + group, group < groups, 0.0)) + 1e-20) / FP8_MAX
        tl.store(YScale + b, scale, tl.program_id(0) == 0)
        y *= 1 / scale
    tl.store(Y + place, y.to(Y.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["pixels", "shift_stride"])
def _whole(
    X, Shift, Weight, Bias, Y, pixels, shift_stride, eps,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, SILU: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One group of one image, held in registers."""
    b, lane, pixel = tl.program_id(1), tl.arange(0, LANES)[None, :], tl.arange(0, HELD // LANES)[:, None]
    channel, inside = tl.program_id(0) * SIZE + lane, (pixel < pixels) & (lane < SIZE)
    place = (b.to(tl.int64) * pixels + pixel) * WIDTH + channel
    await_inputs(OVERLAP)
    x = tl.load(X + place, inside, 0.0).to(tl.float32)
    weight, bias = tl.load(Weight + channel, lane < SIZE), tl.load(Bias + channel, lane < SIZE)
    if Shift is not None:
        x += tl.load(Shift + b * shift_stride + channel, lane < SIZE).to(tl.float32)
    x = tl.where(inside, x - tl.sum(tl.where(inside, x, 0.0)) / (pixels * SIZE), 0.0)
    y = x * (tl.rsqrt(tl.sum(x * x) / (pixels * SIZE) + eps) * weight.to(tl.float32)) + bias.to(tl.float32)
    tl.store(Y + place, (_silu(y) if SILU else y).to(Y.dtype.element_ty), inside)


def group_norm(
    gpu: Gpu, x: Tensor, norm: Affine, groups: int, eps: float, silu: bool, shift: Tensor | None, fp8: bool
) -> Tensor | Scaled:
    """`x` is contiguous [batch, height, width, channels]."""
    batch, height, width, channels = x.shape
    pixels, across = height * width, triton.cdiv(channels, CHANNELS.value)
    y = torch.empty_like(x, dtype=packing.FP8 if fp8 else None)
    shift_stride = 0 if shift is None or len(shift) == 1 else shift.stride(0)
    lanes = triton.next_power_of_2(channels // groups)
    if pixels * lanes <= HELD.value and not fp8:
        shape = {"WIDTH": channels, "SIZE": channels // groups, "LANES": lanes}
        gpu.launch(
            _whole,
            (groups, batch),
            x,
            shift,
            *norm[:2],
            y,
            pixels,
            shift_stride,
            eps,
            **shape,
            SILU=silu,
            num_warps=16,
        )
        return y

    blocks = triton.cdiv(pixels, PIXELS.value)
    run = PIXELS.value * triton.cdiv(blocks * across * batch, 4 * gpu.multiprocessors)
    runs = triton.cdiv(pixels, run)

    def floats(*shape: int) -> Tensor:
        return x.new_empty(shape, dtype=torch.float32)

    sums, lines = floats(batch, runs, 2, channels), floats(batch, 2, channels)
    reach, scale = (floats(batch, groups), floats(batch)) if fp8 else (None, None)
    gpu.launch(_sum, (across, runs, batch), x, sums, pixels, channels, run, num_warps=8)
    gpu.launch(
        _combine,
        (groups, batch),
        *(x, sums, shift, norm.weight, norm.bias, lines, reach, pixels, channels, runs, shift_stride, eps),
        GROUP=16 if channels // groups <= 16 else max(128, triton.next_power_of_2(channels // groups)),
    )
    gpu.launch(
        _apply,
        (across * blocks, batch),
        *(x, lines, reach, y, scale, pixels, channels, groups),
        SILU=silu,
        GROUPS=triton.next_power_of_2(groups),
    )
    return y if scale is None else Scaled(y, scale, x.dtype)
