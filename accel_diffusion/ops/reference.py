"""What each operation means, in plain PyTorch. Traced, these are the ONNX graph.

Images are [batch, channels, height, width]; tokens are [batch, tokens, channels].
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Affine(NamedTuple):
    """The tensors of one linear, convolution or norm."""

    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None  # FP8: what each output channel of `weight` was divided by
    phases: Tensor | None = None  # upsampling: the 3x3 kernel folded into four 2x2 ones, or one 4x4


class Ops:
    """The reference. `fp8=True` on a norm says that only FP8 layers read its result."""

    fused = False  # whether weights are arranged for the kernels
    fp8 = False
    phased = False  # whether upsampling is four small convolutions, and not one transposed one
    rehearse: Callable[[Callable[[], object]], None] | None = None  # compiles what some work will need

    def linear(self, x: Tensor, layer: Affine, residual: Tensor | None = None) -> Tensor:
        # Flattened, so that the export is a Gemm on the weight as it is stored.
        y = F.linear(x.flatten(0, -2), layer.weight, layer.bias).view(*x.shape[:-1], layer.weight.shape[0])
        return y if residual is None else y + residual

    def geglu(self, x: Tensor, layer: Affine) -> Tensor:
        value, gate = self.linear(x, layer).chunk(2, dim=-1)
        return value * F.gelu(gate)

    def layer_norm(self, x: Tensor, norm: Affine, eps: float, fp8: bool = False) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, eps)

    def linear_norm(
        self, x: Tensor, layer: Affine, residual: Tensor | None, norm: Affine, eps: float, fp8: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The residual stream after `layer` has added to it, and its layer norm."""
        stream = self.linear(x, layer, residual)
        return stream, self.layer_norm(stream, norm, eps, fp8)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool = False, reach: Tensor | None = None
    ) -> Tensor:
        """`reach` [batch or 1, channels] bounds `v`, and says that only an FP8 layer reads the result."""
        q, k, v = (split_heads(t, heads) for t in (q, k, v))
        return merge_heads(F.scaled_dot_product_attention(q, k, v, is_causal=causal))

    def group_norm(
        self,
        x: Tensor,
        norm: Affine,
        groups: int,
        eps: float,
        silu: bool,
        shift: Tensor | None = None,
        fp8: bool = False,
    ) -> Tensor:
        """Normalise `x + shift`, where `shift` is [batch or 1, channels]."""
        if shift is not None:
            x = x + shift[:, :, None, None]
        # Contiguous, because PyTorch's channels-last variance on the CPU cancels when the mean is large.
        y = F.group_norm(x.contiguous(), groups, norm.weight, norm.bias, eps)
        return F.silu(y) if silu else y

    def concat_norm(
        self, x: Tensor, skip: Tensor, norm: Affine, groups: int, eps: float, fp8: bool = False
    ) -> tuple[Tensor, Tensor]:
        """`x` joined by a skip connection, and its group norm with SiLU."""
        joined = torch.cat([x, skip], dim=1)
        return joined, self.group_norm(joined, norm, groups, eps, True, fp8=fp8)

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


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)
