"""Nothing to build: kernels compile, and graphs are captured, when an engine first runs."""

from importlib.metadata import version

from torch import Tensor

from ...ops.reference import Ops
from ...weights.weight_map import WeightMap
from ..backend import Backend, Timing
from ..engine import Engine
from ..slab import Slab
from ..submodel import Submodel
from .engine import TorchEngine
from .tracing import time_operations


class TorchBackend(Backend):
    def load(self, submodel: Submodel, weights: WeightMap) -> Engine:
        def make(slab: Slab | None) -> Engine:
            return TorchEngine(submodel, self._ops(), weights, self.device, slab)

        slab = self.slab if self.cuda_graphs else None
        engine = make(slab)
        engine.spawn = lambda: make(slab and Slab(self.device))
        return engine

    def time_layers(
        self, submodel: Submodel, weights: WeightMap, feeds: dict[str, Tensor], runs: int
    ) -> list[list[Timing]]:
        return time_operations(submodel, self._ops(), weights, self.device, feeds, runs)

    def versions(self) -> dict[str, str]:
        return super().versions() | ({"triton": version("triton")} if self.name == "triton" else {})

    def _ops(self) -> Ops:
        if self.name == "torch":
            return Ops()
        from ...ops.fused import FusedOps

        return FusedOps(self.device, fp8=self.fp8)


BACKEND = TorchBackend
