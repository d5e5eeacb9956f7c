"""Each kernel's candidate tiles beside cuBLAS and cuDNN at SDXL's shapes: the source of `ops/tiles.py`.

python -m benchmarks.kernels [CASE NUMBER ...]
"""

import sys
from unittest.mock import patch

import torch

from accel_diffusion.ops import fused, packing, tiles
from accel_diffusion.ops.kernels.attention import Blocks
from accel_diffusion.ops.kernels.gpu import Scaled
from accel_diffusion.ops.kernels.tiling import Tile
from accel_diffusion.ops.reference import Affine

from .timing import CUDA, DEVICE, graphed, median_ms

OPS = fused.FusedOps(DEVICE)
COPIES = 24 if CUDA else 1  # of the weights, so that they come from memory and not from the cache


def randn(*shape):
    x = torch.randn(shape, device=DEVICE, dtype=torch.float16)
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def microseconds(calls):
    replay = graphed(lambda: [call() is None for call in calls])
    return 1e3 * median_ms(lambda: [replay() for _ in range(4)], runs=3) / (4 * len(calls))


def report(title, chooser, options, calls):
    """Time `calls` with `fused.<chooser>` answering each of `options` in turn."""
    results, first = [], None
    for label, option in options.items():
        with patch.object(fused, chooser, lambda *_, option=option: option):
            try:
                result = fused._values(calls[0]()).float()
                first = result if first is None else first
                wrong = "" if (result - first).norm() < 0.02 * first.norm() else " WRONG"
                results.append(f"{label} {microseconds(calls):.1f}{wrong}")
            except Exception as error:
                results.append(f"{label} FAILED {str(error)[-80:]!r}")
    print(f"{title}: " + " | ".join(results), flush=True)


def product(op, shape, outputs, fp8):
    side, gated = 3 if op == "conv" else 1, op == "geglu"
    x = randn(*shape)
    taps = (3, 3) if op == "conv" else ()
    layers = [
        Affine(randn(outputs, shape[1], *taps) * 0.02, randn(outputs)) for _ in range(max(1, COPIES // side))
    ]
    residual = [] if gated or op == "qkv" else [randn(shape[0], outputs, *shape[2:])]
    options = {} if fp8 else {"library": None}
    if fp8:
        x = Scaled(x.to(packing.FP8), torch.ones(len(x), device=DEVICE), x.dtype)
        layers = [Affine(packing.to_fp8(w), b, packing.fp8_scale(w)) for w, b, *_ in layers]
    for tile, _ in tiles.candidates(OPS.gpu, outputs, side, fp8, gated):
        if tile.wide + tile.narrow < outputs + 32:
            options[f"{tile.patches * tile.rows * tile.columns}x{tile.wide + tile.narrow}"] = tile
    if gated:
        options["portable"] = Tile(1, 128, 1, 256, 0, 3)
    run = getattr(OPS, "linear" if op == "qkv" else op)
    calls = [lambda layer=layer: run(x, layer, *residual) for layer in layers]
    report(f"{op} {shape} -> {outputs} {'fp8' if fp8 else 'fp16'}", "choose_tile", options, calls)


def attention(batch, tokens, heads):
    q, k, v = randn(batch, tokens, 3 * 64 * heads).chunk(3, -1)
    shapes = [(64, 64, 4, 2), (64, 128, 4, 2), (128, 64, 8, 3), (128, 128, 8, 2)]
    options = {"library": None} | {str(s): Blocks(s[0], s[1], 32, *s[2:]) for s in shapes}
    report(
        f"attention {batch, tokens, heads}",
        "choose_blocks",
        options,
        [lambda: OPS.attention(q, k, v, heads)] * 8,
    )


def small(tokens, width):
    x, norm = randn(2, tokens, width), Affine(randn(width), randn(width))
    keys_values = randn(2, 77, 2 * width).chunk(2, -1)
    calls = {
        "layer norm": lambda: OPS.layer_norm(x, norm, 1e-5),
        "layer norm to fp8": lambda: OPS.layer_norm(x, norm, 1e-5, fp8=True),
        "cross-attention": lambda: OPS.attention(x, *keys_values, width // 64),
    }
    print(tokens, width, {name: round(microseconds([call] * 40), 1) for name, call in calls.items()})


def group(*shape):
    x, norm = randn(*shape), Affine(randn(shape[1]), randn(shape[1]))
    print("group norm", shape, round(microseconds([lambda: OPS.group_norm(x, norm, 32, 1e-5, True)] * 8), 1))


PRODUCTS = [
    ("qkv", (2048, 1280), 3840),
    ("linear", (2048, 1280), 1280),
    ("linear", (2048, 5120), 1280),
    ("geglu", (2048, 1280), 10240),
    ("linear", (8192, 640), 640),
    ("geglu", (8192, 640), 5120),
    ("linear", (8192, 5120), 1280),
    ("linear", (512, 1280), 1280),
    ("conv", (2, 320, 128, 128), 320),
    ("conv", (2, 640, 64, 64), 640),
    ("conv", (2, 1280, 32, 32), 1280),
]
CASES = [
    *((product, *case, fp8) for case in PRODUCTS for fp8 in (False, True)),
    *((product, "conv", (1, c, s, s), c, False) for c, s in [(512, 256), (256, 512), (128, 1024)]),
    (attention, 2, 1024, 20),
    (attention, 2, 4096, 10),
    (small, 1024, 1280),
    (small, 4096, 640),
    (group, 2, 320, 128, 128),
    (group, 2, 1280, 32, 32),
    (group, 1, 128, 1024, 1024),
]

if __name__ == "__main__":
    print("microseconds a call")
    for number in map(int, sys.argv[1:]) if sys.argv[1:] else range(len(CASES)):
        case, *arguments = CASES[number]
        case(*arguments)
