"""The denoising loop of every workflow. Nothing in it waits for the device."""

from collections.abc import Callable

from torch import Tensor

from .denoiser import Denoiser
from .schedule import Schedule
from .start import Start

AfterStep = Callable[[int, Tensor, Tensor], tuple[Tensor, bool]]  # step, timestep, latents -> latents, stop?


def denoise(denoiser: Denoiser, schedule: Schedule, start: Start, after_step: AfterStep) -> Tensor:
    latents = start.latents
    for step, timestep in enumerate(schedule.timesteps):
        noise = denoiser(schedule.scale(latents, timestep), step)
        latents = schedule.step(noise, timestep, latents)
        if start.kept:  # inpainting: outside the mask, put back the picture with the next step's noise
            (clean, drawn), mask = start.kept, denoiser.tensors["mask"][: len(latents)]
            outside = schedule.add_noise(clean, drawn, step + 1) if step + 1 < len(schedule) else clean
            latents = outside * (1 - mask) + latents * mask
        latents, stop = after_step(step, timestep, latents)
        if stop:
            break
    return latents
