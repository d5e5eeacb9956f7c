"""The demo's VAE."""

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from torch import Tensor

from training.fitting import fit
from training.scenes import SCENES, SIZE, draw_patches, draw_scenes

# Half the usual spread: flat colours survive more noise than photographs do, and would show at t=999.
LATENT_STD = 0.5
LOG_VARIANCE = -10.0


def encode_images(vae: AutoencoderKL, images: Tensor) -> Tensor:
    """Unscaled latent means of images in [0, 1]."""
    return vae.encode((2 * images - 1).contiguous(memory_format=torch.channels_last)).latent_dist.mean


def decode_noisily(vae: AutoencoderKL, latents: Tensor, max_noise: float) -> Tensor:
    """Noise teaches the decoder to draw clean edges from the UNet's imperfect latents."""
    noise = max_noise * torch.rand(len(latents), 1, 1, 1, device=latents.device) * torch.randn_like(latents)
    return vae.decode(latents + noise).sample.float()


def compare_pixels(decoded: Tensor, images: Tensor) -> Tensor:
    """The absolute error flattens the backgrounds; the squared error places the edges."""
    return F.l1_loss(decoded, images) + 3 * F.mse_loss(decoded, images)


def train_vae(steps: int, batch: int, device: torch.device) -> AutoencoderKL:
    """`batch` counts full-size images; a step on smaller patches takes as many pixels."""
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 32, 32, 64),
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=4,
        sample_size=SIZE,
    ).to(device)

    def compute_loss(step: int) -> Tensor:
        # Small patches hold more edges per pixel, but group norms must also see whole images.
        sizes = (32, 48, 64, 48, SIZE) if step < 0.7 * steps else (64, SIZE, SIZE)
        size = sizes[step % len(sizes)]
        images = 2 * draw_patches(batch * SIZE**2 // size**2, size, device) - 1
        images = images.contiguous(memory_format=torch.channels_last)
        with torch.autocast(device.type, torch.bfloat16):
            posterior = vae.encode(images).latent_dist
            mean = posterior.mean.float()
            decoded = decode_noisily(vae, mean, 0.08)
        # Three channels stay near the local mean colour, which keeps the latent space smooth.
        anchor = F.mse_loss(mean[:, :3], F.avg_pool2d(images, 8)) + 0.02 * mean[:, 3].square().mean()
        spread = (posterior.logvar.float() - LOG_VARIANCE).square().mean()
        return compare_pixels(decoded, images) + anchor + 1e-3 * spread

    vae.quant_conv.bias.data[4:] = LOG_VARIANCE
    fit(vae, compute_loss, steps, rate=3e-3)
    latents = encode_images(vae, draw_scenes(list(SCENES), device))
    vae.register_to_config(scaling_factor=round(LATENT_STD / latents.std().item(), 4))
    return vae


def polish_decoder(vae: AutoencoderKL, steps: int, batch: int) -> None:
    """Sharpen edges on whole scenes. The encoder stays fixed, so the UNet stays valid."""
    device = vae.device

    def compute_loss(step: int) -> Tensor:
        scenes = draw_scenes([SCENES[index] for index in torch.randint(len(SCENES), (batch,))], device)
        images = scenes if step % 2 else draw_patches(4 * batch, SIZE // 2, device)
        with torch.autocast(device.type, torch.bfloat16):
            decoded = decode_noisily(vae, encode_images(vae, images).float(), 0.04)
        return compare_pixels(decoded, 2 * images - 1)

    vae.requires_grad_(False)
    fit(vae.decoder, compute_loss, steps, rate=1e-3)
