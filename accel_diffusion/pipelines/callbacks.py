"""`callback_on_step_end`, and the pipeline attributes that diffusers' callbacks read and write."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..errors import InputError
from .denoiser import Denoiser


class Running:
    """The state of the request that holds the lock, or of the last one, under diffusers' names."""

    _guidance_scale = 0.0
    _interrupt = False
    num_timesteps = 0

    @property
    def guidance_scale(self) -> float:
        return self._guidance_scale

    @property
    def interrupt(self) -> bool:
        return self._interrupt


def call_back(
    pipe: Running,
    denoiser: Denoiser,
    step: int,
    timestep: Tensor,
    latents: Tensor,
    image_contexts: Callable[[], list[Tensor]],
) -> Tensor:
    """Returns the latents. Conditioning runs again only if the callback changed what it depends on."""
    request, tensors = denoiser.request, denoiser.tensors
    if request.given.callback_on_step_end is None:
        return latents
    shown = {name: latents if name == "latents" else tensors[name] for name in request.watched}
    before, guided = {name: (x, _version(x)) for name, x in tensors.items()}, denoiser.guided
    revision = denoiser.weights.revision
    returned = request.given.callback_on_step_end(pipe, step, timestep, shown)
    returned = {} if returned is None else returned
    if not isinstance(returned, Mapping) or not all(isinstance(x, Tensor) for x in returned.values()):
        raise InputError(f"The callback must return a dictionary of tensors, or None, not {returned!r:.80}.")
    returned = dict(returned)
    latents = returned.pop("latents", latents)
    for name in returned.keys() - tensors.keys():
        raise InputError(f"The callback returned {name}. It may change latents, {', '.join(tensors)}.")

    tensors.update(returned)
    denoiser.guidance_scale = pipe.guidance_scale
    contexts = image_contexts()
    changed = any(tensors[name] is not x or _version(x) != version for name, (x, version) in before.items())
    changed |= denoiser.weights.revision != revision  # it switched LoRAs
    if changed or denoiser.guided != guided or contexts is not denoiser.image_contexts:
        denoiser.image_contexts = contexts
        denoiser.condition()
    return latents


def _version(tensor: Tensor) -> Any:
    """What differs after a change in place. Inference tensors keep no count, so they always differ."""
    return object() if tensor.is_inference() else tensor._version
