"""`accel-diffusion doctor`."""

import platform
from importlib.metadata import PackageNotFoundError, version

import typer

from .options import Device, EngineDir

PACKAGES = ("accel-diffusion", "torch", "triton", "diffusers", "transformers", "onnx", "onnxscript")
RUNTIMES = ("onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx")


def doctor(device: Device = None, engine_dir: EngineDir = None) -> None:
    """Show the GPU, the versions, and which backends work and why not."""
    import torch

    from ..engines.backends import BACKENDS, FOLDERS, choose_backend, find_device, why_not
    from ..engines.cache import EngineCache

    _line("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in (*PACKAGES, *RUNTIMES):
        try:
            _line(package, version(package))
        except PackageNotFoundError:
            _line(package, "not installed")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        _line(f"cuda:{index}", f"{gpu.name}, {memory}, compute capability {gpu.major}.{gpu.minor}")
    if not torch.cuda.device_count():
        cause = (
            "check the driver with nvidia-smi" if torch.version.cuda else "this PyTorch is built without CUDA"
        )
        _line("NVIDIA GPU", f"none found: {cause}")
    _line("Engine cache", str(EngineCache(engine_dir).folder))

    found = find_device(device)
    typer.echo(f"\nBackends on {found}, where auto means {choose_backend(found)}:")
    for backend in BACKENDS:
        builds_only = FOLDERS[backend] == "tensorrt" and found.type != "cuda"
        works = "builds portable plans, which need a GPU to run" if builds_only else "works"
        _line(backend, f"no: {reason}" if (reason := why_not(backend, found)) else works)


def _line(label: str, text: str) -> None:
    typer.echo(f"{label:<17}{text}")
