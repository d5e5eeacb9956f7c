"""From a component's parameters to engine tensors. Loading, adapters and refitting all come through here."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor

from ..errors import ModelError
from ..models.network import Recipe
from .component import Component
from .merging import Job, Layer, Uses, by_parameter, merge, merge_each, merge_together
from .pinned import pinned_like
from .stored import same_values
from .uploads import uploaded

HEADROOM = 4 * 2**30  # bytes of GPU memory that adapters leave free, for scratch and for other engines
MERGE_BYTES = 128 << 20  # of parameters that are merged at once; a quarter of that where room is short
COPIES = 16  # results that are stored in one call, within those bytes: a switch is bound by the host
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


@lru_cache(maxsize=256)
def _row_order(make: Callable[..., Tensor], heights: tuple[int, ...]) -> tuple[str | None, Tensor]:
    """Find out whether a recipe only rearranges the rows of matrices, by giving it their row numbers."""
    numbers = torch.arange(sum(heights), dtype=torch.float32, device="cpu")
    order = make(*numbers[:, None].split(heights)).flatten()
    shuffled = "shuffled" if torch.equal(order.sort().values, numbers) else None
    return "stacked" if torch.equal(order, numbers) else shuffled, order.long()


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # the test is quicker than the call


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


class WeightMap:
    """One component's tensors on one device, shared by every engine built on it.

    fused: merge LoRAs with a Triton kernel.
    """

    def __init__(
        self, component: Component, device: torch.device, dtype: torch.dtype, fused: bool = False
    ) -> None:
        self.component, self.device, self.dtype = component, device, dtype
        self.revision = 0  # engines that keep their own copy of the weights watch this
        self.base = 0  # and this, which counts the checkpoints that `rebase` has brought
        self.layers: list[Layer] = []
        self.patches: Mapping[str, Uses] = {}  # `layers`, by parameter
        self.low_memory = False  # keep adapters and pristine parameters on the host, whatever the room
        self._merge = merge_together if fused else merge_each
        self._resident: dict[str, tuple[Recipe, Tensor]] = {}
        # Where each parameter went: into rows of resident tensors as it is, or through recipes, by key.
        self._rows: dict[str, list[Tensor]] = {}
        self._derived: dict[str, list[str]] = {}
        self._shuffled: dict[str, tuple[Tensor, Tensor]] = {}  # a tensor of its rows, and their order
        self._kept: dict[str, Tensor] = {}  # pristine, on the device
        self._unsure: set[str] = set()  # parameters whose tensors may hold other values, after a failure

    def compute(self, recipe: Recipe) -> Tensor:
        """A recipe's present value. It may alias the checkpoint: do not write to it."""
        with self._exactly():
            return next(self._results([recipe], self.patches))

    def describe(self, recipe: Recipe) -> Tensor:
        """A meta tensor with the recipe's shape and type."""
        sources = (torch.empty(self.component.shapes[name], device="meta") for name in recipe.sources)
        return self._part(recipe, recipe.make(*sources))

    def resident(self, recipes: Mapping[str, Recipe], on_host: bool = False) -> dict[str, Tensor]:
        """Tensors that keep their addresses and follow `patch`."""
        new = {key: recipe for key, recipe in recipes.items() if key not in self._resident}
        with torch.inference_mode(False), self._exactly():  # or only inference mode could write to them
            layouts = [self.describe(recipe) for recipe in new.values()] if on_host else []
            homes = iter(pinned_like(layouts, self.device))
            for (key, recipe), value in zip(
                new.items(), self._results(new.values(), self.patches), strict=True
            ):
                tensor = next(homes).copy_(value) if on_host else value.to(self.device, copy=True)
                self._resident[key] = recipe, tensor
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

    def differences(self, component: Component) -> set[str]:
        """The parameters that another component of the same shapes is not known to share."""
        own = self.component.parameters
        return {name for name, tensor in component.parameters.items() if not same_values(tensor, own[name])}

    def forget_patches(self) -> None:
        """Free the adapters and the pristine copies. No engine may run before the next `rebase`."""
        self._unsure.update(self.patches)
        self.layers, self.patches = [], {}
        self._kept.clear()

    def rebase(self, component: Component) -> None:
        """Hold another component's values, unpatched. If this fails, no engine may run before it succeeds."""
        self.forget_patches()
        differing, self.component = self.differences(component), component
        self._unsure |= differing
        self.base += bool(differing)
        self.revision += bool(self._unsure)
        with self._exactly():
            self._write([name for name in component.parameters if name in self._unsure], {})
        self._unsure.clear()

    def allocate(self, shapes: Iterable[Sequence[int]]) -> Tensor | None:
        """A block of zeros to `carve`, or None if the device is short of room."""
        size = sum(spaces(shapes))
        if self.low_memory or not has_room(self.device, size * self.dtype.itemsize):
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

    @contextmanager
    def _exactly(self) -> Iterator[None]:
        index = self.device.index if self.device.type == "cuda" else -1  # Triton launches on the current GPU
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), torch.cuda.device(index):
            yield

    def _pristine(self, names: Collection[str]) -> Iterator[Tensor]:
        """Each as it is needed, so that few are on the device at once."""
        kept = [self._kept.get(name) for name in names]
        stored = [self.component.parameters[n] for n, copy in zip(names, kept, strict=True) if copy is None]
        uploads = uploaded(stored, self.device, self.dtype)
        return (_as(next(uploads), self.dtype) if copy is None else copy for copy in kept)

    def _merged(
        self, names: Sequence[str], patches: Mapping[str, Uses], outs: Sequence[Tensor] = ()
    ) -> Iterator[Tensor]:
        """Each parameter with its patches, which are merged a batch at a time: into `outs`, if given."""
        jobs: list[Job] = []
        values, size, limit = [], 0, MERGE_BYTES // (4 if self.low_memory else 1)
        for index, (name, value) in enumerate(zip(names, self._pristine(names), strict=True)):
            if name in patches:
                jobs.append((value, patches[name], outs[index] if outs else _like(value)))
            values.append(jobs[-1][2] if name in patches else value)
            size += value.nbytes
            if size >= limit or not jobs or index == len(names) - 1:
                self._merge(jobs)
                yield from values
                jobs, values, size = [], [], 0

    def _results(self, recipes: Iterable[Recipe], patches: Mapping[str, Uses]) -> Iterator[Tensor]:
        """Neighbouring recipes share their work, as a weight in 8 bits and its scale do."""
        calls = [(*call, list(group)) for call, group in groupby(recipes, lambda r: (r.make, r.sources))]
        values = self._merged([name for _, sources, _ in calls for name in sources], patches)
        for make, sources, group in calls:
            made = make(*islice(values, len(sources)))
            yield from (self._part(recipe, made) for recipe in group)

    def _part(self, recipe: Recipe, made: Any) -> Tensor:
        return _as(made if recipe.part is None else made[recipe.part], recipe.dtype or self.dtype)

    def _locate(self, key: str) -> None:
        """Note where a resident tensor's parameters went."""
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
            kind, order = _row_order(recipe.make, tuple(heights))
            if kind == "stacked":
                for name, rows in zip(recipe.sources, tensor.split(heights), strict=True):
                    self._rows.setdefault(name, []).append(rows)
                return
            if kind == "shuffled" and len(shapes) == 1:
                self._shuffled[recipe.sources[0]] = tensor, order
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
        copies, missing = dict(zip(shapes, carve(block, shapes.values()), strict=True)), []
        for name, copy in copies.items():
            intact = name not in self.patches and name not in self._unsure
            if intact and name in self._rows:  # far quicker than an upload
                copy.copy_(self._rows[name][0])
            elif intact and name in self._shuffled:
                tensor, order = self._shuffled[name]
                copy.index_copy_(0, order.to(self.device, non_blocking=True), tensor)
            else:
                missing.append(name)
        for name, pristine in zip(missing, self._pristine(missing), strict=True):
            copies[name].copy_(pristine)
        self._kept |= copies

    def _check_range(self, patches: Mapping[str, Uses]) -> None:
        """Refuse a merge that overflows. Bounds clear ordinary adapters without touching the device."""
        limit = torch.finfo(self.dtype).max / 4
        for name, uses in patches.items():
            if not sum([change.bound * abs(strength) for change, strength in uses]) < limit:
                pristine = next(self._pristine([name]))
                if (pristine.isfinite() & ~merge(pristine, uses, _like(pristine)).isfinite()).any():
                    raise ModelError(
                        f"The LoRAs take {name} past the range of {self.dtype}. Lower their weights."
                    )

    def _write(self, changed: list[str], patches: Mapping[str, Uses]) -> None:
        places = [(name, rows) for name in changed for rows in self._rows.get(name, ())]
        names, outs = [name for name, _ in places], [rows for _, rows in places]
        for rows, value in zip(outs, self._merged(names, patches, outs), strict=True):
            if value is not rows:
                rows.copy_(value)
        derived = self._recipes_of(changed)
        pairs = zip((t for _, t in derived), self._results((r for r, _ in derived), patches), strict=True)
        tensors, values, size = [], [], 0
        for count, (tensor, value) in enumerate(pairs, 1):
            tensors.append(tensor)
            values.append(value)
            size += value.nbytes
            if self.low_memory or size >= MERGE_BYTES or len(values) == COPIES or count == len(derived):
                torch._foreach_copy_(tensors, values)
                tensors, values, size = [], [], 0
