"""Step caching: the UNet's deep blocks run on some steps, and their features serve the steps between."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .submodels import Features

CROWDING = 1.3  # above 1, full steps lie closer together at the start, where the layout is decided
EXTRAPOLATE_FROM = 7  # full steps; with fewer, a line through two of them overshoots


def full_steps(interval: int, steps: int) -> set[int]:
    """One step in `interval`, from the first to the last."""
    gaps = min(steps // interval, steps - 1)
    return {0, *(max(i, round((steps - 1) * (i / gaps) ** CROWDING)) for i in range(1, gaps + 1))}


class StepCache:
    """One request's deep features. With an interval of 1 it does nothing."""

    def __init__(self, interval: int, steps: int) -> None:
        self.full = full_steps(interval, steps)
        self.variants: tuple[Features, ...] = ("out", "in") if interval > 1 else (None,)
        self._kept: list[tuple[int, Tensor]] = []

    def variant(self, step: int) -> Features:
        """Which UNet runs this step."""
        return "in" if self._kept and step not in self.full else self.variants[0]

    def feeds(self, step: int) -> dict[str, Tensor]:
        """Between full steps, the features go on along the line through the last two."""
        if self.variant(step) != "in":
            return {}
        (before, older), (last, newer) = self._kept[0], self._kept[-1]
        if before == last:
            return {"features": newer}
        return {"features": torch.lerp(older, newer, (step - before) / (last - before))}

    def keep(self, step: int, outputs: Mapping[str, Tensor]) -> None:
        if "features" in outputs:
            older = self._kept[-1:] if len(self.full) >= EXTRAPOLATE_FROM else []
            self._kept = [*older, (step, outputs["features"])]

    def clear(self) -> None:
        """The conditioning has changed: the next step is a full one."""
        self._kept = []
