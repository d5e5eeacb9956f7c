"""Export, optimise, and a session that is given the weight map's tensors."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime as ort
from torch import Tensor

from ...weights.weight_map import WeightMap
from ..backend import Backend, Timing
from ..onnx.graph import OnnxGraph
from ..submodel import Submodel
from .engine import OnnxRuntimeEngine, choose_providers, open_session


class OnnxRuntimeBackend(Backend):
    def build(self, submodel: Submodel, weights: WeightMap) -> Path:
        graph = OnnxGraph(submodel, weights, self)
        graph.weight_names()
        return graph.optimize()

    def load(
        self, submodel: Submodel, weights: WeightMap, profile_to: Path | None = None
    ) -> OnnxRuntimeEngine:
        choose_providers(self.options, self.device)  # to fail before the export
        graph = OnnxGraph(submodel, weights, self)
        model, names = graph.model(), graph.weight_names()

        def open() -> ort.InferenceSession:
            tensors = {name: graph.weight(name) for name in names}
            return open_session(model, tensors, self.options, self.device, profile_to)

        inputs = graph.network.inputs
        return OnnxRuntimeEngine(
            submodel.name, inputs, self.device, weights.dtype, open, lambda: weights.revision
        )

    def time_layers(
        self, submodel: Submodel, weights: WeightMap, feeds: dict[str, Tensor], runs: int
    ) -> list[list[Timing]]:
        with TemporaryDirectory() as folder, self.load(submodel, weights, Path(folder) / "profile") as engine:
            for _ in range(runs):
                engine(**feeds)
            events = json.loads(Path(engine.session().end_profiling()).read_bytes())
        timings = [
            Timing(event["name"].removesuffix("_kernel_time"), event["args"]["op_name"], event["dur"] / 1000)
            for event in events
            if event["name"].endswith("_kernel_time")
        ]
        count = len(timings) // runs
        return [timings[run * count : (run + 1) * count] for run in range(runs)]

    def identify(self, submodel: Submodel, weights: WeightMap) -> list[str]:
        providers = choose_providers(self.options, self.device)
        return [OnnxGraph(submodel, weights, self).key.stem, ort.__version__, *providers]


BACKEND = OnnxRuntimeBackend
