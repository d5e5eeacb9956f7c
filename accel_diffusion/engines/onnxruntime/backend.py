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
        path, _ = graph.optimize(), graph.offsets  # both are cached, so that `load` need not import ONNX
        return path

    def load(
        self, submodel: Submodel, weights: WeightMap, profile_to: Path | None = None
    ) -> OnnxRuntimeEngine:
        choose_providers(self.options, self.device)  # to fail before the export
        graph = OnnxGraph(submodel, weights, self)
        model = graph.model

        def open() -> ort.InferenceSession:
            return open_session(model, {graph.data_file: graph.data()}, self.options, self.device, profile_to)

        inputs = graph.network.inputs
        return OnnxRuntimeEngine(
            submodel.name, inputs, self.device, weights.dtype, open, lambda: weights.revision
        )

    def time_layers(
        self, submodel: Submodel, weights: WeightMap, feeds: dict[str, Tensor], runs: int
    ) -> list[list[Timing]]:
        import onnx

        with TemporaryDirectory() as folder, self.load(submodel, weights, Path(folder) / "profile") as engine:
            for _ in range(runs):
                engine(**feeds)
            events = json.loads(Path(engine.session().end_profiling()).read_bytes())
        # It names a convolution that it has rewritten after its result, which for an output hides the layer.
        nodes = onnx.load_model_from_string(OnnxGraph(submodel, weights, self).model).graph.node
        renamed = {f"{node.output[0]}_nchwc": node.name for node in nodes}
        kernels = [(event["name"].removesuffix("_kernel_time"), event) for event in events]
        timings = [
            Timing(renamed.get(name, name), event["args"]["op_name"], event["dur"] / 1000)
            for name, event in kernels
            if name != event["name"]
        ]
        count = len(timings) // runs
        return [timings[run * count : (run + 1) * count] for run in range(runs)]

    def identify(self, submodel: Submodel, weights: WeightMap) -> list[str]:
        providers = choose_providers(self.options, self.device)
        return [OnnxGraph(submodel, weights, self).key.stem, ort.__version__, *providers]


BACKEND = OnnxRuntimeBackend
