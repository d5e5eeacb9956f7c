"""From an ONNX model to a serialised plan. It is strongly typed: the types are the graph's."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress, TaskID
from torch import Tensor

from ...errors import InputError
from ..cache import EngineCache, Key
from . import library as libraries
from .library import Library
from .profiles import Shapes


class PlanBuilder:
    """Parses on construction. `weights` are host tensors that stand in for the model's external data."""

    def __init__(self, library: Library, model: bytes | Path, weights: Mapping[str, Tensor]) -> None:
        self.library, self.weights, trt = library, weights, library.trt
        self.builder = trt.Builder(library.logger)
        self.network = self.builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self.parser = parser = trt.OnnxParser(self.network, library.logger)  # it owns the network's constants
        if isinstance(model, Path):
            parsed = parser.parse_from_file(str(model))
        else:
            parsed = (
                parser.load_model_proto(model)
                and all(parser.load_initializer(name, t.data_ptr(), t.nbytes) for name, t in weights.items())
                and parser.parse_model_proto()
            )
        if not parsed:
            errors = " ".join(str(parser.get_error(index)) for index in range(min(parser.num_errors, 1)))
            raise library.failure("parse the ONNX model", cause=errors)

    def strip_weights(self, config: Any) -> None:
        """Leave our weights, and only those, out of the plan, to be refitted when it is loaded."""
        for name in self.weights:
            if not self.network.mark_weights_refittable(name):
                raise self.library.failure(f"mark {name} as refittable")
        config.set_flag(self.library.trt.BuilderFlag.REFIT_INDIVIDUAL)
        config.set_flag(self.library.trt.BuilderFlag.STRIP_PLAN)

    def configure(
        self,
        profiles: Sequence[Shapes],
        optimization_level: int | None = None,
        tactic_sources: Sequence[str] | None = None,
    ) -> Any:
        trt, config = self.library.trt, self.builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        if optimization_level is not None:
            config.builder_optimization_level = optimization_level
        if tactic_sources is not None:
            config.set_tactic_sources(tactic_mask(self.library, tactic_sources))
        for shapes in profiles or [{}]:
            self._add_profile(config, shapes)
        return config

    def build(self, config: Any, device: torch.device, cache: EngineCache, bars: Progress) -> memoryview:
        """In a thread, because Python would hold back a Ctrl-C until TensorRT returned."""
        gpu = libraries.gpu_of(device)
        key = Key("tensorrt", "timing", {"gpu": gpu, "library": self.library.version})
        timings = None if self.library.rtx else _attach_timings(config, cache.read(key))
        config.progress_monitor = monitor = _monitor(self.library.trt, bars)

        def work() -> Any:
            with on_device(device):
                return self.builder.build_serialized_network(self.network, config)

        with ThreadPoolExecutor(1) as pool:
            try:
                plan = pool.submit(work).result()
            finally:
                monitor.wanted = False
        if plan is None:
            raise self.library.failure("build the plan", "If memory ran out, narrow the profiles.")
        if timings is not None:
            cache.update(key, lambda theirs: _merged(config, theirs))
        return memoryview(plan)  # not a copy: with its weights, a plan is as large as the model

    def _add_profile(self, config: Any, shapes: Shapes) -> None:
        inputs = {t.name: t for t in map(self.network.get_input, range(self.network.num_inputs))}
        for name in shapes.keys() - inputs.keys():
            raise InputError(f"A profile names {name!r}, but the model's inputs are {list(inputs)}.")
        profile = self.builder.create_optimization_profile()
        for name, tensor in inputs.items():
            if name not in shapes and (tensor.is_shape_tensor or -1 in tuple(tensor.shape)):
                what = "values" if tensor.is_shape_tensor else "shape"
                raise InputError(
                    f"The {what} of {name} can vary: pass profiles=[{{{name!r}: (low, best, high)}}]."
                )
            if name in shapes:
                if not tensor.is_shape_tensor and not _can_be(tuple(tensor.shape), shapes[name]):
                    raise InputError(
                        f"{name} has shape {list(tensor.shape)}, so it cannot be {shapes[name]}."
                    )
                (profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape)(
                    name, *shapes[name]
                )
        if config.add_optimization_profile(profile) < 0:
            raise self.library.failure(f"use the profile {shapes}")


def on_device(device: torch.device) -> Any:
    """TensorRT works on the calling thread's current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def tactic_mask(library: Library, names: Sequence[str]) -> int:
    sources = library.trt.TacticSource.__members__
    for name in names:
        if name.upper() not in sources:
            raise InputError(f"{library.version} has no tactic source {name!r}, only {', '.join(sources)}.")
    return sum({1 << int(sources[name.upper()]) for name in names})


def _can_be(declared: tuple[int, ...], shapes: Sequence[Sequence[int]]) -> bool:
    return all(
        len(shape) == len(declared) and all(d in (-1, size) for d, size in zip(declared, shape, strict=True))
        for shape in shapes
    )


def _attach_timings(config: Any, stored: bytes | None) -> Any:
    """The caller keeps the result, which must outlive the build."""
    timings = config.create_timing_cache(stored or b"")
    if timings is None or not config.set_timing_cache(timings, False):
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    return timings


def _merged(config: Any, theirs: bytes | None) -> bytes:
    """Our timings, with whatever other builds have stored meanwhile."""
    ours = config.get_timing_cache()
    if theirs and (other := config.create_timing_cache(theirs)) is not None:
        ours.combine(other, False)
    return bytes(ours.serialize())


def _monitor(trt: Any, bars: Progress) -> Any:
    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.wanted = True
            self.phases: dict[str | None, tuple[TaskID, int]] = {}  # bar, depth

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            depth = self.phases.get(parent_phase, (None, 0))[1] + 1
            self.phases[phase_name] = bars.add_task("  " * depth + phase_name, total=num_steps), depth

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase := self.phases.get(phase_name):
                bars.update(phase[0], completed=step + 1)
            return self.wanted

        def phase_finish(self, phase_name: str) -> None:
            if phase := self.phases.pop(phase_name, None):
                bars.remove_task(phase[0])

    return Monitor()
