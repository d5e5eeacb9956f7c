"""No file is built: kernels compile, and graphs are captured, when an engine first runs."""

from importlib.metadata import version

import torch
from torch import Tensor

from ...models.conditioning import Conditioning
from ...ops.reference import Ops
from ...weights.weight_map import WeightMap
from ..backend import Backend, Timing
from ..engine import Engine
from ..identity import architecture, source_hash
from ..options import Profile
from ..progress import stage
from ..sizes import typical_feeds
from ..slab import Slab
from ..submodel import Submodel
from .engine import TorchEngine
from .tracing import time_operations


class TorchBackend(Backend):
    def build(self, submodel: Submodel, weights: WeightMap) -> None:
        """Fill Triton's own cache, by running once."""
        if self.name == "triton" and self.device.type == "cuda":
            with stage(f"Compiling {submodel.name}", self.progress), self.load(submodel, weights) as engine:
                engine.run(typical_feeds(submodel.network(Ops()), Profile(), weights.dtype))

    def load(self, submodel: Submodel, weights: WeightMap) -> Engine:
        def make(slab: Slab | None) -> Engine:
            return TorchEngine(submodel, self._ops(), weights, self.device, slab, on_host)

        # Its keys' and values' weights are an eighth of the UNet's, and they too are used once a request.
        on_host = self.low_memory and submodel.kind is Conditioning
        slab = self.slab if self.cuda_graphs else None
        engine = make(slab)
        engine.spawn = lambda: make(slab and Slab(self.device))
        return engine

    def time_layers(
        self, submodel: Submodel, weights: WeightMap, feeds: dict[str, Tensor], runs: int
    ) -> list[list[Timing]]:
        return time_operations(submodel, self._ops(), weights, self.device, feeds, runs)

    def identify(self, submodel: Submodel, weights: WeightMap) -> list[str]:
        kernels = (
            [version("triton"), source_hash("ops/**/*.py"), str(self.fp8)] if self.name == "triton" else []
        )
        return [architecture(submodel), str(torch.__version__), str(weights.device), *kernels]

    def _ops(self) -> Ops:
        if self.name == "torch":
            return Ops()
        from ...ops.fused import FusedOps

        return FusedOps(self.device, fp8=self.fp8)


BACKEND = TorchBackend
