"""Where the kernels can run. Importing this does not import Triton."""

import os
from importlib.util import find_spec
from shutil import which

import torch


def interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_no_kernels(device: torch.device, fp8: bool = False) -> str | None:
    """The cause and the remedy, or None if the kernels run on `device`."""
    if find_spec("triton") is None:
        return "Triton is not installed: pip install 'triton>=3.6'"
    if interpreted():
        return None
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return f"it needs an NVIDIA GPU, and the device is {device}"
    needed, found = (8, 9) if fp8 else (8, 0), torch.cuda.get_device_capability(device)
    if found < needed:
        return "{} compute capability {}.{} or later, and this GPU has {}.{}".format(
            "FP8 needs" if fp8 else "it needs", *needed, *found
        )
    if os.name == "posix" and not (os.environ.get("CC") or which("gcc") or which("clang")):
        return "Triton needs a C compiler: install gcc"
    return None
