"""Which tile runs which product. The choice depends on shapes alone, so every run gives the same bits.

`python -m benchmarks.kernels` measures the candidates against cuBLAS and cuDNN.
"""

from collections.abc import Iterator
from functools import lru_cache

from .kernels.attention import Blocks
from .kernels.gpu import Gpu
from .kernels.tiling import Tile

HOPPER = 90
SHARED_BYTES = 226 << 10  # Hopper's, less room for barriers
# (pixels in each of two patches, wide, narrow): the share of the best tile's speed that it reaches
HOPPER_TILES = {(64, 256, 0): 1.0, (128, 128, 0): 0.97, (64, 128, 32): 0.92, (64, 128, 0): 0.85}
CONVOLUTION_TILES = {(64, 256, 64): 1.0}  # its staged output leaves too little room for short products
SPLITS = {3: 0.9, 9: 0.7}  # the share of its speed that a tile keeps when it takes only some of the taps
SPLIT_PIXELS, SPLIT_CHANNELS = 2048, 320  # a convolution this small and deep cannot otherwise fill the GPU
LIBRARY_CHANNELS = 1280  # from this depth on, cuBLAS wins a plain 16-bit linear
WORTHWHILE = 0.7  # below this share, counting idle multiprocessors, the library is faster


def hopper_tile(pixels: int, wide: int, narrow: int, side: int, fp8: bool, gated: bool) -> Tile:
    """With as many stages as fit beside each patch's staged output, biases and scales."""
    span, out_bytes = wide + narrow, (0.5 if fp8 else 1) if gated else 2
    desk = int(pixels * span * out_bytes) + 4 * (2 * (span + pixels) if fp8 else span)
    room = (SHARED_BYTES - 2 * desk) // (2 * pixels + span)
    depth, rows = 128 if room >= 3 * 128 else 64, 1 if side == 1 else 8
    return Tile(rows, pixels // rows, 2, wide, narrow, min(8, room // depth), depth)


def portable_tile(side: int) -> Tile:
    """Within 99 KiB of shared memory."""
    rows = 1 if side == 1 else 8
    return Tile(rows, 128 // rows, 1, 128, 0, 3, 64)


def candidates(gpu: Gpu, outputs: int, side: int, fp8: bool, gated: bool) -> Iterator[tuple[Tile, float]]:
    if gpu.runs_gluon:
        shapes = HOPPER_TILES | (CONVOLUTION_TILES if side > 1 and outputs % 320 == 0 else {})
        for (pixels, wide, narrow), speed in shapes.items():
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
    pixels, channels = shape[0] * shape[1] * shape[2], shape[3]
    options = list(candidates(gpu, outputs, side, fp8, gated))
    if channels % 16 or outputs % 16 or not options:
        return None
    if side == 1 and not (gated or fp8) and channels >= LIBRARY_CHANNELS:
        return None

    def share(option: tuple[Tile, float]) -> float:
        tile, speed = option
        needed = tile.needed(shape, outputs)
        busy = needed / (-(-needed // gpu.multiprocessors) * gpu.multiprocessors)
        area = tile.patches * tile.rows * tile.columns * (tile.wide + tile.narrow)
        return speed * busy * pixels * outputs * tile.splits / (needed * area)

    best = max(options, key=share)
    if fp8 or side == 2 or share(best) > WORTHWHILE:  # no library reads FP8 or upsampling weights as stored
        return best[0]
    if side == 1 or pixels > SPLIT_PIXELS or channels < SPLIT_CHANNELS:
        return None
    options = [
        (tile._replace(splits=splits), speed * kept)
        for tile, speed in options
        for splits, kept in SPLITS.items()
        if outputs % (tile.wide + tile.narrow) == 0
    ]
    return max(options, key=share)[0] if options else None


def choose_blocks(gpu: Gpu, keys: int, head: int) -> Blocks | None:
    """The blocks for attention, or None where the library is faster."""
    if gpu.capability != HOPPER or keys > 2048 or head not in (32, 64):
        return None
    return Blocks(64, 128, 32, 4, 2)
