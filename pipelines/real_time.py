"""One step with no guidance, decoded by a tiny VAE: for previews and interactive use."""

from pathlib import Path

import torch
import typer

from accel_diffusion import load_pipeline


def main(
    model: str = "stabilityai/sdxl-turbo",
    vae: str = "madebyollin/taesdxl",
    output: Path = Path("real_time.png"),
    backend: str = "auto",
) -> None:
    generator = torch.Generator().manual_seed(1)
    with load_pipeline(model, vae=vae, backend=backend) as pipe:
        result = pipe("a lighthouse at dusk", num_inference_steps=1, guidance_scale=0, generator=generator)
    result.images[0].save(output)


if __name__ == "__main__":
    typer.run(main)
