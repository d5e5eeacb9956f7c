"""Use a picture as a prompt, beside the text."""

from pathlib import Path

import torch
import typer

from accel_diffusion import load_pipeline


def main(
    picture: Path,
    model: str = "stabilityai/stable-diffusion-xl-base-1.0",
    adapter: str = "h94/IP-Adapter",
    output: Path = Path("ip_adapter.png"),
    backend: str = "auto",
) -> None:
    generator = torch.Generator().manual_seed(1)
    with load_pipeline(model, backend=backend) as pipe:
        pipe.load_ip_adapter(adapter, subfolder="sdxl_models", weight_name="ip-adapter_sdxl.safetensors")
        pipe.set_ip_adapter_scale(0.6)
        image = pipe(
            "on a beach", ip_adapter_image=picture, num_inference_steps=20, generator=generator
        ).images[0]
    image.save(output)


if __name__ == "__main__":
    typer.run(main)
