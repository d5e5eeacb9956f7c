"""The layers that networks share. Each declares its tensors, then looks them up in `w`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..ops.packing import fold_upsample, interleave_gates
from ..ops.quantization import FORMATS
from ..ops.reference import Affine, Ops
from .network import Scope, Tensors, stack_rows


def suits_eight_bits(ops: Ops, widths: Sequence[int]) -> bool:
    return bool(ops.precision and all(width % FORMATS[ops.precision].multiple == 0 for width in widths))


class BaseLayer:
    """Something with a weight and perhaps a bias."""

    def __init__(self, scope: Scope) -> None:
        self.ops = scope.ops
        self.keys: dict[str, str] = {}
        self.precision: str | None = None  # of a weight in 8 bits

    @property
    def quantized(self) -> bool:
        return self.precision is not None

    def scale_bias(self, scope: Scope, factor: float) -> None:
        """For an input that is held multiplied by `factor`, so that the output is too."""
        recipe = scope.recipes[self.keys["bias"]]
        scope.recipes[self.keys["bias"]] = replace(recipe, make=lambda *parts: recipe.make(*parts) * factor)

    def tensors(self, w: Tensors) -> Affine:
        return Affine(**{field: w[key] for field, key in self.keys.items()})

    def _declare_weight(
        self, scope: Scope, name: str, sources: Sequence[str], arrange: Callable[..., Tensor], quantize: bool
    ) -> None:
        """With `quantize`, it is in the ops' 8-bit format, if they have one that suits its widths."""
        if not (quantize and suits_eight_bits(self.ops, scope.shape(sources[0])[:2])):
            self.keys["weight"] = scope.declare(f"{name}.weight", sources, arrange)
            return

        def make(*parts: Tensor) -> tuple[Tensor, Tensor]:
            weight = arrange(*parts)
            if weight.ndim == 2:
                return self.ops.quantize(weight)
            weight = weight.movedim(1, -1)  # a convolution's channels come last, as in memory
            values, scale = self.ops.quantize(weight.flatten(1))
            return values.view(weight.shape).movedim(-1, 1), scale

        self.declare_quantized(scope, name, sources, make)

    def declare_quantized(
        self, scope: Scope, name: str, sources: Sequence[str], make: Callable[..., Any], first: int = 0
    ) -> None:
        """The weight and its scale are the results of `make` from `first` on."""
        assert self.ops.precision
        self.precision, dtype = self.ops.precision, FORMATS[self.ops.precision].dtype
        self.keys["weight"] = scope.declare(f"{name}.weight", sources, make, dtype, first)
        self.keys["scale"] = scope.declare(f"{name}.scale", sources, make, torch.float32, first + 1)


