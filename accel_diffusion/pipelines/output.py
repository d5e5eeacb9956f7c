"""From decoded pictures on the device to what the caller asked for, with one wait for the device."""

from dataclasses import dataclass
from typing import Any

import torch
from diffusers.utils import BaseOutput
from PIL import Image
from torch import Tensor

from ..errors import NonFiniteError


@dataclass
class PipelineOutput(BaseOutput):
    images: Any
    nsfw_content_detected: list[bool] | None = None  # None without a safety checker


def convert(decoded: Tensor, latents: Tensor, output_type: str) -> Any:
    """`decoded` is from -1 to 1, or is the latents themselves."""
    finite = decoded.isfinite().all() & latents.isfinite().all()
    if output_type == "latent":
        _require(finite)
        return latents.contiguous()
    pixels = decoded.float().mul(0.5).add_(0.5).clamp_(0, 1)
    if output_type != "pil":
        _require(finite)
        return pixels.to(latents.dtype) if output_type == "pt" else pixels.permute(0, 2, 3, 1).cpu().numpy()
    pixels = pixels.mul_(255).round_().permute(0, 2, 3, 1).to(torch.uint8)
    packed = torch.cat([pixels.flatten(), finite.to(torch.uint8)[None]]).cpu()
    _require(packed[-1])
    return [Image.fromarray(picture) for picture in packed[:-1].view(pixels.shape).numpy()]


def _require(finite: Tensor) -> None:
    if not finite:
        raise NonFiniteError(
            "The model produced NaN or infinity. Lower the guidance scale and any LoRA strengths, check the "
            "latents and embeddings that you pass, or load the model with dtype=torch.bfloat16."
        )
