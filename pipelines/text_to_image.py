"""A picture from a prompt, with SDXL, SD 1.5 or SD 2: the class follows the model."""

from pathlib import Path

import torch
import typer

from accel_diffusion import load_pipeline


def main(model: str = "demo", output: Path = Path("text_to_image.png"), backend: str = "auto") -> None:
    generator = torch.Generator().manual_seed(1)
    with load_pipeline(model, backend=backend) as pipe:
        result = pipe("a red circle on a blue background", num_inference_steps=20, generator=generator)
    result.images[0].save(output)


if __name__ == "__main__":
    typer.run(main)
