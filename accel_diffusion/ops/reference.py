"""What each operation means, in plain PyTorch. Traced, these are the ONNX graph.

Images are [batch, channels, height, width]; tokens are [batch, tokens, channels].
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import quantization

SMALLEST_HALF = 2.0**-24
PIXEL_EPS = 1e-20  # it only keeps a pixel of zeros finite


class Affine(NamedTuple):
    """The tensors of one linear, convolution or norm."""

    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None  # 8 bits: what each output channel of `weight` was divided by
    phases: Tensor | None = None  # upsampling: the 3x3 kernel folded into four 2x2 ones


class Branch(NamedTuple):
    """What a transformer block adds to the residual stream, still to be computed: `gate` times a sum."""

    terms: Sequence[tuple[Tensor, Affine]]  # each is a linear's input, and its layer
    gate: Tensor | None = None  # [channels]
    eps: float | None = None  # of an RMS norm between the sum and the gate, if there is one
    starts: Sequence[int] = ()  # as in `Modulation`, for the gate


class Modulation(NamedTuple):
    """A norm over each token's channels, times `scale`, plus `shift`. Both are [channels]."""

    scale: Tensor
    shift: Tensor | None
    eps: float
    centred: bool = False  # a layer norm, and not an RMS norm
    starts: Sequence[int] = ()  # at most two. The vectors then have rows, and these tokens begin the next one


