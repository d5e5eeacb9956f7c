"""The base model runs the first four fifths of the steps, and the refiner the rest."""

from pathlib import Path

import torch
import typer

from accel_diffusion import load_pipeline


def main(
    model: str = "stabilityai/stable-diffusion-xl-base-1.0",
    refiner: str = "stabilityai/stable-diffusion-xl-refiner-1.0",
    output: Path = Path("refiner.png"),
    backend: str = "auto",
) -> None:
    generator = torch.Generator().manual_seed(1)
    with load_pipeline(model, backend=backend) as pipe:
        second = pipe.load_refiner(refiner)
        image = pipe(
            "a red circle on a blue background",
            num_inference_steps=20,
            refiner=second,
            denoising_end=0.8,
            generator=generator,
        ).images[0]
    image.save(output)


if __name__ == "__main__":
    typer.run(main)
