"""Turns submodels into engines."""

import copy
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..contexts import Closing
from ..errors import BackendError, InputError, OutOfMemoryError
from ..ops.quantization import FORMATS
from ..ops.reference import Ops
from ..ops.support import why_no_kernels
from ..weights.component import Component
from ..weights.weight_map import WeightMap
from .backend import Backend
from .backends import FOLDERS, backend_class, choose_backend, find_device, is_part, parse_backends, why_not
from .cache import EngineCache
from .engine import Engine
from .onnx.graph import OnnxGraph
from .options import BuildOptions
from .sizes import tokens_of
from .slab import Slab
from .spares import Resident, Spares
from .submodel import ModelInfo, Submodel
from .tensorrt import library

log = logging.getLogger(__name__)
CPU = torch.device("cpu")
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
UNQUANTIZED = "16bit"  # as a precision


class EngineBuilder(Closing):
    """export -> optimize -> build -> load. Each runs the stages before it that are not already cached.

    backend: a name, or one for each submodel, as in "tensorrt,vae=triton" or the same as a mapping.
    precision: "int8" or "fp8", which are faster and lossy; or "16bit", even for a quantised file.
    low_memory: keep on the host the weights that are used once a request.
    slab: scratch memory to share with another builder's engines.
    """

    def __init__(
        self,
        backend: str | Mapping[str, str] = "auto",
        device: torch.device | str | None = None,
        *,
        dtype: torch.dtype | None = None,
        engine_dir: Path | str | None = None,
        cuda_graphs: bool = True,
        precision: str | None = None,
        low_memory: bool = False,
        slab: Slab | None = None,
        progress: bool = True,
        build_options: BuildOptions | None = None,
    ) -> None:
        asked, self.options = parse_backends(backend), build_options or BuildOptions()
        self.device = find_device(device or ("cpu" if asked["default"] == "onnxruntime" else None))
        self.choices = {part: choose_backend(self.device) if b == "auto" else b for part, b in asked.items()}
        self.backend, self._asked_dtype = self.choices["default"], dtype
        self._follows_file, precision = precision is None, None if precision == UNQUANTIZED else precision
        self.precision, self.low_memory, self.cuda_graphs = precision, low_memory, cuda_graphs
        self._check(slab)
        self.dtype = self.dtype_for(ModelInfo())
        self._checked: set[ModelInfo] = set()
        self.cache = EngineCache(engine_dir)

        names = set(self.choices.values())
        plans = any(FOLDERS[name] == "tensorrt" for name in names) and bool(library.gpu_of(self.device))
        self._owns_slab = slab is None and (plans or (cuda_graphs and self.device.type == "cuda"))
        self.slab = Slab(self.device) if self._owns_slab else slab
        shared = self.device, self.cache, self.options, self.slab, cuda_graphs, progress, precision
        self._backends = {name: backend_class(name)(name, *shared, low_memory) for name in names}
        self._other_triton: Backend | None = None
        self._residents: dict[Component, Resident] = {}
        self.spares = Spares()
        others = "".join(f", {b} for {part}" for part, b in self.choices.items() if part != "default")
        log.info("Using the %s backend on %s%s", self.backend, self.device, others)

    def follow_file(self, denoiser: str, quantized: bool) -> None:
        """Set the precision of the model that comes next, unless one was asked for.

        quantized: its denoiser is stored in 8 bits or fewer, and so runs in INT8 where it can.
        """
        if not self._follows_file:
            return
        self.precision = "int8" if quantized and self._choice(denoiser) == "triton" else None
        if (present := self._backends.get("triton")) and present.precision != self.precision:
            # A backend for each precision, since spare engines go to the backend that loaded them.
            other = self._other_triton or replace(present, precision=self.precision)
            self._backends["triton"], self._other_triton = other, present
        if self.precision:
            log.warning("The %s is quantised, so it runs in int8. --precision 16bit avoids that", denoiser)
        elif quantized:
            log.warning("The %s is quantised, but runs unquantised: int8 needs the triton backend", denoiser)

    def backend_of(self, submodel: Submodel) -> Backend:
        if submodel.info not in self._checked:
            self._check_model(submodel.info)
            self._checked.add(submodel.info)
        return self._backends[self._choice(submodel.name)]

    def dtype_for(self, info: ModelInfo, backend: str | None = None) -> torch.dtype:
        """The type that a model runs in, on this backend or on the default one."""
        backend = backend or self.backend
        for_gpu = self.device != CPU or FOLDERS[backend] == "tensorrt"  # which builds on a CPU for a GPU
        supported = (backend, info.dtype) != ("onnxruntime", torch.bfloat16)
        return self._asked_dtype or (info.dtype if for_gpu and supported else torch.float32)

    def weights(self, submodel: Submodel) -> WeightMap:
        """The map that every engine built on this submodel's component reads."""
        backend, component = self.backend_of(submodel), submodel.component
        device = CPU if backend.name == "onnxruntime" else self.device
        dtype = self.dtype_for(submodel.info, backend.name)
        if submodel.dtype and dtype == submodel.info.dtype:
            dtype = submodel.dtype
        if component not in self._residents:
            fresh = Resident(WeightMap(component, device, dtype, fused=backend.name == "triton"), backend)
            self._residents[component] = self.spares.take(component, backend, dtype) or fresh
        weights, first = self._residents[component].weights, self._residents[component].backend
        if first is not backend and (weights.device, weights.dtype) != (device, dtype):
            raise InputError(
                f"{submodel.name} shares its weights with a submodel on {first.name}, so it cannot run on "
                f"{backend.name}. Give both the same backend."
            )
        return weights

    def export(self, submodel: Submodel) -> Path:
        """The traced ONNX graph, whose weights are inputs."""
        return self._graph(submodel).export()

    def optimize(self, submodel: Submodel) -> Path:
        """The simplified graph, whose weights are external initialisers that are not stored with it."""
        return self._graph(submodel).optimize()

    def save_onnx(self, submodel: Submodel, folder: Path | str) -> Path:
        """Write the graph and its weights, in standard operators. It overwrites nothing."""
        return self._graph(submodel, standard=True).save(Path(folder))

    def build(self, submodel: Submodel) -> Path | None:
        """The file that `load` will read, or None on a backend that needs none."""
        return self.backend_of(submodel).build(submodel, self.weights(submodel))

    def load(self, submodel: Submodel) -> Engine:
        backend, weights = self.backend_of(submodel), self.weights(submodel)
        if self.low_memory and submodel.occasional and FOLDERS[backend.name] != "pytorch":
            raise InputError(
                f"low_memory cannot keep the {submodel.name} weights on the host with {backend.name}. "
                f"Use backend='{self.backend},{submodel.name}=torch'."
            )
        resident = self._residents[submodel.component]
        if engine := resident.take_idle(submodel, backend):
            return engine
        if self.spares:
            self.spares.trim(sum(other.nbytes for other in self._residents.values()))
        network = submodel.network(Ops())
        # Only PyTorch's engines choose, call by call, whether a graph is worth its copy of the inputs.
        graphed = network.graphed and (not network.graphed_bytes or FOLDERS[backend.name] == "pytorch")
        try:
            engine = (backend if graphed else _eager(backend)).load(submodel, weights)
        except torch.OutOfMemoryError:
            if not resident.engines:
                weights.release()
            raise OutOfMemoryError(
                f"The {submodel.name} weights do not fit in the free memory of {self.device}. "
                "Stop other programs that use it, or pass low_memory=True (--low-memory)."
            ) from None
        resident.engines[engine] = submodel, backend
        return engine

    def place(self, model: Any) -> Any:
        """Our own copy of a library's model that runs once a request, outside the engines."""
        where = ("cpu", torch.float32) if self.low_memory else (self.device, self.dtype)
        try:
            return torch.nn.Module.to(copy.deepcopy(model), *where).eval().requires_grad_(False)
        except torch.OutOfMemoryError:
            raise OutOfMemoryError(
                f"The {type(model).__name__} does not fit on {self.device}. Load with low_memory=True."
            ) from None

    def forget(self, component: Component) -> None:
        """Close the engines on this component, and free its weights."""
        if resident := self._residents.pop(component, None):
            resident.close()

    def retire(self) -> None:
        """Make a spare of all that is loaded. Whoever holds one of the engines must not use it again.

        A later component of the same architecture takes its engines over, and only the weights are rewritten.
        """
        for component in list(self._residents):
            self.spares.keep(self._residents.pop(component))

    def close(self) -> None:
        """Close every engine loaded here, and free their weights and, unless it was given, the slab."""
        for component in list(self._residents):
            self.forget(component)
        self.spares.clear()
        if self.slab and self._owns_slab:
            self.slab.release()
        elif self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _graph(self, submodel: Submodel, standard: bool = False) -> OnnxGraph:
        return OnnxGraph(submodel, self.weights(submodel), self.backend_of(submodel), standard)

    def _check(self, slab: Slab | None) -> None:
        names = set(self.choices.values())
        for name in sorted(names):
            if reason := why_not(name, self.device):
                raise BackendError(f"The {name} backend cannot run: {reason}.")
        if not isinstance(self.options, BuildOptions):
            raise InputError(f"build_options must be a BuildOptions, not {self.options!r}.")
        self.options.check_used_by(names)
        if self._asked_dtype not in (None, *DTYPES):
            raise InputError(f"dtype must be torch.float16, bfloat16 or float32, not {self._asked_dtype!r}.")
        if self._asked_dtype == torch.bfloat16 and "onnxruntime" in names:
            raise InputError("ONNX Runtime has no BF16 convolution. Use float32, or the torch backend.")
        if self.precision not in (None, *FORMATS):
            raise InputError(f"precision must be 'int8', 'fp8', '16bit' or None, not {self.precision!r}.")
        if self.precision and "triton" not in names:
            raise InputError(f"precision={self.precision!r} needs the triton backend, not {self.backend}.")
        if self.precision and (reason := why_no_kernels(self.device, self.precision)):
            raise BackendError(f"precision={self.precision!r} cannot run: {reason}.")
        if self.low_memory and self.device == CPU:
            raise InputError("low_memory saves GPU memory, and the device is the CPU. Leave it out.")
        if slab and slab.device != self.device:
            raise InputError(f"The slab is on {slab.device}, so it cannot serve engines on {self.device}.")

    def _check_model(self, info: ModelInfo) -> None:
        for part in self.choices.keys() - {"default"}:
            spellings = part, re.sub(r"\d+$", "N", part)
            if info.parts and not any(is_part(name, spelled) for name in info.parts for spelled in spellings):
                raise InputError(f"There is no submodel called {part!r}. Use {', '.join(info.parts)}.")
        if self.precision and info.denoiser and (backend := self._choice(info.denoiser)) != "triton":
            raise InputError(f"precision={self.precision!r} needs the triton backend, not {backend}.")
        for profile in self.options.profiles:
            tokens_of(profile, info)

    def _choice(self, name: str) -> str:
        """The backend of the longest part that covers this submodel."""
        parts = [part for part in self.choices if is_part(name, part)]
        return self.choices[max(parts, key=len, default="default")]


def _eager(backend: Backend) -> Backend:
    """The same, but it captures no CUDA graphs."""
    eager = copy.copy(backend)
    eager.cuda_graphs = False
    return eager
