"""The contract that every backend's engines keep."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from ..errors import BackendError, InputError
from ..models.network import Dim, Port


class Engine(ABC):
    """Named tensors in, named tensors out, on `device`.

    Results belong to the caller: no later call overwrites them. Engines that share a slab must not run
    at the same time.
    """

    def __init__(
        self, name: str, inputs: Mapping[str, Port], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.name, self.inputs, self.device, self.dtype = name, inputs, device, dtype
        self.closed = False

    def __call__(self, **feeds: Tensor) -> dict[str, Tensor]:
        """Run once. Floating-point feeds are converted to the engine's type and device."""
        with torch.no_grad():
            return self._run(self._checked(feeds))

    def prepare(self, **feeds: Tensor) -> None:  # noqa: B027
        """Reserve what a call with feeds of these shapes needs, or fail now. The values are not read."""

    def close(self) -> None:
        self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _run(self, feeds: dict[str, Tensor]) -> dict[str, Tensor]: ...

    def _checked(self, feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.closed:
            raise BackendError(f"The {self.name} engine is closed. Load it again.")
        if feeds.keys() != self.inputs.keys():
            raise InputError(f"The {self.name} engine takes {list(self.inputs)}, not {list(feeds)}.")
        sizes: dict[Dim, int] = {}
        checked = {}
        for name, port in self.inputs.items():
            feed, dtype = feeds[name], port.dtype or self.dtype
            expected = [
                dim if isinstance(dim, int) else sizes.setdefault(dim, max(size, 1))
                for dim, size in zip(port.dims, feed.shape, strict=False)
            ]
            if feed.ndim != len(port.dims) or expected != list(feed.shape):
                wanted = [dim if isinstance(dim, int) else sizes.get(dim, dim.base) for dim in port.dims]
                raise InputError(f"{self.name}: {name} must have shape {wanted}, not {list(feed.shape)}.")
            if feed.is_floating_point() != dtype.is_floating_point:
                raise InputError(f"{self.name}: {name} must be {dtype}, not {feed.dtype}.")
            # An upload from pageable memory has read its source by the time it returns.
            checked[name] = feed.to(self.device, dtype, non_blocking=feed.is_cpu and not feed.is_pinned())
        return checked
