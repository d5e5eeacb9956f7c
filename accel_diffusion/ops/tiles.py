"""Which tile runs which product. The choice depends on shapes alone, so every run gives the same bits.

`python -m benchmarks.kernels` measures the candidates against cuBLAS and cuDNN.
"""

from collections.abc import Iterator
from functools import lru_cache

from .kernels.attention import Blocks
from .kernels.gpu import Gpu
from .kernels.tiling import Tile

HOPPER = 90
SHARED_BYTES = 225 << 10  # Hopper's, less room for barriers and biases
# (pixels in each of two patches, wide, narrow): the share of the best tile's speed that it reaches
HOPPER_TILES = {(64, 256, 0): 1.0, (128, 128, 0): 0.97, (64, 128, 32): 0.92, (64, 128, 0): 0.85}
CONVOLUTION_TILES = {(64, 256, 64): 1.0}  # its staged output leaves too little room for short products
WORTHWHILE = 0.7  # below this share, counting idle multiprocessors, the library is faster


def hopper_tile(pixels: int, wide: int, narrow: int, side: int, fp8: bool, gated: bool) -> Tile:
    """With as many stages as fit beside the staged output."""
    out_bytes = (0.5 if fp8 else 1) if gated else 2
    room = (SHARED_BYTES - int(2 * pixels * (wide + narrow) * out_bytes)) // (2 * pixels + wide + narrow)
    depth, rows = 128 if room >= 3 * 128 else 64, 1 if side == 1 else 8
    return Tile(rows, pixels // rows, 2, wide, narrow, min(8, room // depth), depth)


def portable_tile(side: int) -> Tile:
    """Within 99 KiB of shared memory."""
    rows = 1 if side == 1 else 8
    return Tile(rows, 128 // rows, 1, 128, 0, 3, 64)


def candidates(gpu: Gpu, side: int, fp8: bool, gated: bool) -> Iterator[tuple[Tile, float]]:
    if gpu.runs_gluon:
        for (pixels, wide, narrow), speed in (HOPPER_TILES | (CONVOLUTION_TILES if side > 1 else {})).items():
            yield hopper_tile(pixels, wide, narrow, side, fp8, gated), speed
    elif gpu.capability == HOPPER and gated:
        yield Tile(1, 128, 1, 256, 0, 3), 1.0
    elif fp8:
        yield portable_tile(side), 1.0


@lru_cache(maxsize=4096)
def choose_tile(
    gpu: Gpu, shape: tuple[int, ...], outputs: int, side: int, fp8: bool, gated: bool = False
) -> Tile | None:
    """The tile for an input [batch, height, width, channels], or None where the library is faster."""
    if shape[3] % 16 or outputs % 16:
        return None
    best, best_speed = None, 0.0 if fp8 else WORTHWHILE
    for tile, speed in candidates(gpu, side, fp8, gated):
        waves = -(-tile.needed(shape, outputs) // gpu.multiprocessors)
        paid = (
            waves * gpu.multiprocessors * tile.patches * tile.rows * tile.columns * (tile.wide + tile.narrow)
        )
        speed *= shape[0] * shape[1] * shape[2] * outputs / paid
        if speed > best_speed:
            best, best_speed = tile, speed
    return best


def choose_blocks(gpu: Gpu, keys: int, head: int) -> Blocks | None:
    """The blocks for attention, or None where the library is faster."""
    if gpu.capability != HOPPER or keys > 2048 or head not in (32, 64):
        return None
    return Blocks(64, 128, 32, 4, 2)
