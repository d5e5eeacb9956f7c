"""Scores a saved demo model through diffusers' own pipeline: `python -m training.evaluate`."""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from diffusers import DPMSolverMultistepScheduler, EulerDiscreteScheduler, StableDiffusionXLPipeline
from diffusers.utils import make_image_grid

from training.judge import judge_image
from training.scenes import PHRASINGS, SCENES, fill_phrasing

DEMO_DIR = Path(__file__).parents[1] / "accel_diffusion" / "demo"
SETTINGS: dict[str, tuple[Any, dict[str, object]]] = {
    "euler, 20 steps": (EulerDiscreteScheduler, {"num_inference_steps": 20}),
    "euler, 30 steps, empty negative": (
        EulerDiscreteScheduler,
        {"num_inference_steps": 30, "negative_prompt": ""},
    ),
    "dpm++ 2m, 20 steps": (DPMSolverMultistepScheduler, {"num_inference_steps": 20}),
    "dpm++ 2m, 30 steps, negative 'blurry, low quality'": (
        DPMSolverMultistepScheduler,
        {"num_inference_steps": 30, "negative_prompt": "blurry, low quality"},
    ),
}
BATCH = 16


def draw_and_judge(
    pipe: StableDiffusionXLPipeline, count: int, seed: int, **options: object
) -> tuple[list, int]:
    """Draw `count` different scenes in random phrasings; return the images and how many the judge accepts."""
    rng = random.Random(seed)
    scenes = rng.sample(SCENES, count)
    prompts = [fill_phrasing(rng.choice(PHRASINGS), scene) for scene in scenes]
    generator = torch.Generator().manual_seed(seed)
    images = []
    for start in range(0, count, BATCH):
        images += pipe(prompts[start : start + BATCH], generator=generator, **options).images
    return images, sum(judge_image(image) == scene for image, scene in zip(images, scenes, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=DEMO_DIR)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--count", type=int, default=len(SCENES), help="scenes per setting (default: all)")
    parser.add_argument("--sheet", type=Path, help="save a row of samples per setting to this image file")
    args = parser.parse_args()
    pipe = StableDiffusionXLPipeline.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    pipe.set_progress_bar_config(disable=True)
    config, samples = pipe.scheduler.config, []
    for seed, (name, (scheduler, options)) in enumerate(SETTINGS.items()):
        pipe.scheduler = scheduler.from_config(config)
        images, right = draw_and_judge(pipe, args.count, seed, **options)
        samples += images[:8]
        print(f"{name}: {right}/{args.count}", flush=True)
    if args.sheet:
        make_image_grid(samples, len(SETTINGS), len(samples) // len(SETTINGS)).save(args.sheet)


if __name__ == "__main__":
    main()
