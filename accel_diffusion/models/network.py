"""What a network is: named inputs, named outputs, recipes for its tensors, and a forward pass."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import ModelError
from ..ops.reference import Ops

Config = Mapping[str, Any]
Shapes = Mapping[str, Sequence[int]]
Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Recipe:
    """An engine tensor as a function of named checkpoint parameters."""

    sources: tuple[str, ...]
    make: Callable[..., Any]
    dtype: torch.dtype | None = None  # None: the engine's type
    part: int | None = None  # which of its results, if `make` has several


@dataclass(frozen=True)
class Dim:
    """A size that varies: `base` times `factor`, rounded up. Height and width count latent pixels."""

    base: str
    factor: float = 1

    def size(self, sizes: Mapping[str, int]) -> int:
        return math.ceil(sizes[self.base] * self.factor)


BATCH, TOKENS, STEPS = map(Dim, ("batch", "tokens", "steps"))
PATCHES = Dim("patches")  # a transformer's tokens of one image, with those of its reference pictures
PREFIX = Dim("prefix")  # a prompt's tokens, with those of the pictures in it
SLOTS = Dim("slots")  # one picture's squares of 2x2 patches


@dataclass(frozen=True)
class Port:
    """One input of a network."""

    dims: tuple[int | Dim, ...]
    dtype: torch.dtype | None = None  # None: the engine's type

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(dim if isinstance(dim, int) else dim.size(sizes) for dim in self.dims)


def image_port(channels: int, factor: float = 1) -> Port:
    return Port((BATCH, channels, Dim("height", factor), Dim("width", factor)))


def stack_rows(*parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@dataclass(frozen=True)
class Scope:
    """A place in the checkpoint's names, where layers look up shapes and declare their tensors."""

    shapes: Shapes
    ops: Ops
    recipes: dict[str, Recipe] = field(default_factory=dict)
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.shapes

    def shape(self, name: str) -> Sequence[int]:
        if not self.has(name):
            raise ModelError(f"The checkpoint has no {self.prefix}{name}. Download or convert it again.")
        return self.shapes[self.prefix + name]

    def each(self, name: str) -> list["Scope"]:
        """The numbered children of `name`, in order."""
        start = f"{self.prefix}{name}."
        numbers = {int(key[len(start) :].partition(".")[0]) for key in self.shapes if key.startswith(start)}
        return [self / name / number for number in sorted(numbers)]

    def declare(
        self,
        name: str,
        sources: Sequence[str] = (),
        make: Callable[..., Any] = stack_rows,
        dtype: torch.dtype | None = None,
        part: int | None = None,
    ) -> str:
        """Record a tensor's recipe and return its key. By default it is the parameter of that name."""
        sources = sources or [name]
        for source in sources:
            self.shape(source)
        self.recipes[self.prefix + name] = Recipe(tuple(self.prefix + s for s in sources), make, dtype, part)
        return self.prefix + name


class Network(ABC):
    """A forward pass that holds no tensors, so that one description serves every backend.

    A key of `recipes` means the same tensor in every network built on one component with one `Ops`.
    """

    inputs: dict[str, Port]
    outputs: tuple[str, ...]
    occasional = False  # it runs once a request, so low-memory mode keeps its weights on the host
    shapes_in_use = 0  # sets of input shapes to keep a captured graph for, if more than engines do
    graphed = True  # as a CUDA graph, which keeps a copy of the inputs and the outputs for each set of shapes
    graphed_bytes: int | None = None  # a call with more input than this runs without one
    bulky: Collection[str] = ()  # inputs or outputs of up to GiB. Low-memory mode keeps them on the host
    runs_in_bands = False  # its operations are all among those of `BandedOps`

    def __init__(self, shapes: Shapes, ops: Ops) -> None:
        self.ops = ops
        self.scope = Scope(shapes, ops)
        self.recipes = self.scope.recipes
        # Further feeds that follow from one input. An engine keeps them for as long as that stays the same.
        self.summaries: Mapping[str, Callable[[Tensor], dict[str, Tensor]]] = {}

    @abstractmethod
    def __call__(self, w: Tensors, feeds: Tensors) -> tuple[Tensor, ...]:
        """The outputs, in the order of `outputs`, given a tensor for each recipe and each input."""

    def results(self, w: Tensors, feeds: Tensors) -> Iterable[Tensor]:
        """The same. A network with `bulky` outputs yields each as it is made."""
        return self(w, feeds)

    def scratch(self, feeds: Tensors) -> int:
        """About how many activation values are alive at the peak, if that is worth reserving."""
        return 0

    def example(self, sizes: Mapping[str, int], dtype: torch.dtype, seed: int = 0) -> dict[str, Tensor]:
        """Valid random feeds on the CPU, for tracing, checking and profiling."""
        generator = torch.Generator().manual_seed(seed)
        feeds = {}
        for name, port in self.inputs.items():
            values = torch.randn(port.shape(sizes), generator=generator)
            indices = port.dtype == torch.int64
            feeds[name] = (values.abs().mul(4).clamp(max=15) if indices else values).to(port.dtype or dtype)
        return feeds


def require(config: Config, what: str, **allowed: tuple[Any, ...]) -> None:
    """Refuse, by name, a config value that the forward pass does not implement."""
    for key, values in allowed.items():
        value = config.get(key, values[0])
        for item in value if isinstance(value, list | tuple) else [value]:
            if item not in values:
                choices = " or ".join(map(repr, values))
                raise ModelError(
                    f"The {what} has {key}={item!r}, which is not implemented. Use a model with {choices}."
                )
