"""Runs an ONNX model in an ONNX Runtime session."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path

import onnxruntime as ort
import torch
from torch import Tensor

from ...errors import BackendError, OutOfMemoryError
from ...models.network import Port
from ..engine import Engine
from ..options import BuildOptions

FATAL = 4  # errors reach the caller as exceptions, so they need no log


def choose_providers(options: BuildOptions, device: torch.device) -> list[str]:
    names = list(options.providers) or [f"{device.type.upper()}ExecutionProvider"]
    for name in names:
        if name not in (available := ort.get_available_providers()):
            raise BackendError(
                f"This ONNX Runtime has no {name}, only {', '.join(available)}. "
                "Install a build that has it, such as onnxruntime-gpu, or use device='cpu'."
            )
    return names


def open_session(
    model: bytes | Path,
    weights: Mapping[str, Tensor],
    options: BuildOptions,
    device: torch.device,
    profile_to: Path | None = None,
) -> ort.InferenceSession:
    """`weights` stand in for the model's external data. The session keeps its own copy of them."""
    ort.disable_telemetry_events()
    settings = ort.SessionOptions()
    settings.log_severity_level = FATAL
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.use_deterministic_compute = True
    # Sessions take turns, so none should keep the cores or its scratch memory.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    settings.enable_cpu_mem_arena = False
    if profile_to:
        settings.enable_profiling, settings.profile_file_prefix = True, str(profile_to)
    values = [ort.OrtValue.ortvalue_from_numpy(tensor.numpy()) for tensor in weights.values()]
    if values:
        settings.add_external_initializers(list(weights), values)
    names = choose_providers(options, device)
    on_gpu = ("CUDAExecutionProvider", "TensorrtExecutionProvider")
    providers = [(name, {"device_id": device.index or 0} if name in on_gpu else {}) for name in names]
    try:
        for plugin in options.plugins:
            settings.register_custom_ops_library(str(Path(plugin).absolute()))
        session = ort.InferenceSession(model, settings, providers, enable_fallback=False)
    except Exception as error:  # its errors share no base class
        raise _ours("load the model", error) from error
    for name in set(names) - set(session.get_providers()):
        raise BackendError(f"ONNX Runtime could not start its {name}. Install the libraries that it needs.")
    return session


def _ours(action: str, error: Exception) -> Exception:
    if isinstance(error, MemoryError) or "bad_alloc" in str(error) or "Failed to allocate" in str(error):
        return OutOfMemoryError(f"There is too little memory to {action}. Try a smaller size or batch.")
    return BackendError(f"ONNX Runtime could not {action}: {error}")


class OnnxRuntimeEngine(Engine):
    """A session prepacks its weights, so `open` is called again whenever `revision` changes."""

    def __init__(
        self,
        name: str,
        inputs: Mapping[str, Port],
        device: torch.device,
        dtype: torch.dtype,
        open: Callable[[], ort.InferenceSession],
        revision: Callable[[], int] = int,
    ) -> None:
        super().__init__(name, inputs, device, dtype)
        self.host_inputs = inputs.keys()
        self._open, self._revision, self._opened = open, revision, -1
        self._session: ort.InferenceSession | None = None
        self._lock = threading.Lock()
        self.session()

    def session(self) -> ort.InferenceSession:
        with self._lock:
            if self._session is None or self._opened != self._revision():
                self._session = None  # first, so that two copies of the weights are never held
                self._opened, self._session = self._revision(), self._open()
            return self._session

    def close(self) -> None:
        super().close()
        self._session = None

    def _run(self, feeds: dict[str, Tensor]) -> dict[str, Tensor]:
        session = self.session()
        arrays = {name: feed.detach().contiguous().numpy() for name, feed in feeds.items()}
        try:
            results = session.run(None, arrays)
        except Exception as error:
            raise _ours(f"run {self.name}", error) from error
        names = [output.name for output in session.get_outputs()]
        return {name: torch.from_numpy(out).to(self.device) for name, out in zip(names, results, strict=True)}
