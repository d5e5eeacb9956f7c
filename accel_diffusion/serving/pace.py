"""Learns from the work itself which batch size gives the most images a second."""

import math
from collections import OrderedDict

from .settings import Settings

GAIN = 1.05  # a larger batch costs latency and the last bits of each image, so it must be this much faster
TRIALS = 2  # the first run of a shape also captures its graphs
MAX_BATCH_PIXELS = 4 * 1024 * 1024
MAX_SHAPES = 256


class Pace:
    """Batches are powers of two, because each size is another set of CUDA graphs."""

    def __init__(self) -> None:
        self._shapes: OrderedDict[tuple[object, ...], dict[int, tuple[int, float]]] = OrderedDict()

    def choose(self, settings: Settings, available: int) -> int:
        trials = self._trials(settings)
        available = min(available, MAX_BATCH_PIXELS // math.prod(settings.dimensions or (1,)))
        size = 1
        while 2 * size <= available and trials.get(size, (0,))[0] >= TRIALS:
            runs, seconds = trials.get(2 * size, (0, 0.0))
            if runs >= TRIALS and seconds * GAIN > trials[size][1]:
                break
            size *= 2
        return size

    def record(self, settings: Settings, size: int, seconds: float) -> None:
        trials = self._trials(settings)
        runs, best = trials.get(size, (0, math.inf))
        trials[size] = runs + 1, min(best, seconds / size)

    def rule_out(self, settings: Settings, size: int) -> None:
        self._trials(settings)[size] = TRIALS, math.inf

    def _trials(self, settings: Settings) -> dict[int, tuple[int, float]]:
        """The number of runs and the best seconds an image, by batch size."""
        shape = settings.size, settings.steps, (settings.guidance or 0) > 1
        trials = self._shapes[shape] = self._shapes.pop(shape, {})
        if len(self._shapes) > MAX_SHAPES:
            self._shapes.popitem(last=False)
        return trials
