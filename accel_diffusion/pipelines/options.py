"""The options of loading a pipeline, sorted among the builder, the checkpoint and the pipeline itself."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..engines.builder import EngineBuilder
from ..errors import InputError
from ..weights.hub import ACCESS, OPTIONS
from ..weights.loading import load_checkpoint
from .arguments import default, refuse_unknown
from .request import check_step_cache
from .schedule import check_scheduler

BUILDER = tuple(inspect.signature(EngineBuilder).parameters)
CHECKPOINT = (*inspect.signature(load_checkpoint).parameters.keys() - {"source", "hub"}, *OPTIONS)
OWN = ("controlnet", "step_cache", "torch_dtype")
# diffusers' options that have only one value here: that value, and what to do about another.
FIXED = {
    "add_watermarker": (False, "Watermark the images that are returned"),
    "requires_safety_checker": (False, "Leave it out: a checkpoint's own checker runs"),
    "low_cpu_mem_usage": (True, "Leave it out: weights are always memory-mapped"),
}


@dataclass(frozen=True)
class LoadOptions:
    builder: dict[str, Any]
    checkpoint: dict[str, Any]
    own: dict[str, Any]

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "LoadOptions":
        refuse_unknown(options, {*BUILDER, *CHECKPOINT, *OWN, *FIXED})
        for name, (value, remedy) in FIXED.items():
            if default(options.get(name), value) is not value:
                raise InputError(f"{name}={options[name]!r:.40} is not implemented. {remedy}.")
        builder, checkpoint, own = (
            {name: options[name] for name in names if name in options} for names in (BUILDER, CHECKPOINT, OWN)
        )
        if (dtype := own.pop("torch_dtype", None)) and builder.setdefault("dtype", dtype) != dtype:
            raise InputError("dtype and torch_dtype mean the same, and differ. Pass one.")
        if checkpoint.get("scheduler") is not None:
            check_scheduler(checkpoint["scheduler"])
        check_step_cache(default(own.get("step_cache"), 1))
        return cls(builder, checkpoint, own)

    @property
    def access(self) -> dict[str, Any]:
        """The Hub arguments that also suit a ControlNet's repository."""
        return {name: value for name, value in self.checkpoint.items() if name in ACCESS}

    def check_loaded(self) -> None:
        """The source is a diffusers pipeline, so nothing is read from files."""
        for name in self.checkpoint:
            raise InputError(f"{name} cannot change a loaded pipeline. Set it on that pipeline.")

    def check_refiner(self, builder: EngineBuilder) -> None:
        shared = [name for name, value in self.builder.items() if (name, value) != ("dtype", builder.dtype)]
        for name in [*shared, *self.own, *self.checkpoint.keys() & {"vae"}]:
            raise InputError(f"{name} is not for a refiner, which runs as its base does. Leave it out.")
