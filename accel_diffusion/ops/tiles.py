"""Which tile runs which product. Nothing is timed here, so every run gives the same bits.

Each way of computing a product has a speed: a tile's with every multiprocessor busy, or the library's. The
speeds come from `tune` if it has run on this GPU, and otherwise from the tables. The choice weighs a tile's
speed by how well it fills the GPU at the size in hand.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .kernels.attention import Blocks
from .kernels.gpu import DATACENTRE_BLACKWELL, HOPPER, Gpu
from .kernels.tiling import Tile

LIBRARY = None  # in place of a tile: cuBLAS or cuDNN, then a pass for what an epilogue would do
Speeds = Mapping[Tile | None, float]


class Product(NamedTuple):
    op: str  # linear, linear_norm, geglu, swiglu, gelu_linear, conv or upsample
    precision: str | None
    channels: int
    outputs: int
    residual: bool
    size: tuple[int, ...]  # batch, height and width; tokens are one row

    @property
    def side(self) -> int:
        """Of the kernel."""
        return {"conv": 3, "upsample": 2}.get(self.op, 1)

    @property
    def pixels(self) -> int:
        return math.prod(self.size)

    @property
    def gated(self) -> bool:
        return self.op in ("geglu", "swiglu")

    @property
    def writes_fp8(self) -> bool:
        """GEGLU has a bound. INT8, and a modulated token's SwiGLU, need a maximum that no one tile knows."""
        return (self.op, self.precision) == ("geglu", "fp8")


# Gluon's (pixels, wide, narrow), and their speeds
GLUON_TILES = {(128, 256, 0): 1.0, (256, 128, 0): 0.97, (128, 128, 32): 0.92, (128, 128, 0): 0.85}
GLUON_CONVOLUTION_TILES = {(128, 256, 64): 1.0}  # its staged output leaves too little room for short products
GLUON_WIDE_TILES = {(128, 128, 64): 0.97}  # the transformers' widths are multiples of 192
WIDE_CHANNELS = 2560
LIBRARY_SPEED = 0.7
LIBRARY_CHANNELS = 1280  # from this depth on, cuBLAS wins a 16-bit linear with no gate. It can fuse a GELU

# The portable kernel's (pixels, wide, narrow, warps, depth, blocks on a multiprocessor). `tune` tries all.
MMA_TILES = (
    (128, 128, 0, 4, 64, 2),
    (128, 64, 0, 4, 128, 2),
    (128, 128, 0, 4, 128, 1),
    (128, 256, 0, 8, 128, 1),
    (64, 128, 0, 4, 128, 2),
)
HOPPER_TILES = (
    (128, 128, 0, 4, 128, 2),
    (128, 128, 32, 8, 128, 2),
    (128, 128, 32, 8, 128, 1),
    (64, 128, 32, 4, 128, 2),
    (128, 256, 0, 8, 128, 1),
)
# The speeds of the first few of those: on Hopper, and on a GPU that has no table.
HOPPER_SPEEDS: Sequence[float] = (1.07, 1.0, 0.86, 0.8)
DEFAULT_SPEEDS = (1.0, 0.92)
ALONE = 0.8  # the share of its speed that a block keeps if it is sized for company and has none

TUNED_OCTAVES = 3  # a measurement serves from an eighth of its pixels to eight times as many
SPLITS = {3: 0.9, 9: 0.7}  # the share of its speed that a tile keeps when it takes only some of the taps
SPLIT_PIXELS, SPLIT_CHANNELS = 2048, 320  # a convolution this small and deep cannot otherwise fill the GPU


