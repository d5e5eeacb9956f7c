"""Trains the demo model: `python -m training.train_demo OUT`."""

import argparse
import json
from pathlib import Path

import torch
from diffusers import StableDiffusionXLPipeline

from training.autoencoder import polish_decoder, train_vae
from training.denoiser import build_scheduler, build_unet, train_unet
from training.text import build_tokenizers, train_text_encoders


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("out", type=Path, help="folder for the pipeline, in diffusers' layout")
    parser.add_argument("--device", type=torch.device, default="cpu", help="such as cpu or cuda")
    parser.add_argument("--seed", type=int, default=0, help="every stage starts from it")
    parser.add_argument(
        "--start-from", type=Path, help="train only the UNet and decoder of this pipeline further"
    )
    parser.add_argument("--cuda-graph", action="store_true", help="replay the UNet's passes as a CUDA graph")
    for stage, steps, batch in (
        ("vae", 3000, 2),
        ("text", 1000, 32),
        ("unet", 6000, 32),
        ("decoder", 5000, 2),
    ):
        parser.add_argument(f"--{stage}-steps", type=int, default=steps, help="optimiser steps")
        parser.add_argument(f"--{stage}-batch", type=int, default=batch, help="examples per step")
    return parser.parse_args()


def save_pipeline(pipe: StableDiffusionXLPipeline, out: Path) -> None:
    for part in (pipe.vae, pipe.text_encoder, pipe.text_encoder_2, pipe.unet):
        # safetensors stores contiguous tensors only
        torch.nn.Module.to(part, "cpu", torch.float16, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    pipe.save_pretrained(out)
    # A loaded model remembers its folder, which means nothing on another machine.
    for path in (out / "model_index.json", *out.glob("*/*config.json")):
        config = json.loads(path.read_text())
        config.pop("_name_or_path", None)
        path.write_text(json.dumps(config, indent=2) + "\n")


def begin_stage(name: str, seed: int) -> None:
    print(f"Training the {name}", flush=True)
    torch.manual_seed(seed)


def start_pipeline(args: argparse.Namespace) -> StableDiffusionXLPipeline:
    """A trained VAE and trained text encoders around an untrained UNet."""
    begin_stage("VAE", args.seed)
    vae = train_vae(args.vae_steps, args.vae_batch, args.device)
    begin_stage("text encoders", args.seed)
    tokenizers = build_tokenizers()
    encoders = train_text_encoders(tokenizers, args.text_steps, args.text_batch, args.device)
    return StableDiffusionXLPipeline(
        vae,
        *encoders,
        *tokenizers,
        build_unet(),
        build_scheduler(),
        force_zeros_for_empty_prompt=True,
        add_watermarker=False,
    )


def main() -> None:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)  # an unwritable folder fails before the slow work
    if args.start_from:
        pipe = StableDiffusionXLPipeline.from_pretrained(args.start_from, dtype=torch.float32)
    else:
        pipe = start_pipeline(args)
    pipe.to(args.device)
    begin_stage("UNet", args.seed)
    train_unet(pipe, args.unet_steps, args.unet_batch, args.cuda_graph)
    begin_stage("VAE decoder", args.seed)
    polish_decoder(pipe.vae, args.decoder_steps, args.decoder_batch)
    save_pipeline(pipe, args.out)


if __name__ == "__main__":
    main()
