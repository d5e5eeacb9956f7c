"""Stable Diffusion as fast as the GPU allows."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .engines.builder import EngineBuilder as EngineBuilder
    from .errors import AccelDiffusionError as AccelDiffusionError
    from .pipelines import load_pipeline as load_pipeline
    from .pipelines.pipeline import AcceleratedSDPipeline as AcceleratedSDPipeline
    from .pipelines.pipeline import AcceleratedSDXLPipeline as AcceleratedSDXLPipeline

# Loaded on first use, so that the command line can answer --help without importing torch.
_HOMES = {
    "AccelDiffusionError": "errors",
    "AcceleratedSDPipeline": "pipelines.pipeline",
    "AcceleratedSDXLPipeline": "pipelines.pipeline",
    "EngineBuilder": "engines.builder",
    "load_pipeline": "pipelines",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
