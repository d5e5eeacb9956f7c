"""Runs a network in PyTorch, as a CUDA graph where it can."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ...ops.reference import Ops
from ...weights.weight_map import WeightMap
from ..engine import Engine
from ..graphs import Feeds, GraphCache, Launch
from ..slab import Slab
from ..submodel import Submodel


class Uploaded(Mapping[str, Tensor]):
    """Host tensors that are on the device only while a layer uses them."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self.tensors, self.device = tensors, device

    def __getitem__(self, key: str) -> Tensor:
        return self.tensors[key].to(self.device, non_blocking=True)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


class TorchEngine(Engine):
    """With a `slab`, calls replay as CUDA graphs. Weights on another device are uploaded layer by layer."""

    def __init__(
        self, submodel: Submodel, ops: Ops, weights: WeightMap, device: torch.device, slab: Slab | None = None
    ) -> None:
        self.network = submodel.network(ops)
        super().__init__(submodel.name, self.network.inputs, device, weights.dtype)
        self.tensors: Mapping[str, Tensor] = weights.resident(self.network.recipes)
        if weights.device != device:
            self.tensors, slab = Uploaded(self.tensors, device), None
        self.slab = slab
        self.graphs = GraphCache(self._bind, slab) if slab else None

    def prepare(self, **feeds: Tensor) -> None:
        if self.slab:
            self.slab.reserve(self.network.scratch(feeds) * self.dtype.itemsize)

    def close(self) -> None:
        super().close()
        self.tensors, self.graphs, self.slab = {}, None, None

    def _bind(self, feeds: Feeds) -> Launch:
        return lambda: dict(zip(self.network.outputs, self.network(self.tensors, feeds), strict=True))

    def _run(self, feeds: dict[str, Tensor]) -> dict[str, Tensor]:
        # A caller's autocast would change the types inside, and a graph would remember that.
        with torch.autocast(self.device.type, enabled=False):
            if self.graphs is None:
                return dict(self._bind(feeds)())
            self.prepare(**feeds)
            return self.graphs(feeds)