class Linear(BaseLayer):
    """One or more linears (or 1x1 convolutions) on the same input, packed into one.

    arrange: joins their rows in another order than one after another.
    """

    def __init__(
        self,
        scope: Scope,
        *names: str,
        quantize: bool = False,
        arrange: Callable[..., Tensor] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(scope)
        name = name or "_".join(names)
        weights = [f"{part}.weight" for part in names]
        self.width = sum(scope.shape(weight)[0] for weight in weights)
        self._declare_weight(scope, name, weights, arrange or _stacked_matrix, quantize)
        if scope.has(f"{names[0]}.bias"):
            biases = [f"{part}.bias" for part in names]
            self.keys["bias"] = scope.declare(f"{name}.bias", biases, arrange or stack_rows)

    def __call__(self, w: Tensors, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.linear(x, self.tensors(w), residual)


class GEGLU(Linear):
    """The first half of a feed-forward block. `out` is the second, since in FP8 they share a scale."""

    def __init__(self, scope: Scope, name: str, out: str) -> None:
        super().__init__(scope, name, quantize=True)
        weight, bias = f"{name}.weight", f"{name}.bias"
        if self.precision == "fp8":
            sources, make = [weight, bias, f"{out}.weight"], self.ops.quantize_feed_forward
            self.declare_quantized(scope, name, sources, make)
            scope.declare(bias, sources, make, torch.float32, part=2)
            self.out = Linear(scope, out)
            self.out.declare_quantized(scope, out, sources, make, first=3)
            return
        if scope.ops.fused:
            self._declare_weight(scope, name, [weight], interleave_gates, quantize=True)
            scope.declare(bias, make=interleave_gates)
        self.out = Linear(scope, out, quantize=True)

    def gate(self, w: Tensors, x: Tensor) -> Tensor:
        return self.ops.geglu(x, self.tensors(w))


class Conv(BaseLayer):
    def __init__(self, scope: Scope, name: str, bias: bool = True, quantize: bool = False) -> None:
        super().__init__(scope)
        self.width = scope.shape(f"{name}.weight")[0]
        self._declare_weight(scope, name, [f"{name}.weight"], _channels_last, quantize)
        if bias:
            self.keys["bias"] = scope.declare(f"{name}.bias")

    def __call__(self, w: Tensors, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.conv(x, self.tensors(w), residual)

    def downsample(self, w: Tensors, x: Tensor, centred: bool) -> Tensor:
        return self.ops.downsample(x, self.tensors(w), centred)


class Upsample(Conv):
    def __init__(self, scope: Scope, name: str = "conv") -> None:
        super().__init__(scope, name)
        if scope.ops.fused:
            self.keys["phases"] = scope.declare(f"{name}.phases", [f"{name}.weight"], fold_upsample)

    def to(self, w: Tensors, x: Tensor, size: Sequence[int]) -> Tensor:
        return self.ops.upsample(x, self.tensors(w), size)


class Norm(BaseLayer):
    def __init__(self, scope: Scope, name: str, eps: float) -> None:
        super().__init__(scope)
        self.eps = eps
        self.keys = {field: scope.declare(f"{name}.{field}") for field in ("weight", "bias")}


class LayerNorm(Norm):
    def __call__(self, w: Tensors, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.tensors(w), self.eps)

    def after(
        self,
        w: Tensors,
        linear: Linear,
        x: Tensor,
        residual: Tensor | None,
        quantize: bool = False,
        blank: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """`linear(x) + residual`, and its norm."""
        layers = linear.tensors(w), self.tensors(w)
        return self.ops.linear_norm(x, layers[0], residual, layers[1], self.eps, quantize, blank)


class GroupNorm(Norm):
    def __init__(
        self, scope: Scope, name: str, groups: int, eps: float, silu: bool = True, gain: float = 1.0
    ) -> None:
        super().__init__(scope, name, eps)
        self.groups, self.silu, self.gain = groups, silu, gain

    def __call__(self, w: Tensors, x: Tensor, shift: Tensor | None = None, quantize: bool = False) -> Tensor:
        norm = self.tensors(w)
        return self.ops.group_norm(x, norm, self.groups, self.eps, self.silu, shift, quantize, self.gain)

    def joining(self, w: Tensors, x: Tensor, skip: Tensor, quantize: bool) -> tuple[Tensor, Tensor]:
        return self.ops.concat_norm(x, skip, self.tensors(w), self.groups, self.eps, quantize)


class Resnet:
    """`conv1`'s bias is not applied here: it arrives in `shift`, with the time embedding if there is one.

    gain: multiplies the result of each norm.
    """

    def __init__(
        self, scope: Scope, groups: int, eps: float, quantize: bool = False, gain: float = 1.0
    ) -> None:
        self.norm1 = GroupNorm(scope, "norm1", groups, eps, gain=gain)
        self.conv1 = Conv(scope, "conv1", bias=False, quantize=quantize)
        self.norm2 = GroupNorm(scope, "norm2", groups, eps, gain=gain)
        self.conv2 = Conv(scope, "conv2", quantize=quantize)
        self.shortcut = Conv(scope, "conv_shortcut") if scope.has("conv_shortcut.weight") else None

    def __call__(self, w: Tensors, x: Tensor, shift: Tensor, skip: Tensor | None = None) -> Tensor:
        if skip is None:
            h = self.norm1(w, x, quantize=self.conv1.quantized)
        else:
            x, h = self.norm1.joining(w, x, skip, self.conv1.quantized)
        h = self.conv1(w, h)
        h = self.norm2(w, h, shift, quantize=self.conv2.quantized)
        return self.conv2(w, h, self.shortcut(w, x) if self.shortcut else x)


def _stacked_matrix(*parts: Tensor) -> Tensor:
    return stack_rows(*parts).flatten(1)


def _channels_last(weight: Tensor) -> Tensor:
    weight = weight[:, :, -1] if weight.ndim == 5 else weight  # for video. Only zeros precede a picture
    return weight.contiguous(memory_format=torch.channels_last)


def to_tokens(image: Tensor) -> Tensor:
    return image.flatten(2).transpose(1, 2)


def to_image(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)
