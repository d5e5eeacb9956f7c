"""How the kernels want their weights arranged."""

import torch
import torch.nn.functional as F
from torch import Tensor

GATE_RUN = 8  # value and gate rows alternate in runs this long, which puts each pair in one thread


def interleave_gates(x: Tensor) -> Tensor:
    """[values; gates] -> alternating runs, so that any tile of the product holds matching pairs."""
    return interleave(*x.chunk(2))


def interleave(values: Tensor, gates: Tensor) -> Tensor:
    return torch.stack([half.unflatten(0, (-1, GATE_RUN)) for half in (values, gates)], 1).flatten(0, 2)


def fold_upsample(weight: Tensor) -> Tensor:
    """Doubling then 3x3 is, for each of the four output parities, a 2x2 kernel on the input.

    [out, in, 3, 3] -> [row parity, column parity, out, 2, 2, in]
    """
    sums = F.pad(weight.float(), (1, 1, 1, 1))
    sums = sums[..., 1:, :] + sums[..., :-1, :]
    sums = sums[..., 1:] + sums[..., :-1]  # [out, in, 4, 4]: tap-major, parity-minor
    return sums.unflatten(3, (2, 2)).unflatten(2, (2, 2)).permute(3, 5, 0, 2, 4, 1).contiguous()
