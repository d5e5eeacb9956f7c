"""Step caching: the UNet's deep blocks run on some steps, and their features serve the steps between."""

from collections.abc import Mapping

from torch import Tensor

from .submodels import Features


def full_steps(interval: int, steps: int) -> set[int]:
    return set(range(0, steps, interval))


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
        return {"features": self._kept[-1][1]} if self.variant(step) == "in" else {}

    def keep(self, step: int, outputs: Mapping[str, Tensor]) -> None:
        if "features" in outputs:
            self._kept = [(step, outputs["features"])]

    def clear(self) -> None:
        """The conditioning has changed: the next step is a full one."""
        self._kept = []
