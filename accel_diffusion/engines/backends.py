"""Which backends work here, and which one `auto` means. Asking imports none of them."""

import torch

from ..errors import BackendError, InputError
from ..ops.support import why_no_kernels

BACKENDS = ("triton", "torch")


def find_device(device: torch.device | str | None) -> torch.device:
    """The named device with its index filled in, or by default the accelerator, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        found = torch.device(device or accelerator or "cpu")
    except RuntimeError:
        raise InputError(f"{device!r} is not a device. Use cpu, cuda, cuda:1 or the like.") from None
    if found.type == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if accelerator and accelerator.type == found.type else 0
    if (found.index or 0) >= count:
        raise BackendError(
            f"PyTorch finds {count} {found.type} devices, so {found} cannot be used. "
            "Choose another device, or run `accel-diffusion doctor`."
        )
    index = torch.accelerator.current_device_index() if found.index is None else found.index
    return torch.device(found.type, index)


def why_not(backend: str, device: torch.device) -> str | None:
    """The cause and the remedy, or None if `backend` runs on `device`."""
    if backend not in BACKENDS:
        raise InputError(f"There is no backend called {backend!r}. Use auto, {', '.join(BACKENDS)}.")
    return why_no_kernels(device) if backend == "triton" else None


def choose_backend(device: torch.device) -> str:
    """The fastest backend that works on `device`."""
    candidates = ("torch",) if device.type == "cpu" else ("triton", "torch")
    return next(backend for backend in candidates if why_not(backend, device) is None)
