"""The layers that the UNet, the VAE and CLIP share. Each declares its tensors, then looks them up in `w`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..ops import packing
from ..ops.packing import geglu_reach, interleave_gates, without_reach
from ..ops.reference import Affine
from .network import Scope, Tensors, stack_rows

FP8_ALIGNMENT = 16  # FP8 rows are fetched 16 bytes at a time


class Layer:
    """Something with a weight and perhaps a bias."""

    def __init__(self, scope: Scope) -> None:
        self.ops = scope.ops
        self.keys: dict[str, str] = {}
        self.fp8 = False

    def tensors(self, w: Tensors) -> Affine:
        return Affine(**{field: w[key] for field, key in self.keys.items()})

    def _declare_weight(
        self, scope: Scope, name: str, sources: Sequence[str], arrange: Callable[..., Tensor], fp8: bool
    ) -> None:
        widths = scope.shape(sources[0])[:2]
        self.fp8 = fp8 and scope.ops.fp8 and all(width % FP8_ALIGNMENT == 0 for width in widths)
        if not self.fp8:
            self.keys["weight"] = scope.declare(f"{name}.weight", sources, arrange)
            return
        self.keys["weight"] = scope.declare(
            f"{name}.weight", sources, lambda *parts: packing.to_fp8(arrange(*parts)), packing.FP8
        )
        self.keys["scale"] = scope.declare(
            f"{name}.scale", sources, lambda *parts: packing.fp8_scale(arrange(*parts)), torch.float32
        )


class Linear(Layer):
    """One or more linears (or 1x1 convolutions) on the same input, packed into one."""

    def __init__(self, scope: Scope, *names: str, fp8: bool = False) -> None:
        super().__init__(scope)
        name = "_".join(names)
        weights = [f"{part}.weight" for part in names]
        self.width = sum(scope.shape(weight)[0] for weight in weights)
        self._declare_weight(scope, name, weights, lambda *parts: stack_rows(*parts).flatten(1), fp8)
        if scope.has(f"{names[0]}.bias"):
            self.keys["bias"] = scope.declare(f"{name}.bias", [f"{part}.bias" for part in names])

    def __call__(self, w: Tensors, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.linear(x, self.tensors(w), residual)


class GEGLU(Linear):
    """The first half of a feed-forward block. `out` is the second, since in FP8 they share a scale."""

    def __init__(self, scope: Scope, name: str, out: str) -> None:
        super().__init__(scope, name, fp8=True)
        self.out = Linear(scope, out)
        both = weight, bias = f"{name}.weight", f"{name}.bias"
        if self.fp8:
            self._declare_weight(
                scope, name, both, lambda w, b: interleave_gates(without_reach(w, w, b)), True
            )
            scope.declare(bias, both, lambda w, b: interleave_gates(without_reach(b, w, b)), torch.float32)
            sources = [f"{out}.weight", *both]
            self.out._declare_weight(scope, out, sources, lambda o, w, b: o * geglu_reach(w, b), True)
        elif scope.ops.fused:
            scope.declare(weight, make=interleave_gates)
            scope.declare(bias, make=interleave_gates)

    def gate(self, w: Tensors, x: Tensor) -> Tensor:
        return self.ops.geglu(x, self.tensors(w))


class Conv(Layer):
    def __init__(self, scope: Scope, name: str, bias: bool = True, fp8: bool = False) -> None:
        super().__init__(scope)
        self.width = scope.shape(f"{name}.weight")[0]
        self._declare_weight(scope, name, [f"{name}.weight"], _channels_last, fp8)
        if bias:
            self.keys["bias"] = scope.declare(f"{name}.bias")

    def __call__(self, w: Tensors, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.conv(x, self.tensors(w), residual)

    def downsample(self, w: Tensors, x: Tensor, centred: bool) -> Tensor:
        return self.ops.downsample(x, self.tensors(w), centred)


class Upsample(Conv):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope, "conv")
        if scope.ops.fused:
            fold = packing.fold_upsample if scope.ops.phased else packing.transpose_upsample
            self.keys["phases"] = scope.declare("conv.phases", ["conv.weight"], fold)

    def to(self, w: Tensors, x: Tensor, size: Sequence[int]) -> Tensor:
        return self.ops.upsample(x, self.tensors(w), size)


class Norm(Layer):
    def __init__(self, scope: Scope, name: str, eps: float) -> None:
        super().__init__(scope)
        self.eps = eps
        self.keys = {field: scope.declare(f"{name}.{field}") for field in ("weight", "bias")}


class LayerNorm(Norm):
    def __call__(self, w: Tensors, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.tensors(w), self.eps)

    def after(
        self, w: Tensors, linear: Linear, x: Tensor, residual: Tensor | None, fp8: bool = False
    ) -> tuple[Tensor, Tensor]:
        """`linear(x) + residual`, and its norm."""
        return self.ops.linear_norm(x, linear.tensors(w), residual, self.tensors(w), self.eps, fp8)


class GroupNorm(Norm):
    def __init__(self, scope: Scope, name: str, groups: int, eps: float, silu: bool = True) -> None:
        super().__init__(scope, name, eps)
        self.groups, self.silu = groups, silu

    def __call__(self, w: Tensors, x: Tensor, shift: Tensor | None = None, fp8: bool = False) -> Tensor:
        return self.ops.group_norm(x, self.tensors(w), self.groups, self.eps, self.silu, shift, fp8)

    def joining(self, w: Tensors, x: Tensor, skip: Tensor, fp8: bool) -> tuple[Tensor, Tensor]:
        return self.ops.concat_norm(x, skip, self.tensors(w), self.groups, self.eps, fp8)


class Resnet:
    """`conv1`'s bias is not applied here: it arrives in `shift`, with the time embedding if there is one."""

    def __init__(self, scope: Scope, groups: int, eps: float, fp8: bool = False) -> None:
        self.norm1 = GroupNorm(scope, "norm1", groups, eps)
        self.conv1 = Conv(scope, "conv1", bias=False, fp8=fp8)
        self.norm2 = GroupNorm(scope, "norm2", groups, eps)
        self.conv2 = Conv(scope, "conv2", fp8=fp8)
        self.shortcut = Conv(scope, "conv_shortcut") if scope.has("conv_shortcut.weight") else None

    def __call__(self, w: Tensors, x: Tensor, shift: Tensor, skip: Tensor | None = None) -> Tensor:
        if skip is None:
            h = self.norm1(w, x, fp8=self.conv1.fp8)
        else:
            x, h = self.norm1.joining(w, x, skip, self.conv1.fp8)
        h = self.conv1(w, h)
        h = self.norm2(w, h, shift, fp8=self.conv2.fp8)
        return self.conv2(w, h, self.shortcut(w, x) if self.shortcut else x)


def _channels_last(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def to_tokens(image: Tensor) -> Tensor:
    return image.flatten(2).transpose(1, 2)


def to_image(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)
