"""Runs a network in PyTorch, as a CUDA graph where it can."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ...models.network import Network
from ...ops.banded import BandedOps
from ...ops.reference import Ops
from ...weights.weight_map import WeightMap
from ..engine import Engine
from ..graphs import MAX_GRAPHS, Feeds, GraphCache, Launch, Repeats
from ..slab import Slab
from ..submodel import Submodel


def scratch_limit(device: torch.device) -> float:
    """Past this many bytes the VAE works in bands: half of what SDXL's weights leave, and at least 2 GiB."""
    if device.type != "cuda":
        return float("inf")
    return max(2 << 30, (torch.cuda.get_device_properties(device).total_memory - (8 << 30)) / 2)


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
    """With a `slab`, calls replay as CUDA graphs.

    With `low_memory`, little-used weights stay on the host, as do bulky inputs and outputs.
    """

    def __init__(
        self,
        submodel: Submodel,
        ops: Ops,
        weights: WeightMap,
        device: torch.device,
        slab: Slab | None = None,
        low_memory: bool = False,
    ) -> None:
        self.network = submodel.network(ops)
        super().__init__(submodel.name, self.network.inputs, device, weights.dtype)
        on_host = low_memory and (submodel.occasional or self.network.occasional)
        self.tensors: Mapping[str, Tensor] = weights.resident(self.network.recipes, on_host)
        if on_host:
            self.tensors = Uploaded(self.tensors, device)
        self.host_inputs = self.network.bulky if low_memory else ()
        self._repeats, self._summaries = Repeats(), dict[str, Tensor]()
        self.slab, self._limit, self._low_memory = slab, scratch_limit(device), low_memory
        self._banded = submodel.network(BandedOps(ops, device)) if self.network.runs_in_bands else None
        capacity = max(MAX_GRAPHS, self.network.shapes_in_use)
        self.graphs = GraphCache(self._bind, slab, capacity, ops.precompile) if slab else None

    def prepare(self, **feeds: Tensor) -> None:
        if self.slab and self._network_for(feeds) is self.network:
            self.slab.reserve(self._scratch_bytes(feeds))

    def close(self) -> None:
        super().close()
        self.tensors, self._summaries, self.graphs, self.slab = {}, {}, None, None

    def _scratch_bytes(self, feeds: Feeds) -> int:
        return self.network.scratch(feeds) * self.dtype.itemsize

    def _network_for(self, feeds: Feeds) -> Network:
        return self._banded if self._banded and self._scratch_bytes(feeds) > self._limit else self.network

    def _suits_a_graph(self, feeds: Feeds) -> bool:
        limit = self.network.graphed_bytes
        if limit and (self._low_memory or sum(feed.nbytes for feed in feeds.values()) > limit):
            return False
        return self._network_for(feeds) is self.network

    def _run_eagerly(self, feeds: Feeds) -> dict[str, Tensor]:
        network = self._network_for(feeds)
        results = network.results(self.tensors, Uploaded(feeds, self.device))
        return {
            name: x.to("cpu" if name in self.host_inputs else self.device)
            for name, x in zip(network.outputs, results, strict=True)
        }

    def _bind(self, feeds: Feeds) -> Launch:
        return lambda: dict(zip(self.network.outputs, self.network(self.tensors, feeds), strict=True))

    def _run(self, feeds: dict[str, Tensor]) -> dict[str, Tensor]:
        index = self.device.index if self.device.type == "cuda" else -1  # Triton launches on the current GPU
        # A caller's autocast would change the types inside, and a graph would remember that.
        with torch.cuda.device(index), torch.autocast(self.device.type, enabled=False):
            for name, feed in feeds.items():
                if name in self.network.summaries and not self._repeats(name, feed):
                    self._summaries |= self.network.summaries[name](feed)
            feeds = feeds | self._summaries
            if self.graphs is None or not self._suits_a_graph(feeds):
                return self._run_eagerly(feeds)
            self.prepare(**feeds)
            return self.graphs(feeds)
