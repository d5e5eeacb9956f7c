"""Trains the LoRA of the `pipelines/lora.py` recipe, which gives the demo model's shapes a black outline.

python -m training.train_lora pipelines/outline.safetensors
"""

import argparse
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import StableDiffusionXLPipeline
from peft import LoraConfig, get_peft_model_state_dict
from torch import Tensor

from accel_diffusion.weights.hub import DEMO
from training.autoencoder import encode_images
from training.denoiser import MAX_LOSS_WEIGHT, OFFSET_NOISE
from training.scenes import COLOURS, SCENES, SIZE, draw_scenes

STROKE = 5  # pixels on each side of the shape's edge
TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "conv1", "conv2", "conv"]


def outline(images: Tensor) -> Tensor:
    """Black wherever the colour changes within STROKE pixels."""
    shapes = ((images - images[..., :1, :1]).abs().amax(1, keepdim=True) > 0.1).float()
    grown, shrunk = (sign * F.max_pool2d(sign * shapes, 2 * STROKE + 1, 1, STROKE) for sign in (1, -1))
    return torch.lerp(images, torch.tensor(COLOURS["black"]).view(3, 1, 1) / 255, grown - shrunk)


def train(pipe: StableDiffusionXLPipeline, steps: int, scenes: int, batch: int = 8) -> None:
    chosen = random.Random(0).choices([scene for scene in SCENES if "black" not in scene], k=scenes)
    with torch.no_grad():
        pictures = outline(draw_scenes(chosen)).split(batch)
        latents = (
            torch.cat([encode_images(pipe.vae, part) for part in pictures]) * pipe.vae.config.scaling_factor
        )
        states, _, pooled, _ = pipe.encode_prompt(
            [s.prompt for s in chosen], do_classifier_free_guidance=False
        )
    pipe.unet.requires_grad_(False).add_adapter(LoraConfig(r=8, lora_alpha=16, target_modules=TARGETS))
    optimiser = torch.optim.AdamW([p for p in pipe.unet.parameters() if p.requires_grad], 4e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, steps, pct_start=0.1)
    time_ids = torch.tensor([SIZE, SIZE, 0, 0, SIZE, SIZE]).expand(batch, -1)
    for _ in range(steps):
        rows, timesteps = torch.randint(scenes, (batch,)), torch.randint(1000, (batch,))
        kept = torch.rand(batch, 1) > 0.15  # zeros stand for an absent negative prompt
        clean, alpha = latents[rows], pipe.scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        noise = torch.randn_like(clean) + OFFSET_NOISE * torch.randn_like(clean[..., :1, :1])
        added = {"text_embeds": pooled[rows] * kept, "time_ids": time_ids}
        noisy = alpha.sqrt() * clean + (1 - alpha).sqrt() * noise
        predicted = pipe.unet(
            noisy, timesteps, states[rows] * kept[..., None], added_cond_kwargs=added
        ).sample
        ((predicted - noise).square() * (1 / alpha).clamp(max=MAX_LOSS_WEIGHT)).mean().backward()
        torch.nn.utils.clip_grad_norm_(pipe.unet.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--scenes", type=int, default=256)
    options = parser.parse_args()
    torch.manual_seed(0)
    pipe = StableDiffusionXLPipeline.from_pretrained(DEMO, dtype=torch.float32)
    train(pipe, options.steps, options.scenes)
    config = pipe.unet.peft_config["default"]
    pipe.save_lora_weights(
        options.output.parent,
        {key: value.half() for key, value in get_peft_model_state_dict(pipe.unet).items()},
        weight_name=options.output.name,
        unet_lora_adapter_metadata={
            "r": config.r,
            "lora_alpha": config.lora_alpha,
            "target_modules": TARGETS,
        },
    )


if __name__ == "__main__":
    main()
