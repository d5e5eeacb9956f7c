"""Redraw a picture. The layout stays; `strength` says how much else may change."""

from pathlib import Path

import torch
import typer

from accel_diffusion import load_pipeline


def main(
    picture: Path,
    model: str = "demo",
    strength: float = 0.8,
    output: Path = Path("image_to_image.png"),
    backend: str = "auto",
) -> None:
    generator = torch.Generator().manual_seed(1)
    with load_pipeline(model, backend=backend) as pipe:
        image = pipe(
            "a yellow square on a blue background",
            image=picture,
            strength=strength,
            num_inference_steps=20,
            generator=generator,
        ).images[0]
    image.save(output)


if __name__ == "__main__":
    typer.run(main)