class Ops:
    """The reference. `quantize=True` on a norm says that only 8-bit layers read its result."""

    fused = False  # whether weights are arranged for the kernels
    precision: str | None = None  # the key in `quantization.FORMATS` for layers that ask for 8 bits
    precompile: Callable[[Callable[[], object]], None] | None = None  # compiles what some work will need

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """A matrix in `precision`, and the scale of each row."""
        assert self.precision
        return quantization.quantize(weight, self.precision)

    def quantize_feed_forward(self, weight: Tensor, bias: Tensor, out: Tensor) -> tuple[Tensor, ...]:
        """In FP8: a GEGLU layer's weight, scale and bias, then the weight and scale of the layer after it."""
        *gated, bound = quantization.bound_gates(weight, bias)
        return *gated, *self.quantize(out * bound)

    def linear(self, x: Tensor, layer: Affine, residual: Tensor | None = None) -> Tensor:
        # Flattened, so that the export is a Gemm on the weight as it is stored.
        y = F.linear(x.flatten(0, -2), layer.weight, layer.bias).view(*x.shape[:-1], layer.weight.shape[0])
        return y if residual is None else y + residual

    def geglu(self, x: Tensor, layer: Affine) -> Tensor:
        value, gate = self.linear(x, layer).chunk(2, dim=-1)
        return value * F.gelu(gate)

    def layer_norm(self, x: Tensor, norm: Affine, eps: float, quantize: bool = False) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, eps)

    def linear_norm(
        self,
        x: Tensor,
        layer: Affine,
        residual: Tensor | None,
        norm: Affine,
        eps: float,
        quantize: bool = False,
        blank: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """The residual stream after `layer` has added to it, and its layer norm.

        `blank` rows of zeros have been left out from the start of the batch `x`.
        """
        stream = self.linear(F.pad(x, (0, 0, 0, 0, blank, 0)) if blank else x, layer, residual)
        return stream, self.layer_norm(stream, norm, eps, quantize)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool = False, bound: Tensor | None = None
    ) -> Tensor:
        """`bound` [batch or 1, channels] bounds `v`, and says that only an FP8 layer reads the result."""
        q, k, v = (split_heads(t, heads) for t in (q, k, v))
        return merge_heads(F.scaled_dot_product_attention(q, k, v, is_causal=causal))

    def swiglu(self, x: Tensor, layer: Affine) -> Tensor:
        value, gate = self.linear(x, layer).chunk(2, dim=-1)
        return value * F.silu(gate)

    def gelu_linear(self, x: Tensor, layer: Affine) -> Tensor:
        return F.gelu(self.linear(x, layer), approximate="tanh")

    def sigmoid_gate(self, x: Tensor, logits: Tensor, quantize: bool = False) -> Tensor:
        return x * logits.sigmoid()

    def add_branch(self, stream: Tensor, branch: Branch) -> Tensor:
        y = reduce(torch.add, (self.linear(x, layer) for x, layer in branch.terms))
        y = y.float() if branch.eps is None else self._normalise(y, branch.eps)
        return (stream + (y if branch.gate is None else y * _by_token(branch.gate, branch.starts, y))).to(
            stream.dtype
        )

    def modulate(
        self, stream: Tensor, branch: Branch | None, norm: Modulation, quantize: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The residual stream after any `branch` has added to it, and its modulated norm."""
        stream = stream if branch is None else self.add_branch(stream, branch)
        y = self._normalise(stream, norm.eps, norm.centred) * _by_token(norm.scale, norm.starts, stream)
        y = y if norm.shift is None else y + _by_token(norm.shift, norm.starts, stream)
        return stream, y.to(stream.dtype)

    def joint_attention(
        self,
        streams: Sequence[tuple[Tensor, Affine | None]],
        norms: Tensor,
        rope: Tensor,
        heads: int,
        eps: float,
        bias: Tensor | None = None,
        cached: Tensor | None = None,
    ) -> Tensor:
        """Self-attention over the tokens of up to three streams in turn, for one image.

        streams: each one's tokens [1, tokens, channels], and its layer for queries, keys and values. Keys
            and values may have fewer heads than `heads`. With no layer, the tokens are that layer's result.
        norms: [streams, 2, head], the weights of the RMS norms of queries and of keys.
        rope: [tokens, head] in FP32, the cosine and the sine by which each pair of channels turns.
        cached: [1, tokens, channels], further tokens' keys and values as the last stream's layer made them.
            They come last in `rope`.
        """
        head, parts = norms.shape[-1], []
        for (x, layer), weights in zip(streams, norms, strict=True):
            qkv = (self.linear(x, layer) if layer else x).unflatten(-1, (-1, head))
            q, k, v = qkv.split([heads, *[(qkv.shape[2] - heads) // 2] * 2], 2)
            parts.append((self._normalise(q, eps) * weights[0], self._normalise(k, eps) * weights[1], v))
        q, k, v = (torch.cat(tensors, 1) for tensors in zip(*parts, strict=True))
        if cached is not None:
            keys, values = cached.unflatten(-1, (2, -1, head)).unbind(2)
            k, v = torch.cat([k, self._normalise(keys, eps) * norms[-1, 1]], 1), torch.cat([v, values], 1)
        q, k = (self._turn(t, rope.narrow(0, 0, t.shape[1])).to(v.dtype) for t in (q, k))
        return self.grouped_attention(q.flatten(2), k.flatten(2), v.flatten(2), heads, bias)

    def grouped_attention(self, q: Tensor, k: Tensor, v: Tensor, heads: int, bias: Tensor | None) -> Tensor:
        """Keys and values may have fewer heads. `bias` [queries, keys] is added to the scores."""
        if (sharing := q.shape[-1] // k.shape[-1]) > 1:
            k, v = (
                torch.cat([t.unflatten(-1, (heads // sharing, -1))] * sharing, -1).flatten(2) for t in (k, v)
            )
        if bias is None:
            return self.attention(q, k, v, heads)
        q, k, v = (split_heads(t, heads) for t in (q, k, v))
        return merge_heads(F.scaled_dot_product_attention(q, k, v, bias))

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
    ) -> Tensor:
        """Normalise `x + shift`, where `shift` is [batch or 1, channels]. `gain` multiplies the result."""
        # PyTorch's GPU kernel rounds eps and 1 / deviation to the type of `x`.
        dtype, wide = x.dtype, torch.float32 if eps < SMALLEST_HALF else x.dtype
        if shift is not None:
            x = x + shift[:, :, None, None]
        # Contiguous, because PyTorch's channels-last variance on the CPU cancels when the mean is large.
        weight, bias = (None if t is None else t.to(wide) for t in norm[:2])
        y = F.group_norm(x.to(wide).contiguous(), groups, weight, bias, eps)
        y = F.silu(y, inplace=True) if silu else y
        return (y if gain == 1 else y.mul_(gain)).to(dtype)

    def pixel_norm(self, x: Tensor, norm: Affine, silu: bool) -> Tensor:
        """The RMS norm of each pixel's channels."""
        y = self.modulate(x.permute(0, 2, 3, 1), None, Modulation(norm.weight, None, PIXEL_EPS))[1]
        return (F.silu(y, inplace=True) if silu else y).permute(0, 3, 1, 2)

    def concat_norm(
        self, x: Tensor, skip: Tensor, norm: Affine, groups: int, eps: float, quantize: bool = False
    ) -> tuple[Tensor, Tensor]:
        """`x` joined by a skip connection, and its group norm with SiLU."""
        joined = torch.cat([x, skip], dim=1)
        return joined, self.group_norm(joined, norm, groups, eps, True, quantize=quantize)

    def conv(self, x: Tensor, layer: Affine, residual: Tensor | None = None) -> Tensor:
        """A 1x1 or 3x3 convolution that keeps the size."""
        y = F.conv2d(x, layer.weight, layer.bias, padding=layer.weight.shape[-1] // 2)
        return y if residual is None else y + residual

    def downsample(self, x: Tensor, layer: Affine, centred: bool) -> Tensor:
        """A 3x3 convolution of stride 2, padded on all sides or only below and to the right."""
        padded = x if centred else F.pad(x, (0, 1, 0, 1))
        return F.conv2d(padded, layer.weight, layer.bias, stride=2, padding=int(centred))

    def upsample(self, x: Tensor, layer: Affine, size: Sequence[int]) -> Tensor:
        """Nearest resize to `size`, which is twice that of `x` or one less, then a 3x3 convolution."""
        doubled = F.interpolate(x, scale_factor=2.0, mode="nearest")
        return self.conv(doubled.narrow(2, 0, size[0]).narrow(3, 0, size[1]), layer)

    def _normalise(self, x: Tensor, eps: float, centred: bool = False) -> Tensor:
        """The RMS norm or the layer norm of the last axis, without weights, in FP32."""
        x = x.float()
        x = x - x.mean(-1, keepdim=True) if centred else x
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)

    def _turn(self, x: Tensor, rope: Tensor) -> Tensor:
        (real, imaginary), (cos, sin) = (t.unflatten(-1, (-1, 2)).unbind(-1) for t in (x, rope[:, None]))
        return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(-2)


def _by_token(vectors: Tensor, starts: Sequence[int], tokens: Tensor) -> Tensor:
    if not starts:
        return vectors
    spans = zip(vectors, pairwise([0, *starts, tokens.shape[1]]), strict=True)
    return torch.cat([vector.expand(end - start, -1) for vector, (start, end) in spans])


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)
