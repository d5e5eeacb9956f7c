"""One picture without a LoRA, at part strength and at full strength. Nothing is rebuilt in between."""

from pathlib import Path

import torch
import typer
from diffusers.utils import make_image_grid

from accel_diffusion import load_pipeline

OUTLINE = Path(__file__).with_name("outline.safetensors")  # made by training/train_lora.py


def main(
    model: str = "demo",
    lora: Path = OUTLINE,
    output: Path = Path("lora.png"),
    backend: str = "auto",
) -> None:
    with load_pipeline(model, backend=backend) as pipe:
        pipe.load_lora_weights(lora, adapter_name="style")
        images = [
            pipe(
                "a red circle on a blue background",
                loras={"style": weight},
                num_inference_steps=20,
                generator=torch.Generator().manual_seed(1),
            ).images[0]
            for weight in (0.0, 0.6, 1.0)
        ]
    make_image_grid(images, rows=1, cols=len(images)).save(output)


if __name__ == "__main__":
    typer.run(main)