def gluon_tile(gpu: Gpu, product: Product, pixels: int, wide: int, narrow: int) -> Tile:
    """With as many stages as fit beside the epilogue's output, biases and scales."""
    span, out_bytes = wide + narrow, 0.5 if product.writes_fp8 else 1 if product.gated else 2
    vectors = 2 * (2 * span + pixels) if product.precision else 2 * span
    barriers = 1 << 10
    room = (gpu.shared_bytes - barriers - int(pixels * span * out_bytes) - 4 * vectors) // (pixels + span)
    depth = 128 if room >= 3 * 128 else 64
    return Tile(pixels, wide, narrow, 8, depth, min(8, room // depth), gluon=True)


def portable_tile(gpu: Gpu, pixels: int, wide: int, narrow: int, warps: int, depth: int, blocks: int) -> Tile:
    """With as many stages as fit when `blocks` of them share a multiprocessor."""
    buffers = (gpu.shared_bytes // blocks - (1 << 10)) // ((pixels + wide + narrow) * depth)
    in_registers = gpu.capability not in (HOPPER, *DATACENTRE_BLACKWELL)  # `mma.sync` holds one stage there
    return Tile(pixels, wide, narrow, warps, depth, min(512 // depth + 1, buffers + in_registers), blocks)


def gluon_speeds(gpu: Gpu, product: Product) -> dict[Tile, float]:
    shapes = dict(GLUON_TILES)
    if product.side > 1 and product.outputs % 320 == 0:
        shapes |= GLUON_CONVOLUTION_TILES
    if min(product.channels, product.outputs) >= WIDE_CHANNELS:
        shapes |= GLUON_WIDE_TILES
    return {gluon_tile(gpu, product, *shape): speed for shape, speed in shapes.items()}


def portable_shapes(gpu: Gpu) -> Sequence[tuple[int, ...]]:
    return HOPPER_TILES if gpu.capability == HOPPER else MMA_TILES


def table_speeds(gpu: Gpu, product: Product) -> Speeds:
    """On a GPU that has not been timed, a library is replaced only where fusing saves a whole pass."""
    ungated_linear = product.op in ("linear", "linear_norm", "gelu_linear") and not product.precision
    if gpu.runs_gluon:
        if ungated_linear and product.channels >= LIBRARY_CHANNELS:
            return {LIBRARY: 1.0}
        speeds: Any = gluon_speeds(gpu, product)
        library: Any = {LIBRARY: LIBRARY_SPEED} if has_library(product) else {}
        return {**speeds, **(split_speeds(product, speeds) or library)}
    gains_a_pass = product.gated and gpu.capability not in DATACENTRE_BLACKWELL
    if has_library(product) and not gains_a_pass:
        return {LIBRARY: 1.0}
    table = (HOPPER_SPEEDS if gpu.capability == HOPPER else ()) or DEFAULT_SPEEDS
    return {portable_tile(gpu, *s): speed for s, speed in zip(portable_shapes(gpu), table, strict=False)}


def split_speeds(product: Product, speeds: Mapping[Tile, float]) -> dict[Tile, float]:
    """These tiles with their taps split, if the product is a convolution that needs it."""
    small = product.pixels <= SPLIT_PIXELS and product.channels >= SPLIT_CHANNELS
    if product.op != "conv" or product.precision or not small:
        return {}
    return {
        tile._replace(splits=splits): speed * kept
        for tile, speed in speeds.items()
        for splits, kept in SPLITS.items()
        if product.outputs % tile.outputs == 0
    }


def has_library(product: Product) -> bool:
    """No library reads 8-bit or upsampling weights as they are stored."""
    return not product.precision and product.op != "upsample"


def fill(gpu: Gpu, product: Product, tile: Tile | None) -> float:
    """The share of the GPU's work that is useful, given padded tiles and idle multiprocessors."""
    if tile is LIBRARY:
        return 1.0
    waves = -(-tile.needed(product.size, product.outputs, product.side) // gpu.multiprocessors)
    covered = waves * gpu.multiprocessors * tile.pixels * tile.outputs
    return (ALONE if waves < tile.blocks else 1) * product.pixels * product.outputs * tile.splits / covered


class TileChooser:
    """`choices` holds every product that has been asked about."""

    def __init__(self, gpu: Gpu, tuned: Mapping[Product, Speeds] | None = None) -> None:
        self.gpu, self.tuned = gpu, tuned or {}
        self.choices: dict[Product, Tile | None] = {}

    def __call__(self, product: Product) -> Tile | None:
        if product not in self.choices:
            speeds = self.speeds(product)
            self.choices[product] = max(speeds, key=lambda t: speeds[t] * fill(self.gpu, product, t))
        return self.choices[product]

    def speeds(self, product: Product) -> Speeds:
        """Those measured for the same layer at the nearest size, or else the tables'."""
        if not kernels_suit(product):
            return {LIBRARY: 1.0}
        distances = {
            other: abs(math.log2(other.pixels / product.pixels))
            for other in self.tuned
            if other._replace(size=product.size) == product
        }
        if min(distances.values(), default=math.inf) > TUNED_OCTAVES:
            return table_speeds(self.gpu, product)
        return self.tuned[min(distances, key=distances.__getitem__)]


def kernels_suit(product: Product) -> bool:
    return product.channels % 16 == 0 and product.outputs % 16 == 0


def takes_gluon_attention(gpu: Gpu, head: int) -> bool:
    return gpu.runs_gluon and head == 128


def choose_blocks(gpu: Gpu, keys: int, head: int) -> Blocks | None:
    """The blocks for attention, or None where the library is faster."""
    if gpu.capability != HOPPER or keys > 2048 or head not in (32, 64):
        return None
    return Blocks(64, 128, 32, 4, 2)
