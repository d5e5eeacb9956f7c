"""Turns submodels into engines."""

from pathlib import Path

import torch

from ..ops.reference import Ops
from ..weights.component import Component
from ..weights.weight_map import WeightMap
from .engine import Engine
from .pytorch.engine import TorchEngine
from .slab import Slab
from .submodel import Submodel


class EngineBuilder:
    def __init__(
        self,
        backend: str = "auto",
        device: torch.device | str | None = None,
        *,
        dtype: torch.dtype | None = None,
        engine_dir: Path | str | None = None,
        cuda_graphs: bool = True,
        precision: str | None = None,
        low_memory: bool = False,
        slab: Slab | None = None,
        progress: bool = True,
    ) -> None:
        self.backend = backend
        self.device = torch.device(device or "cpu")
        self.dtype = dtype or torch.float32
        self.slab = slab
        self._maps: dict[Component, WeightMap] = {}

    def weights(self, submodel: Submodel) -> WeightMap:
        """The map that every engine built on this submodel's component reads."""
        if submodel.component not in self._maps:
            self._maps[submodel.component] = WeightMap(submodel.component, self.device, self.dtype)
        return self._maps[submodel.component]

    def load(self, submodel: Submodel) -> Engine:
        return TorchEngine(submodel, Ops(), self.weights(submodel), self.device, self.slab)

    def close(self) -> None:
        self._maps.clear()
