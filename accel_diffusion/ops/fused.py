"""The operations on Triton kernels, cuBLAS and cuDNN. Images keep channels last in memory throughout."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels.attention import attention, short_attention, wide_attention
from .kernels.eight_bits import Quantized
from .kernels.elementwise import add_, gate
from .kernels.geglu_weights import bound_gates
from .kernels.gpu import Gpu, precompile, precompiling
from .kernels.group_norm import group_norm
from .kernels.heads import prepare_heads
from .kernels.layer_norm import Joining, layer_norm
from .kernels.matmul import Epilogue, matmul
from .kernels.tiling import Tile
from .reference import Affine, Branch, Modulation, Ops
from .tiles import Product, TileChooser, choose_blocks, takes_gluon_attention

Activation = Any  # a Tensor; or a Quantized, on its way to an 8-bit layer


class FusedOps(Ops):
    fused = True
    precompile = staticmethod(precompile)

    def __init__(self, device: torch.device, precision: str | None = None, tiles: TileChooser | None = None):
        self.precision, self.tiles = precision, tiles or TileChooser(Gpu.of(device))
        self.gpu = self.tiles.gpu
        self._precompiled: set[Product] = set()

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        rows = self._quantized(weight, dithered=self.precision == "fp8")
        return rows.values, rows.scale

    def quantize_feed_forward(self, weight: Tensor, bias: Tensor, out: Tensor) -> tuple[Tensor, ...]:
        *gated, bound = bound_gates(self.gpu, weight.contiguous(), bias.contiguous())
        rows = self._quantized(out, dithered=True, gate=bound)
        return *gated, rows.values, rows.scale

    def linear(self, x: Activation, layer: Affine, residual: Tensor | None = None) -> Tensor:
        y, residual = self._linear("linear", x, layer, residual)
        return add_(self.gpu, y, None, residual)

    def geglu(self, x: Activation, layer: Affine) -> Activation:
        return self._activated("geglu", x, layer)

    def swiglu(self, x: Activation, layer: Affine) -> Tensor:
        return self._activated("swiglu", x, layer)

    def gelu_linear(self, x: Activation, layer: Affine) -> Tensor:
        return self._activated("gelu_linear", x, layer)

    def sigmoid_gate(self, x: Tensor, logits: Tensor, quantize: bool = False) -> Activation:
        joining = Joining(logits=logits.contiguous())
        return layer_norm(self.gpu, x.contiguous(), None, self._precision(quantize), joining)[1]

    def layer_norm(self, x: Tensor, norm: Affine, eps: float, quantize: bool = False) -> Activation:
        return self._layer_norm(x.contiguous(), norm, eps, quantize, Joining())[1]

    def linear_norm(
        self,
        x: Activation,
        layer: Affine,
        residual: Tensor | None,
        norm: Affine,
        eps: float,
        quantize: bool = False,
        blank: int = 0,
    ) -> tuple[Tensor, Activation]:
        if blank:  # the layer makes its bias of each row of zeros
            y, residual = self._linear("linear", x, layer, None)[0], _dense(residual)
        else:
            y, residual = self._linear("linear_norm", x, layer, residual)
        return self._layer_norm(y, norm, eps, quantize, Joining(residual, layer.bias if blank else None))

    def add_branch(self, stream: Tensor, branch: Branch) -> Tensor:
        y, joining = self._branch(stream, branch)
        return y if joining.residual is None else layer_norm(self.gpu, y, None, None, joining)[0]

    def modulate(
        self, stream: Tensor, branch: Branch | None, norm: Modulation, quantize: bool = False
    ) -> tuple[Tensor, Activation]:
        y, joining = self._branch(stream, branch or Branch([]))
        return layer_norm(self.gpu, y, norm, self._precision(quantize), joining)

    def joint_attention(
        self,
        streams: Sequence[tuple[Activation, Affine | None]],
        norms: Tensor,
        rope: Tensor,
        heads: int,
        eps: float,
        bias: Tensor | None = None,
        cached: Tensor | None = None,
    ) -> Tensor:
        (x, first), head = streams[0], norms.shape[-1]
        ends = list(accumulate(_values(x).shape[1] for x, _ in streams))
        tokens = ends[-1] + (0 if cached is None else cached.shape[1])
        qkv = _values(x).new_empty(tokens, len(first.weight) if first else x.shape[-1], dtype=x.dtype)
        *parts, rest = qkv.tensor_split(ends)
        for (x, layer), rows in zip(streams, parts, strict=True):
            if layer:
                self._linear("linear", x, layer, None, out=rows)
            else:
                rows.copy_(x[0])
        if cached is not None:
            rest[:, heads * head :] = cached[0]
        own = bias is None and qkv.itemsize == 2 and takes_gluon_attention(self.gpu, head)
        precision = self._precision(own and first is not None and first.scale is not None)
        operands = prepare_heads(self.gpu, qkv, ends, norms, rope, heads, eps, precision)
        if not own:
            return self.grouped_attention(operands.q[None], operands.k[None], operands.v[None], heads, bias)
        from .kernels.attention_hopper import attend

        attend(self.gpu, operands, y := qkv.new_empty(ends[-1], heads * head))
        return y[None]

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool = False, bound: Tensor | None = None
    ) -> Activation:
        head, keys = q.shape[-1] // heads, k.shape[1]
        if causal or head % 8 or q.itemsize != 2:
            return super().attention(q, k, v, heads, causal)
        if heads == 1 and head > 256:
            return wide_attention(self.gpu, q, k, v)
        if keys <= 80 and head <= 128:
            return short_attention(self.gpu, q, k, v, heads, bound)
        if blocks := choose_blocks(self.gpu, keys, head):
            return attention(self.gpu, blocks, q, k, v, heads, bound)
        return super().attention(q, k, v, heads)

    def group_norm(
        self,
        x: Tensor,
        norm: Affine,
        groups: int,
        eps: float,
        silu: bool,
        shift: Tensor | None = None,
        quantize: bool = False,
        gain: float = 1.0,
    ) -> Activation:
        precision = self._precision(quantize)
        return _image(group_norm(self.gpu, _pixels(x), norm, groups, eps, silu, shift, precision, gain)[1])

    def concat_norm(
        self, x: Tensor, skip: Tensor, norm: Affine, groups: int, eps: float, quantize: bool = False
    ) -> tuple[Tensor, Activation]:
        x, skip, precision = _pixels(x), _pixels(skip), self._precision(quantize)
        joined, y = group_norm(self.gpu, x, norm, groups, eps, True, precision=precision, skip=skip)
        return _image(joined), _image(y)

    def conv(self, x: Activation, layer: Affine, residual: Tensor | None = None) -> Tensor:
        x, residual = _pixels(x), _pixels(residual)
        if layer.weight.shape[-1] == 1:
            return _image(self.linear(x, layer._replace(weight=layer.weight.flatten(1)), residual))
        product, tile = self._choose("conv", x, layer, residual)
        if tile is None:
            return self._add(F.conv2d(_image(x), layer.weight, padding=1), layer.bias, residual)
        taps, y = layer._replace(weight=_pixels(layer.weight)), _empty(x, tile.splits * len(layer.weight))
        if tile.splits > 1:
            matmul(self.gpu, tile, x, Affine(taps.weight), y, corner=(-1, -1))
            return _image(add_(self.gpu, y, layer.bias, residual, tile.splits))
        self._multiply(product, tile, x, taps, y, Epilogue(residual), (-1, -1))
        return _image(y)

    def downsample(self, x: Tensor, layer: Affine, centred: bool) -> Tensor:
        return self._add(super().downsample(x, layer._replace(bias=None), centred), layer.bias)

    def upsample(self, x: Tensor, layer: Affine, size: Sequence[int]) -> Tensor:
        assert layer.phases is not None
        pixels, doubles = _pixels(x), tuple(size) == (2 * x.shape[2], 2 * x.shape[3])
        product, tile = self._choose("upsample", pixels, layer)
        if tile is None or not doubles:
            # Without the bias it is a resnet's convolution, whose kernels are already compiled.
            return self._add(super().upsample(x, layer._replace(bias=None), size), layer.bias)
        y = x.new_empty(len(x), *size, len(layer.weight))
        for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
            phase = Affine(layer.phases[i, j], layer.bias)
            self._multiply(product, tile, pixels, phase, y[:, i::2, j::2], Epilogue(), (i - 1, j - 1))
        return _image(y)

    def _linear(
        self,
        op: str,
        x: Activation,
        layer: Affine,
        residual: Tensor | None,
        gate: Tensor | None = None,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and the residual if it is still to be added. Only an 8-bit layer takes a `gate`."""
        x = self._input_of(layer, x)
        product, tile = self._choose(op, _as_row(x), layer, residual)
        if tile:
            y, epilogue = (
                _empty(x, len(layer.weight)) if out is None else out,
                Epilogue(_as_row(residual), gate),
            )
            self._multiply(product, tile, _as_row(x), _one_tap(layer), _as_row(y), epilogue)
            return y, None
        if out is None:
            return super().linear(x, layer), _dense(residual)
        operands = x.flatten(0, -2), layer.weight.T
        y = (
            torch.mm(*operands, out=out)
            if layer.bias is None
            else torch.addmm(layer.bias, *operands, out=out)
        )
        return y, _dense(residual)

    def _activated(self, op: str, x: Activation, layer: Affine) -> Activation:
        x = self._input_of(layer, x)
        product, tile = self._choose(op, _as_row(x), layer)
        if tile is None:
            if not product.gated and layer.bias is not None and x.is_cuda:  # a CPU's would be the erf form
                rows = torch._addmm_activation(layer.bias, x.flatten(0, -2), layer.weight.T, use_gelu=True)
                return rows.view(*x.shape[:-1], len(layer.weight))
            plain = super().linear(x, layer)
            return gate(self.gpu, plain, op) if product.gated else F.gelu(plain, approximate="tanh")
        y: Activation = _empty(x, len(layer.weight) // (2 if product.gated else 1))
        if product.writes_fp8:
            y = Quantized(torch.empty_like(y, dtype=x.values.dtype), torch.empty_like(x.scale), x.dtype)
        self._multiply(product, tile, _as_row(x), _one_tap(layer), _as_row(y), Epilogue(activation=op))
        return y

    def _branch(self, stream: Tensor, branch: Branch) -> tuple[Tensor, Joining]:
        """The new stream, if the products' epilogues can make it. Otherwise their sum, and how it joins."""
        terms, gate, eps, starts = branch
        if eps is None and not starts and all(layer.scale is not None for _, layer in terms):
            for x, layer in terms:
                stream = self._linear("linear", x, layer, stream, gate)[0]
            return stream.contiguous(), Joining()
        y = self.linear(*terms[0])
        for x, layer in terms[1:]:
            if layer.scale is None and layer.bias is None:
                y.flatten(0, -2).addmm_(x.flatten(0, -2), layer.weight.T)
            else:
                y = self.linear(x, layer, y)
        return y, Joining(stream.contiguous(), gate=gate, eps=eps, starts=starts)

    def _layer_norm(
        self, x: Tensor, norm: Affine, eps: float, quantize: bool, joining: Joining
    ) -> tuple[Tensor, Activation]:
        modulation = Modulation(norm.weight, norm.bias, eps, centred=True)
        return layer_norm(self.gpu, x, modulation, self._precision(quantize), joining, learnt=True)

    def _input_of(self, layer: Affine, x: Activation) -> Activation:
        return x if layer.scale is None or isinstance(x, Quantized) else self._quantized(x)

    def _choose(
        self, op: str, x: Activation, layer: Affine, residual: Tensor | None = None
    ) -> tuple[Product, Tile | None]:
        (*size, channels), precision = _values(x).shape, self._precision(isinstance(x, Quantized))
        product = Product(op, precision, channels, len(layer.weight), residual is not None, tuple(size))
        return product, self.tiles(product) if _values(x).itemsize <= 2 else None

    def _multiply(self, product: Product, tile: Tile, *operands: Any) -> None:
        """Precompiling covers every tile that the layer may take, so that a later size waits for none."""
        matmul(self.gpu, tile, *operands)
        if precompiling() and (layer := product._replace(size=())) not in self._precompiled:
            self._precompiled.add(layer)
            for other in self.tiles.speeds(product):
                if other and other.splits == 1:
                    matmul(self.gpu, other, *operands)

    def _precision(self, quantize: bool) -> str | None:
        return self.precision if quantize else None

    def _quantized(self, x: Tensor, dithered: bool = False, gate: Tensor | None = None) -> Activation:
        return layer_norm(
            self.gpu, x.contiguous(), None, self.precision, Joining(gate=gate), dithered=dithered
        )[1]

    def _add(self, image: Tensor, bias: Tensor | None, residual: Tensor | None = None) -> Tensor:
        return _image(add_(self.gpu, _pixels(image), bias, residual))


def _values(x: Activation) -> Tensor:
    return x.values if isinstance(x, Quantized) else x


def _empty(like: Activation, channels: int) -> Tensor:
    return _values(like).new_empty((*_values(like).shape[:-1], channels), dtype=like.dtype)


def _viewer(view: Any) -> Any:
    """`view`, for any activation or None."""

    def apply(x: Activation) -> Activation:
        if x is None:
            return None
        return Quantized(view(x.values), x.scale, x.dtype) if isinstance(x, Quantized) else view(x)

    return apply


_dense = _viewer(Tensor.contiguous)
_pixels = _viewer(lambda x: x.permute(0, 2, 3, 1).contiguous())  # to [batch, height, width, channels]
_image = _viewer(lambda x: x.permute(0, 3, 1, 2))  # and back
_as_row = _viewer(lambda x: x.contiguous().view(1, 1, -1, x.shape[-1]))  # tokens as an image one row high


def _one_tap(layer: Affine) -> Affine:
    return layer._replace(weight=layer.weight[:, None, None])
