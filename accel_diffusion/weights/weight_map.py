"""From a component's parameters to engine tensors. Loading, adapters and refitting all come through here."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..models.network import Recipe
from .component import Component

Patch = Callable[[Tensor], Tensor]  # a pristine parameter -> a changed copy


class WeightMap:
    """One component's tensors on one device, shared by every engine built on it."""

    def __init__(self, component: Component, device: torch.device, dtype: torch.dtype) -> None:
        self.component, self.device, self.dtype = component, device, dtype
        self.revision = 0  # engines that keep their own copy of the weights watch this
        self.patches: Mapping[str, Patch] = {}
        self._resident: dict[str, tuple[Recipe, Tensor]] = {}

    def compute(self, recipe: Recipe) -> Tensor:
        """A recipe's present value. It may alias the checkpoint: do not write to it."""
        return recipe.make(*map(self._parameter, recipe.sources)).to(recipe.dtype or self.dtype)

    def describe(self, recipe: Recipe) -> Tensor:
        """A meta tensor with the recipe's shape and type."""
        sources = (torch.empty(self.component.shapes[name], device="meta") for name in recipe.sources)
        return recipe.make(*sources).to(recipe.dtype or self.dtype)

    def resident(self, recipes: Mapping[str, Recipe]) -> dict[str, Tensor]:
        """Tensors that keep their addresses and follow `patch`."""
        for key, recipe in recipes.items():
            if key not in self._resident:
                self._resident[key] = recipe, self.compute(recipe).clone()
        return {key: self._resident[key][1] for key in recipes}

    def patch(self, patches: Mapping[str, Patch]) -> None:
        """Replace all earlier patches. What changes is recomputed from the pristine parameters."""
        changed = patches.keys() | self.patches.keys()
        if not changed:
            return
        self.patches = dict(patches)
        self.revision += 1
        for recipe, tensor in self._resident.values():
            if not changed.isdisjoint(recipe.sources):
                tensor.copy_(self.compute(recipe))

    def release(self) -> None:
        self._resident.clear()

    def _parameter(self, name: str) -> Tensor:
        pristine = self.component.parameters[name].to(self.device).to(self.dtype)
        return self.patches[name](pristine) if name in self.patches else pristine
