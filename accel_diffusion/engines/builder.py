"""Turns submodels into engines."""

import logging
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from ..errors import BackendError, InputError, OutOfMemoryError
from ..ops.reference import Ops
from ..ops.support import why_no_kernels
from ..weights.component import Component
from ..weights.weight_map import WeightMap
from .backends import choose_backend, find_device, why_not
from .engine import Engine
from .pytorch.engine import TorchEngine
from .slab import Slab
from .submodel import Submodel

log = logging.getLogger(__name__)
CPU = torch.device("cpu")
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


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
        self.device = find_device(device)
        self.backend = choose_backend(self.device) if backend == "auto" else backend
        self.dtype = dtype or (torch.float32 if self.device == CPU else torch.float16)
        self.precision, self.low_memory, self.cuda_graphs = precision, low_memory, cuda_graphs
        self._check(slab)
        log.info("Using the %s backend on %s, in %s", self.backend, self.device, self.dtype)
        self._owns_slab = slab is None and cuda_graphs and self.device.type == "cuda"
        self.slab = Slab(self.device) if self._owns_slab else slab
        self._maps: dict[Component, WeightMap] = {}
        self._engines: WeakKeyDictionary[Engine, Component] = WeakKeyDictionary()

    def weights(self, submodel: Submodel) -> WeightMap:
        """The map that every engine built on this submodel's component reads."""
        if submodel.component not in self._maps:
            device = CPU if self.low_memory and submodel.occasional else self.device
            self._maps[submodel.component] = WeightMap(submodel.component, device, self._dtype_of(submodel))
        return self._maps[submodel.component]

    def load(self, submodel: Submodel) -> Engine:
        weights = self.weights(submodel)
        try:
            slab = self.slab if self.cuda_graphs else None
            engine = TorchEngine(submodel, self._ops(), weights, self.device, slab)
        except torch.OutOfMemoryError:
            if submodel.component not in self._engines.values():
                weights.release()
            raise OutOfMemoryError(
                f"The {submodel.name} weights do not fit in the free memory of {self.device}. "
                "Stop other programs that use it, or pass low_memory=True (--low-memory)."
            ) from None
        self._engines[engine] = submodel.component
        return engine

    def close(self) -> None:
        """Close every engine loaded here, and free their weights and, unless it was given, the slab."""
        for engine in list(self._engines):
            engine.close()
        for weights in self._maps.values():
            weights.release()
        self._engines.clear()
        self._maps.clear()
        if self.slab and self._owns_slab:
            self.slab.release()
        elif self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _check(self, slab: Slab | None) -> None:
        if reason := why_not(self.backend, self.device):
            raise BackendError(f"The {self.backend} backend cannot run: {reason}.")
        if self.dtype not in DTYPES:
            raise InputError(f"dtype must be float16, bfloat16 or float32, not {self.dtype}.")
        if self.precision not in (None, "fp8"):
            raise InputError(f"precision must be 'fp8' or None, not {self.precision!r}.")
        if self.precision and self.backend != "triton":
            raise InputError(f"precision='fp8' needs the triton backend, not {self.backend}.")
        if self.precision and (reason := why_no_kernels(self.device, fp8=True)):
            raise BackendError(f"precision='fp8' cannot run: {reason}.")
        if self.low_memory and self.device == CPU:
            raise InputError("low_memory saves GPU memory, and the device is the CPU. Leave it out.")
        if slab and slab.device != self.device:
            raise InputError(f"The slab is on {slab.device}, so it cannot serve engines on {self.device}.")

    def _dtype_of(self, submodel: Submodel) -> torch.dtype:
        if not submodel.wide_range or self.dtype != torch.float16:
            return self.dtype
        native = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) >= (8, 0)
        return torch.bfloat16 if native else torch.float32

    def _ops(self) -> Ops:
        if self.backend == "torch":
            return Ops()
        from ..ops.fused import FusedOps

        return FusedOps(self.device, fp8=self.precision == "fp8")
