"""Watches a network's operations one by one: for their times, and for the work that each does."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ...ops.reference import Affine, Ops
from ...weights.weight_map import WeightMap
from ..backend import Timing
from ..submodel import Submodel
from .engine import Uploaded

OPERATIONS = [name for name, member in vars(Ops).items() if callable(member) and not name.startswith("_")]
# In an ONNX graph, these are the linears and the attention that the reference makes them of.
COMPOUND = ("swiglu", "gelu_linear", "sigmoid_gate", "add_branch", "modulate", "joint_attention")
Watch = Callable[[str, str, Callable[[], Any], list[Tensor]], Any]  # (layer, operation, run it, its tensors)


class Work(NamedTuple):
    layer: str
    kind: str
    shapes: str
    flops: int
    nbytes: int  # read and written, if each tensor moves once


class _Watched(Mapping[str, Tensor]):
    """Stands for both the ops and the weights, so that an operation is named after the weight it reads."""

    def __init__(self, ops: Ops, watch: Watch, opened: Collection[str] = ()) -> None:
        """opened: operations whose parts are watched instead."""
        self.ops, self.watch, self.opened = ops, watch, opened
        self.tensors: Mapping[str, Tensor] = {}
        self.layer, self._keys = "input", dict[int, str]()

    def __getitem__(self, key: str) -> Tensor:
        tensor = self.tensors[key]
        self._keys[id(tensor)] = key
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __getattr__(self, name: str) -> Any:
        if name in self.opened:
            return partial(getattr(Ops, name), self)
        member = getattr(self.ops, name)

        def operation(*args: Any, **kwargs: Any) -> Any:
            if layers := list(_within(args, Affine)):
                self.layer = self._keys.get(id(layers[0].weight), self.layer).removesuffix(".weight")
            tensors = list(_within(args, Tensor))
            return self.watch(self.layer, name, lambda: member(*args, **kwargs), tensors)

        return operation if name in OPERATIONS else member


def _within(value: Any, kind: type) -> Iterator[Any]:
    """Those of this kind among nested tuples and lists, such as a `Branch`, in order."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _within(item, kind)


def count_work(
    submodel: Submodel, weights: WeightMap, feeds: Mapping[str, Tensor], exported: bool = False
) -> list[Work]:
    """What the reference does for feeds of these shapes. Nothing is computed."""
    work = []

    def watch(layer: str, kind: str, run: Callable[[], Any], tensors: list[Tensor]) -> Any:
        with FlopCounterMode(display=False) as counter:
            result = run()
        moved = [*tensors, *(result if isinstance(result, tuple) else [result])]
        shapes = " ".join("x".join(map(str, tensor.shape)) for tensor in tensors[:2])
        work.append(Work(layer, kind, shapes, counter.get_total_flops(), sum(t.nbytes for t in moved)))
        return result

    watched = _Watched(Ops(), watch, COMPOUND if exported else ())
    network = submodel.network(cast(Ops, watched))
    watched.tensors = {key: weights.describe(recipe) for key, recipe in network.recipes.items()}
    network(watched, {name: feed.to("meta") for name, feed in feeds.items()})
    return work


@torch.no_grad()
def time_operations(
    submodel: Submodel,
    ops: Ops,
    weights: WeightMap,
    device: torch.device,
    feeds: dict[str, Tensor],
    runs: int,
) -> list[list[Timing]]:
    marks: list[tuple[str, str, Any, Any]] = []
    on_gpu = device.type == "cuda"

    def now() -> Any:
        if on_gpu:  # external, so that a graph records it each time it is replayed
            event = torch.cuda.Event(enable_timing=True, external=True)
            event.record()
            return event
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() * 1000

    def watch(layer: str, kind: str, run: Callable[[], Any], _: list[Tensor]) -> Any:
        start, result = now(), run()
        marks.append((layer, kind, start, now()))
        return result

    watched = _Watched(ops, watch)
    network = submodel.network(cast(Ops, watched))
    watched.tensors = Uploaded(weights.resident(network.recipes), device)
    feeds = {name: feed.to(device) for name, feed in feeds.items()}

    def launch() -> None:
        marks.clear()
        network(watched, feeds)

    with torch.cuda.device(device if on_gpu else -1):
        run = _captured(launch) if on_gpu and weights.device == device else launch
        timings = []
        for _ in range(runs):
            run()
            if on_gpu:
                torch.cuda.synchronize()
            timings.append([Timing(n, k, a.elapsed_time(b) if on_gpu else b - a) for n, k, a, b in marks])
    return timings


def _captured(launch: Callable[[], None]) -> Callable[[], None]:
    """As a graph, or the times would be those of Python launching the kernels."""
    launch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        launch()
    return graph.replay
