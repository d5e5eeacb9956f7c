"""The arithmetic of adapters: what one does to a parameter, and the parameter with several merged in."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(eq=False, slots=True)
class Change:
    """A difference to one parameter, which is seen as a matrix [outputs, everything else]."""

    terms: tuple[tuple[Tensor, ...], ...]  # each is a matrix, or the two factors of one
    scale: float = 1.0
    join: Callable[[Tensor, Tensor], Tensor] | None = None  # of two terms: LoHa's mul or LoKr's kron
    magnitude: Tensor | None = None  # DoRA: the result's norms, [outputs, 1] or [1, inputs]
    blend: bool = True  # DoRA: strength blends towards the result; PEFT instead scales the difference
    reach: float = math.inf  # at strength 1, no weight moves further than this

    def difference(self, weight: Tensor, strength: float) -> Tensor:
        """In FP32, as `weight` is."""
        terms = [[factor.to(weight.device, torch.float32) for factor in term] for term in self.terms]
        matrices = [term[0] if len(term) == 1 else term[0] @ term[1] for term in terms]
        delta = self.join(*matrices) if self.join else matrices[0]
        if self.magnitude is None:
            return delta * (self.scale * strength)
        magnitude = self.magnitude.to(weight.device, torch.float32)[..., None]
        inner, outer = (1.0, strength) if self.blend else (strength, 1.0)
        by_input = magnitude.shape[1] > 1
        moved = weight.add(delta, alpha=self.scale * inner).view(len(weight), magnitude.shape[1], -1)
        norms = torch.linalg.vector_norm(moved, dim=(0, 2) if by_input else (1, 2), keepdim=True)
        return ((moved * (magnitude / norms.clamp_min(1e-12))).flatten(1) - weight) * outer


class Layer(NamedTuple):
    """One adapter's changes to one component, by parameter name, at one strength."""

    changes: Mapping[str, Change]
    strength: float


Uses = Sequence[tuple[Change, float]]  # everything that is merged into one parameter, with strengths


def by_parameter(layers: Sequence[Layer]) -> dict[str, list[tuple[Change, float]]]:
    uses: dict[str, list[tuple[Change, float]]] = {}
    for changes, strength in layers:
        for name, change in changes.items():
            uses.setdefault(name, []).append((change, strength))
    return uses


class Merger:
    """Merges with few launches, because a switch is a thousand small matrices and so is bound by the host."""

    def __init__(self) -> None:
        self._ratios: dict[tuple[tuple[float, int], ...], Tensor] = {}

    def __call__(self, pristine: Tensor, uses: Uses, out: Tensor | None = None) -> Tensor:
        """`pristine` with `uses` merged in, rounded once. `out` is for matrices, and gets the same bits."""
        flat = pristine.ndim == 2
        matrix = pristine if flat else pristine.reshape(len(pristine), -1)
        factors = self._stack(uses, matrix)
        if factors:
            merged = torch.addmm(matrix, factors[0], factors[1], alpha=factors[2], out=out)
        else:
            merged = base = matrix.float()
            for change, strength in uses:
                merged = merged + change.difference(base, strength)
            merged = merged.to(matrix.dtype) if out is None else out.copy_(merged)
        return merged if flat else merged.view(pristine.shape)

    def _stack(self, uses: Uses, matrix: Tensor) -> tuple[Tensor, Tensor, float] | None:
        """Plain LoRAs as one LoRA of their total rank: up, down and scale."""
        if matrix.is_cpu and matrix.dtype != torch.float32:  # many CPUs multiply half types very slowly
            return None
        ups, downs, scales = [], [], []
        for change, strength in uses:
            if change.join or change.magnitude is not None or len(change.terms[0]) == 1:
                return None
            up, down = change.terms[0]
            if up.is_cpu != matrix.is_cpu:
                up, down = up.to(matrix.device, non_blocking=True), down.to(matrix.device, non_blocking=True)
            ups.append(up)
            downs.append(down)
            scales.append(change.scale * strength)
        if len(ups) == 1:
            return ups[0], downs[0], scales[0]
        largest = max(scales, key=abs) or 1.0  # applied in FP32 by the product; the ratios cannot overflow
        key = tuple([(scale / largest, down.shape[0]) for scale, down in zip(scales, downs, strict=True)])
        if key not in self._ratios:
            ratios = torch.tensor([ratio for ratio, rank in key for _ in range(rank)], device="cpu")
            self._ratios[key] = ratios.to(matrix.device, non_blocking=True)
        return torch.cat(ups, dim=1).mul_(self._ratios[key]), torch.cat(downs), largest
