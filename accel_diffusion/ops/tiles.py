"""Which tile runs which product. The choice depends on shapes alone, so every run gives the same bits.

`python -m benchmarks.kernels` measures the candidates against cuBLAS and cuDNN.
"""

from functools import lru_cache

from .kernels.attention import Blocks
from .kernels.gpu import Gpu
from .kernels.matmul import Tile, count_tiles

HOPPER = 90
# (pixels, wide, narrow, warps, stages, the share of the best tile's speed that it reaches)
HOPPER_TILES = [(128, 256, 0, 8, 3, 1.0), (128, 128, 32, 8, 4, 0.92), (128, 128, 0, 8, 4, 0.85)]
SMALL_TILES = [(64, 128, 0, 4, 3, 1.0)]  # within 99 KiB of shared memory
WORTHWHILE = 0.7


@lru_cache(maxsize=4096)
def choose_tile(
    gpu: Gpu, shape: tuple[int, ...], outputs: int, side: int, fp8: bool, gated: bool = False
) -> Tile | None:
    """The tile for an input [batch, height, width, channels], or None where the library is faster."""
    if not fp8 and (gpu.capability != HOPPER or shape[3] % 16 or outputs % 16):
        return None
    best, best_speed = None, 0.0
    for pixels, wide, narrow, warps, stages, speed in HOPPER_TILES if gpu.capability == HOPPER else SMALL_TILES:
        for rows in (1,) if side == 1 else (pixels // 16, pixels // 8):
            tile = Tile(rows, pixels // rows, wide, narrow, 128, warps, stages)
            waves = -(-count_tiles(shape, outputs, tile) // gpu.multiprocessors)
            useful = shape[0] * shape[1] * shape[2] * outputs
            speed_here = speed * useful / (waves * gpu.multiprocessors * pixels * (wide + narrow))
            if speed_here > best_speed:
                best, best_speed = tile, speed_here
    return best if fp8 or best_speed >= WORTHWHILE else None


def choose_blocks(gpu: Gpu, keys: int, head: int) -> Blocks | None:
    """The blocks for attention, or None where the library is faster."""
    if gpu.capability != HOPPER or keys > 2048 or head > 64:
        return None
    return Blocks(64, 64, 32, 4, 2)
