"""How the kernels want their weights arranged."""

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
LENGTHENING = 1 + 2**-4  # the most that rounding to FP8 adds to a vector
GATE_RUN = 8  # value and gate rows alternate in runs this long, which puts each pair in one thread


def interleave_gates(x: Tensor) -> Tensor:
    """[values; gates] -> alternating runs, so that any tile of the product holds matching pairs."""
    return x.unflatten(0, (2, -1, GATE_RUN)).transpose(0, 1).flatten(0, 2)


def fold_upsample(weight: Tensor) -> Tensor:
    """Doubling then 3x3 is, for each of the four output parities, a 2x2 kernel on the input.

    [out, in, 3, 3] -> [row parity, column parity, out, 2, 2, in]
    """
    sums = F.pad(weight.float(), (1, 1, 1, 1))
    sums = sums[..., 1:, :] + sums[..., :-1, :]
    sums = sums[..., 1:] + sums[..., :-1]  # [out, in, 4, 4]: tap-major, parity-minor
    return sums.unflatten(3, (2, 2)).unflatten(2, (2, 2)).permute(3, 5, 0, 2, 4, 1).contiguous()


def transpose_upsample(weight: Tensor) -> Tensor:
    """The same four kernels as the [in, out, 4, 4] weight of a transposed convolution of stride 2."""
    taps = fold_upsample(weight).permute(5, 3, 0, 4, 1, 2).flatten(3, 4).flatten(1, 2)
    return taps.flip(1, 2).contiguous().permute(0, 3, 1, 2)


def fp8_scale(weight: Tensor) -> Tensor:
    """One scale an output channel, which takes its largest weight to FP8's largest value."""
    return weight.flatten(1).abs().amax(1).float().clamp_min(1e-20) / FP8_MAX


def to_fp8(weight: Tensor) -> Tensor:
    scale = fp8_scale(weight).view(-1, *[1] * (weight.ndim - 1))
    return (weight / scale).to(FP8)


def normed_reach(weight: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """For each output of a linear that reads a layer norm, a bound on its size, by Cauchy-Schwarz."""
    token = len(gain) ** 0.5 * gain.abs().max().float() + torch.linalg.vector_norm(shift, dtype=torch.float32)
    return torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32) * (token * LENGTHENING**2)


def geglu_reach(weight: Tensor, bias: Tensor) -> Tensor:
    """For each output, `reach` such that |geglu(x)| <= reach * (|x|^2 + 1), by Cauchy-Schwarz.

    With `reach` moved into the next layer's weights, a token's length alone gives its FP8 scale.
    """
    lengths = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).hypot(bias.float())
    # Rounded to FP8: the value's row, the gate's row, and the token in each.
    return (lengths.view(2, -1).prod(0) * LENGTHENING**4).clamp_min(1e-20)


def without_reach(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Divide the value half of `x`, a GEGLU's weight or bias, by the reach."""
    reach = geglu_reach(weight, bias)
    return x / torch.cat([reach, torch.ones_like(reach)]).view(-1, *[1] * (x.ndim - 1))
