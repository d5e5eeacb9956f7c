"""From a component's parameters to engine tensors. Loading, adapters and refitting all come through here."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from ..errors import ModelError
from ..models.network import Recipe
from .component import Component
from .merging import Layer, Merger, Uses, by_parameter

HEADROOM = 4 * 2**30  # bytes of GPU memory that adapters leave free, for scratch and for other engines
ALIGNMENT = 128  # values, so that a copy inside a larger block suits the same kernels as a fresh tensor


def has_room(device: torch.device, size: int) -> bool:
    """Whether a GPU can spare `size` bytes for something that could also stay on the host."""
    return device.type == "cuda" and torch.cuda.mem_get_info(device)[0] - size >= HEADROOM


def spaces(shapes: Iterable[Sequence[int]]) -> list[int]:
    return [-(-math.prod(shape) // ALIGNMENT) * ALIGNMENT for shape in shapes]


def carve(block: Tensor, shapes: Collection[Sequence[int]]) -> list[Tensor]:
    """Tensors of these shapes in one block, which is much quicker to allocate than a thousand small ones."""
    pieces = zip(block.split(spaces(shapes)), shapes, strict=True)
    return [piece[: math.prod(shape)].view(shape) for piece, shape in pieces]


class WeightMap:
    """One component's tensors on one device, shared by every engine built on it."""

    def __init__(self, component: Component, device: torch.device, dtype: torch.dtype) -> None:
        self.component, self.device, self.dtype = component, device, dtype
        self.revision = 0  # engines that keep their own copy of the weights watch this
        self.layers: list[Layer] = []
        self.patches: Mapping[str, Uses] = {}  # `layers`, by parameter
        self.frugal = False  # keep adapters and pristine parameters on the host, whatever the room
        self._merge = Merger()
        self._resident: dict[str, tuple[Recipe, Tensor]] = {}
        # Where each parameter went: into rows of resident tensors as it is, or through recipes, by key.
        self._rows: dict[str, list[Tensor]] = {}
        self._derived: dict[str, list[str]] = {}
        self._shuffled: dict[str, tuple[Tensor, Tensor]] = {}  # a tensor of its rows, and their order
        self._kept: dict[str, Tensor] = {}  # pristine, on the device
        self._unsure: set[str] = set()  # parameters that an interrupted `patch` may have half written

    def compute(self, recipe: Recipe) -> Tensor:
        """A recipe's present value. It may alias the checkpoint: do not write to it."""
        with self._exactly():
            parts = [self._value(name, self.patches) for name in recipe.sources]
            return recipe.make(*parts).to(recipe.dtype or self.dtype)

    def describe(self, recipe: Recipe) -> Tensor:
        """A meta tensor with the recipe's shape and type."""
        sources = (torch.empty(self.component.shapes[name], device="meta") for name in recipe.sources)
        return recipe.make(*sources).to(recipe.dtype or self.dtype)

    def resident(self, recipes: Mapping[str, Recipe], on_host: bool = False) -> dict[str, Tensor]:
        """Tensors that keep their addresses and follow `patch`."""
        with torch.inference_mode(False):  # or only inference mode could write to them
            for key, recipe in recipes.items():
                if key not in self._resident:
                    self._resident[key] = (
                        recipe,
                        self.compute(recipe).to("cpu" if on_host else self.device, copy=True),
                    )
                    self._locate(key)
        return {key: self._resident[key][1] for key in recipes}

    def patch(self, layers: Sequence[Layer]) -> None:
        """Merge these into the pristine parameters, replacing earlier ones. A failure changes nothing."""
        layers = list(layers)
        if layers == self.layers and not self._unsure:
            return
        before, after = self.patches, by_parameter(layers)
        changed = [name for name in {**before, **after} if before.get(name) != after.get(name)]
        changed += self._unsure.difference(changed)
        self._merge = Merger()
        with self._exactly():
            self._keep(changed)
            self._check_range({name: after[name] for name in changed if name in after})
            self._unsure.update(changed)
            try:
                self._write(changed, after)
            except BaseException:
                with suppress(Exception):  # failing that, the next `patch` writes them
                    self._write(changed, before)
                    self._unsure.clear()
                raise
        self.layers, self.patches = layers, after
        self.revision += bool(changed)
        self._unsure.clear()

    def allocate(self, shapes: Iterable[Sequence[int]]) -> Tensor | None:
        """A block of zeros to `carve`, or None if the device is short of room."""
        size = sum(spaces(shapes))
        if self.frugal or not has_room(self.device, size * self.dtype.itemsize):
            return None
        return torch.zeros(size, device=self.device, dtype=self.dtype)

    def drop_pristine(self) -> None:
        """Free the pristine copies on the device. The host still has them."""
        if self._kept:
            self._kept.clear()
            torch.cuda.empty_cache()

    def release(self) -> None:
        for table in (self._resident, self._rows, self._derived, self._shuffled, self._kept):
            table.clear()
        self._merge = Merger()

    @contextmanager
    def _exactly(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    def _pristine(self, name: str) -> Tensor:
        if (kept := self._kept.get(name)) is not None:
            return kept
        self.component.check_files()
        return self.component.parameters[name].to(self.device).to(self.dtype)

    def _value(self, name: str, patches: Mapping[str, Uses]) -> Tensor:
        return self._merge(self._pristine(name), patches[name]) if name in patches else self._pristine(name)

    def _locate(self, key: str) -> None:
        """Find out whether a recipe only rearranges the rows of matrices, by giving it their row numbers."""
        recipe, tensor = self._resident[key]
        shapes = [self.component.shapes[name] for name in recipe.sources]
        heights = [math.prod(shape[:1]) for shape in shapes]
        matrices = all(len(shape) == 2 and tensor.shape == (sum(heights), shape[1]) for shape in shapes)
        if (
            matrices
            and recipe.dtype is None
            and tensor.is_contiguous()
            and tensor.device.type == self.device.type
        ):
            numbers = torch.arange(len(tensor), dtype=torch.float32, device="cpu")
            order = recipe.make(*numbers[:, None].split(heights)).flatten()
            if torch.equal(order, numbers):
                for name, rows in zip(recipe.sources, tensor.split(heights), strict=True):
                    self._rows.setdefault(name, []).append(rows)
                return
            if len(shapes) == 1 and torch.equal(order.sort().values, numbers):
                self._shuffled[recipe.sources[0]] = tensor, order.long()
        for name in recipe.sources:
            self._derived.setdefault(name, []).append(key)

    def _recipes_of(self, names: Collection[str]) -> list[tuple[Recipe, Tensor]]:
        keys = dict.fromkeys(key for name in names for key in self._derived.get(name, ()))
        return [self._resident[key] for key in keys]

    def _keep(self, changed: list[str]) -> None:
        """Put on the device the pristine parameters that writing `changed` reads, if it has room."""
        needed = [name for name in changed if name in self._rows]
        needed += [name for recipe, _ in self._recipes_of(changed) for name in recipe.sources]
        shapes = {name: self.component.shapes[name] for name in needed if name not in self._kept}
        if not shapes:
            return
        block = self.allocate(shapes.values())
        if block is None:
            self.component.check_files()
            return
        for name, copy in zip(shapes, carve(block, shapes.values()), strict=True):
            intact = name not in self.patches and name not in self._unsure
            if intact and name in self._rows:  # far quicker than an upload
                copy.copy_(self._rows[name][0])
            elif intact and name in self._shuffled:
                tensor, order = self._shuffled[name]
                copy.index_copy_(0, order.to(self.device, non_blocking=True), tensor)
            else:
                copy.copy_(self._pristine(name))
            self._kept[name] = copy

    def _check_range(self, patches: Mapping[str, Uses]) -> None:
        """Refuse a merge that overflows. Bounds clear ordinary adapters without touching the device."""
        limit = torch.finfo(self.dtype).max / 4
        for name, uses in patches.items():
            if not sum([change.reach * abs(strength) for change, strength in uses]) < limit:
                pristine = self._pristine(name)
                if (pristine.isfinite() & ~self._merge(pristine, uses).isfinite()).any():
                    raise ModelError(
                        f"The LoRAs take {name} past the range of {self.dtype}. Lower their weights."
                    )

    def _write(self, changed: list[str], patches: Mapping[str, Uses]) -> None:
        for name in changed:
            for rows in self._rows.get(name, ()):
                if name in patches:
                    self._merge(self._pristine(name), patches[name], rows)
                else:
                    rows.copy_(self._pristine(name))
        values: dict[str, Tensor] = {}
        for recipe, tensor in self._recipes_of(changed):
            # Recipes with the same sources are neighbours: an FP8 weight and its scale, for one.
            values = {n: values[n] if n in values else self._value(n, patches) for n in recipe.sources}
            tensor.copy_(recipe.make(*[values[name] for name in recipe.sources]))
