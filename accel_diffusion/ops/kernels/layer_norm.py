"""Layer norm, with the residual addition before it and the FP8 cast after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import packing
from ..reference import Affine
from .gpu import Gpu, Scaled, await_inputs

FP8_MAX = tl.constexpr(packing.FP8_MAX)


@triton.jit
def _layer_norm(X, Residual, Weight, Bias, Y, YScale, width, eps, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    channel = tl.arange(0, BLOCK)
    inside, place = channel < width, tl.program_id(0).to(tl.int64) * width + channel
    await_inputs(OVERLAP)
    x = tl.load(X + place, inside, 0.0).to(tl.float32)
    weight, bias = tl.load(Weight + channel, inside, 0.0), tl.load(Bias + channel, inside, 0.0)
    if Residual is not None:
        x += tl.load(Residual + place, inside, 0.0).to(tl.float32)
        tl.store(X + place, x.to(X.dtype.element_ty), inside)
    x = tl.where(inside, x - tl.sum(x) / width, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / width + eps) * weight.to(tl.float32) + bias.to(tl.float32)
    if YScale is not None:  # by the token's length, which bounds every value and every product with it
        scale = tl.sqrt(tl.sum(y * y) + 1e-20) / FP8_MAX
        tl.store(YScale + tl.program_id(0), scale)
        y *= 1 / scale
    tl.store(Y + place, y.to(Y.dtype.element_ty), inside)


def layer_norm(
    gpu: Gpu, x: Tensor, norm: Affine, eps: float, fp8: bool, residual: Tensor | None = None, warps: int = 0
) -> Tensor | Scaled:
    """Normalise contiguous `x`. A `residual` is first added to `x`, in place."""
    width = x.shape[-1]
    tokens, block = x.numel() // width, triton.next_power_of_2(width)
    y = torch.empty_like(x, dtype=packing.FP8 if fp8 else None)
    scale = x.new_empty(tokens, dtype=torch.float32) if fp8 else None
    arguments = (x, residual, norm.weight, norm.bias, y, scale, width, eps)
    gpu.launch(_layer_norm, (tokens,), *arguments, BLOCK=block, num_warps=warps or max(1, block // 1024))
    return y if scale is None else Scaled(y, scale, x.dtype)
