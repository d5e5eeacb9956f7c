"""Between pixels and scaled latents, in bounded memory: a batch in slices, a huge picture in tiles."""

import math
from collections.abc import Callable, Mapping
from itertools import product

import torch
from torch import Tensor

from ..engines.engine import Engine
from ..weights.component import Component
from .arguments import Generators
from .transfers import draw_noise, upload

SLICE_PIXELS = 1_100_000  # every size that SDXL was trained on fits
WHOLE_PIXELS = 2048 * 2048
TILE = 1024  # pixels a side; neighbours overlap by at least a quarter


class Autoencoder:
    """Pictures of more than `whole_pixels` are tiled, which shifts colours: norms see only a tile."""

    def __init__(self, vae: Component, engines: Mapping[str, Engine], whole_pixels: int) -> None:
        self.config, self.engines, self.whole_pixels = vae.config, engines, whole_pixels
        levels = self.config.get("decoder_block_out_channels") or self.config["block_out_channels"]
        self.factor = 2 ** (len(levels) - 1)
        self.channels = self.config["latent_channels"]

    def prepare(self, shape: tuple[int, int, int, int]) -> None:
        """The decoder needs the most scratch: reserve it first, so that the slab need not move later."""
        count, channels, *size = shape
        tile, decoder = self._tile(*size), self.engines["vae_decoder"]
        batch = min(count, self._slice(*tile))
        decoder.prepare(
            latents=torch.empty(batch, channels, *tile, device=decoder.device, dtype=decoder.dtype)
        )

    def decode(self, latents: Tensor) -> Tensor:
        decoder = self.engines["vae_decoder"]
        mean, scale = self._statistics(latents.device)
        unscaled = latents.float() / scale + mean
        return self._in_pieces(lambda piece: decoder(latents=piece)["image"], unscaled, 1)

    def encode(self, image: Tensor) -> Tensor:
        """What `sample` draws from: means then log-variances, or from a tiny VAE the latents themselves."""
        encoder = self.engines["vae_encoder"]
        return self._in_pieces(lambda piece: next(iter(encoder(image=piece).values())), image, self.factor)

    def sample(self, encoded: Tensor, noise: Tensor | None) -> Tensor:
        latents = encoded.float()
        if noise is not None:
            latents, log_variance = latents.chunk(2, dim=1)
            latents = latents + (0.5 * log_variance.clamp(-30, 20)).exp() * noise
        mean, scale = self._statistics(latents.device)
        return (latents - mean) * scale

    def noise(
        self, shape: tuple[int, ...], generator: Generators, like: Tensor, upcast: bool
    ) -> Tensor | None:
        """For `sample`, drawn as diffusers draws it: its SDXL pipelines `upcast` a VAE that asks for it."""
        if "decoder_block_out_channels" in self.config:
            return None
        dtype = torch.float32 if upcast and self.config["force_upcast"] else like.dtype
        return draw_noise(shape, generator, like.device, dtype)

    def _statistics(self, device: torch.device) -> tuple[Tensor | float, Tensor | float]:
        mean, deviation = self.config.get("latents_mean"), self.config.get("latents_std")
        if mean is None or deviation is None:
            return 0.0, self.config["scaling_factor"]
        both = upload(torch.tensor([mean, deviation]), device).view(2, -1, 1, 1)
        return both[0], self.config["scaling_factor"] / both[1]

    def _tile(self, height: int, width: int) -> tuple[int, int]:
        """The latent size that the engines are run at."""
        side = TILE // self.factor
        whole = height * width * self.factor**2 <= self.whole_pixels
        return (height, width) if whole else (min(height, side), min(width, side))

    def _slice(self, height: int, width: int) -> int:
        return max(1, SLICE_PIXELS // (height * width * self.factor**2))

    def _in_pieces(self, run: Callable[[Tensor], Tensor], x: Tensor, unit: int) -> Tensor:
        """`run(x)`, where a latent pixel is `unit` pixels of `x`."""
        size = x.shape[2] // unit, x.shape[3] // unit
        tile = self._tile(*size)
        parts = [
            run(part) if tile == size else _tiled(run, part, unit, tile)
            for part in x.split(self._slice(*tile))
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _tiled(run: Callable[[Tensor], Tensor], x: Tensor, unit: int, tile: tuple[int, int]) -> Tensor:
    """Tiles of one shape, so that one graph serves them all, each fading out towards its edges."""
    size = x.shape[2] // unit, x.shape[3] // unit

    def window(tensor: Tensor, corner: tuple[int, ...]) -> Tensor:
        k = tensor.shape[2] // size[0]
        return tensor.narrow(2, k * corner[0], k * tile[0]).narrow(3, k * corner[1], k * tile[1])

    for index, corner in enumerate(product(*map(_starts, size, tile))):
        piece = run(window(x, corner))
        if not index:
            k = piece.shape[2] // tile[0]
            total = piece.new_zeros(*piece.shape[:2], k * size[0], k * size[1], dtype=torch.float32)
            weights = torch.zeros_like(total[:1, :1])
            fade = torch.outer(*(_fade(length, piece.device) for length in piece.shape[2:]))
        window(total, corner).addcmul_(piece.float(), fade)
        window(weights, corner).add_(fade)
    return total.div_(weights)


def _starts(length: int, tile: int) -> list[int]:
    gaps = math.ceil((length - tile) / (0.75 * tile))
    return [0, *(round((length - tile) * (i + 1) / gaps) for i in range(gaps))]


def _fade(length: int, device: torch.device) -> Tensor:
    rising = torch.arange(1, length + 1, device=device)
    return (torch.minimum(rising, rising.flip(0)) * 4 / length).clamp(max=1).square()
