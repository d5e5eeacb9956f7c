"""One model of a checkpoint (a UNet, a VAE, a text encoder), as it was loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class Component:
    config: Mapping[str, Any]  # complete: the library's defaults are filled in
    parameters: Mapping[str, Tensor]  # on the host, in any floating type, never written to

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self.parameters.items()}

    @classmethod
    def from_module(cls, module: nn.Module) -> "Component":
        """A copy of a diffusers or transformers model, so that later changes to it do not reach us."""
        source: Any = module.config
        config = dict(source) if isinstance(source, Mapping) else source.to_dict()
        parameters = {
            name.removeprefix("text_model."): tensor.detach().to("cpu", copy=True)
            for name, tensor in module.state_dict().items()
        }
        return cls(config | {"_class_name": type(module).__name__}, parameters)
