"""The operations on Triton kernels, cuBLAS and cuDNN. Images keep channels last in memory throughout."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels.attention import attention, short_attention, wide_attention
from .kernels.elementwise import add_, gate
from .kernels.gpu import Gpu, Scaled, rehearse, rehearsing
from .kernels.group_norm import group_norm
from .kernels.layer_norm import layer_norm
from .kernels.matmul import matmul
from .kernels.tiling import Tile
from .reference import Affine, Ops
from .tiles import candidates, choose_blocks, choose_tile

Activation = Any  # a Tensor; or a Scaled, on its way to an FP8 layer


class FusedOps(Ops):
    fused = True
    rehearse = staticmethod(rehearse)

    def __init__(self, device: torch.device, fp8: bool = False) -> None:
        self.gpu, self.fp8 = Gpu.of(device), fp8
        self.phased = self.gpu.runs_gluon
        self._compiled: set[tuple[Any, ...]] = set()

    def linear(self, x: Activation, layer: Affine, residual: Tensor | None = None) -> Tensor:
        x = self._cast(x, layer)
        if tile := self._tile(_as_row(x), layer):
            y = _empty(x, *_values(x).shape[:-1], len(layer.weight))
            self._multiply(tile, _as_row(x), _one_tap(layer), _as_row(y), _as_row(residual))
            return y
        return add_(self.gpu, super().linear(x, layer), None, _dense(residual))

    def geglu(self, x: Activation, layer: Affine) -> Activation:
        tile = self._tile(_as_row(x), layer, gated=True)
        if tile is None:
            return gate(self.gpu, super().linear(x, layer))
        y: Activation = _values(x).new_empty(*_values(x).shape[:-1], len(layer.weight) // 2)
        if isinstance(x, Scaled):
            y = Scaled(y, torch.empty_like(x.scale), x.dtype)
        self._multiply(tile, _as_row(x), _one_tap(layer), _as_row(y))
        return y

    def layer_norm(self, x: Tensor, norm: Affine, eps: float, fp8: bool = False) -> Activation:
        return layer_norm(self.gpu, x.contiguous(), norm, eps, fp8)

    def linear_norm(
        self,
        x: Activation,
        layer: Affine,
        residual: Tensor | None,
        norm: Affine,
        eps: float,
        fp8: bool = False,
    ) -> tuple[Tensor, Activation]:
        x = self._cast(x, layer)
        if self._tile(_as_row(x), layer):
            return super().linear_norm(x, layer, residual, norm, eps, fp8)
        stream = super().linear(x, layer)
        return stream, layer_norm(self.gpu, stream, norm, eps, fp8, _dense(residual))

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool = False, reach: Tensor | None = None
    ) -> Activation:
        head, keys = q.shape[-1] // heads, k.shape[1]
        if causal or head % 8 or q.itemsize != 2:
            return super().attention(q, k, v, heads, causal)
        if heads == 1 and head > 256:
            return wide_attention(self.gpu, q, k, v)
        if keys <= 80 and head <= 128:
            return short_attention(self.gpu, q, k, v, heads, reach)
        if blocks := choose_blocks(self.gpu, keys, head):
            return attention(self.gpu, blocks, q, k, v, heads, reach)
        return super().attention(q, k, v, heads)

    def group_norm(
        self,
        x: Tensor,
        norm: Affine,
        groups: int,
        eps: float,
        silu: bool,
        shift: Tensor | None = None,
        fp8: bool = False,
    ) -> Activation:
        return _image(group_norm(self.gpu, _pixels(x), norm, groups, eps, silu, shift, fp8)[1])

    def concat_norm(
        self, x: Tensor, skip: Tensor, norm: Affine, groups: int, eps: float, fp8: bool = False
    ) -> tuple[Tensor, Activation]:
        joined, y = group_norm(self.gpu, _pixels(x), norm, groups, eps, True, None, fp8, _pixels(skip))
        return _image(joined), _image(y)

    def conv(self, x: Activation, layer: Affine, residual: Tensor | None = None) -> Tensor:
        x, residual, side = _pixels(x), _pixels(residual), layer.weight.shape[-1]
        if side == 1:
            return _image(self.linear(x, layer._replace(weight=layer.weight.flatten(1)), residual))
        taps = layer._replace(weight=_pixels(layer.weight))
        tile = self._tile(x, taps)
        if tile and tile.splits > 1:
            parts = x.new_empty(*x.shape[:-1], tile.splits * len(layer.weight))
            self._multiply(tile, x, Affine(taps.weight), parts, corner=(-1, -1))
            return _image(add_(self.gpu, parts, layer.bias, residual, tile.splits))
        if tile:
            y = _empty(x, *_values(x).shape[:-1], len(layer.weight))
            self._multiply(tile, x, taps, y, residual, corner=(-1, -1))
            return _image(y)
        return self._add(F.conv2d(_image(x), layer.weight, padding=1), layer.bias, residual)

    def downsample(self, x: Tensor, layer: Affine, centred: bool) -> Tensor:
        return self._add(super().downsample(x, layer._replace(bias=None), centred), layer.bias)

    def upsample(self, x: Tensor, layer: Affine, size: Sequence[int]) -> Tensor:
        assert layer.phases is not None
        doubles = tuple(size) == (2 * x.shape[2], 2 * x.shape[3])
        if doubles and not self.phased:
            return self._add(F.conv_transpose2d(x, layer.phases, stride=2, padding=1), layer.bias)
        tile = self._tile(_pixels(x), Affine(layer.phases[0, 0])) if doubles else None
        if tile is None:
            # Without the bias it is a resnet's convolution, whose kernels are already compiled.
            return self._add(super().upsample(x, layer._replace(bias=None), size), layer.bias)
        y = x.new_empty(len(x), *size, len(layer.weight))
        for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
            phase = Affine(layer.phases[i, j], layer.bias)
            self._multiply(tile, _pixels(x), phase, y[:, i::2, j::2], corner=(i - 1, j - 1))
        return _image(y)

    def _multiply(
        self,
        tile: Tile,
        x: Activation,
        layer: Affine,
        y: Activation,
        residual: Tensor | None = None,
        corner: tuple[int, int] = (0, 0),
    ) -> None:
        """A rehearsal compiles every tile, so that a later size does not have to wait for another."""
        (outputs, side), fp8 = layer.weight.shape[:2], isinstance(x, Scaled)
        form = outputs, side, fp8, _values(y).shape[-1] < outputs
        options = [tile]
        if rehearsing() and (kind := (*form, layer.bias is None, residual is None)) not in self._compiled:
            self._compiled.add(kind)
            options += [other for other, _ in candidates(self.gpu, *form)]
        for option in options:
            matmul(self.gpu, option, x, layer, y, residual, corner)

    def _cast(self, x: Activation, layer: Affine) -> Activation:
        """To FP8, if the layer needs that and whatever made `x` could not do it."""
        if layer.scale is None or isinstance(x, Scaled):
            return x
        return layer_norm(self.gpu, x.contiguous(), None, 0.0, fp8=True)

    def _add(self, image: Tensor, bias: Tensor | None, residual: Tensor | None = None) -> Tensor:
        return _image(add_(self.gpu, _pixels(image), bias, residual))

    def _tile(self, x: Activation, layer: Affine, gated: bool = False) -> Tile | None:
        if _values(x).itemsize > 2:
            return None
        side = layer.weight.shape[1] if layer.weight.ndim == 4 else 1
        return choose_tile(self.gpu, _values(x).shape, len(layer.weight), side, isinstance(x, Scaled), gated)


def _values(x: Activation) -> Tensor:
    return x.values if isinstance(x, Scaled) else x


def _empty(like: Activation, *shape: int) -> Tensor:
    return _values(like).new_empty(shape, dtype=like.dtype)


def _viewer(view: Any) -> Any:
    def apply(x: Activation) -> Activation:
        if x is None:
            return None
        return x._replace(values=view(x.values)) if isinstance(x, Scaled) else view(x)

    return apply


_dense = _viewer(Tensor.contiguous)
_pixels = _viewer(lambda x: x.permute(0, 2, 3, 1).contiguous())  # to [batch, height, width, channels]
_image = _viewer(lambda x: x.permute(0, 3, 1, 2))  # and back
_as_row = _viewer(lambda x: x.contiguous().view(1, 1, -1, x.shape[-1]))  # tokens as an image one row high


def _one_tap(layer: Affine) -> Affine:
    return layer._replace(weight=layer.weight[:, None, None])
