"""Two passes: compose at the size that the model knows, then enlarge and add detail."""

from pathlib import Path

import torch
import typer

from accel_diffusion import load_pipeline


def main(
    model: str = "demo",
    scale: float = 1.25,
    output: Path = Path("high_resolution.png"),
    backend: str = "auto",
) -> None:
    generator = torch.Generator().manual_seed(1)
    request = {
        "prompt": "a red circle on a blue background",
        "num_inference_steps": 20,
        "generator": generator,
    }
    with load_pipeline(model, backend=backend) as pipe:
        draft = pipe(**request).images[0]
        side = 8 * round(draft.width * scale / 8)
        image = pipe(**request, image=draft, width=side, height=side, strength=0.35).images[0]
    image.save(output)


if __name__ == "__main__":
    typer.run(main)
