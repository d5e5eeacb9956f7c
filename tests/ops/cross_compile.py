"""Compile, with no GPU, every kind of kernel that full-size models launch on some architectures.

    python -m tests.ops.cross_compile [--tuned] 86 90

It prints a line of JSON for each kernel. `--tuned` adds every tile that `tune` may choose. It runs apart
from the tests, which put Triton in its interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.cache import get_cache_manager

from accel_diffusion.ops import fused, tuning
from accel_diffusion.ops.fused import FusedOps
from accel_diffusion.ops.kernels.gpu import Gpu, precompile
from accel_diffusion.ops.kernels.low_rank import Update, add_low_rank
from accel_diffusion.ops.quantization import FORMATS
from accel_diffusion.ops.reference import Affine, Branch, Modulation
from accel_diffusion.ops.tiles import TileChooser, kernels_suit


class Driver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda device: 0
        self.compiled = []
        self.launcher_cls = lambda source, metadata: self.compiled.append((source, metadata))


class EveryTile(TileChooser):
    def speeds(self, product):
        if not kernels_suit(product):
            return super().speeds(product)
        return dict.fromkeys(filter(None, tuning.candidates(self.gpu, product)), 1.0)


def empty(*shape, dtype=torch.float16):
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)


def launch_everything(ops):
    def layer(*shape):
        if ops.precision and len(shape) > 1:
            weight = empty(*shape, dtype=FORMATS[ops.precision].dtype)
            return Affine(weight, empty(shape[0]), empty(shape[0], dtype=torch.float32))
        return Affine(empty(*shape), empty(shape[0]))

    quantize, tokens, image = bool(ops.precision), empty(2, 1024, 1280), empty(2, 640, 64, 64)
    h = ops.geglu(ops.layer_norm(tokens, layer(1280), 1e-5, quantize), layer(10240, 1280))
    ops.linear_norm(h, layer(1280, 5120), tokens, layer(1280), 1e-5, quantize)
    h = ops.group_norm(image, layer(640), 32, 1e-5, True, empty(2, 640), quantize)
    ops.conv(h, layer(640, 640, 3, 3), image)
    h = ops.concat_norm(image, image[:, :320], layer(960), 32, 1e-5, quantize)[1]
    ops.conv(h, layer(640, 960, 3, 3))  # 960 bytes are no whole number of steps
    for keys in (77, 1024):
        bound = empty(2, 1280) if ops.precision == "fp8" else None
        ops.attention(tokens, empty(2, keys, 1280), empty(2, keys, 1280), 20, bound=bound)
    # Without `--tuned`, only the tiles that these sizes choose: all of them would take minutes.
    with patch.object(fused, "precompiling", lambda: isinstance(ops.tiles, EveryTile)):
        launch_transformer(ops, layer)
    if ops.precision == "fp8":
        ops.quantize_feed_forward(empty(10240, 1280), empty(10240), empty(1280, 5120))
    if quantize:
        return
    shallow = empty(2, 4096, 640)  # deeper linears go to cuBLAS
    ops.linear_norm(shallow, layer(640, 640), shallow, layer(640), 1e-5)
    ops.linear_norm(tokens[1:], layer(1280, 1280), tokens, layer(1280), 1e-5, blank=1)
    ops.geglu(empty(1, 1, 24), layer(48, 24))  # too narrow for a tile
    small = ops.group_norm(empty(2, 1280, 8, 8), layer(1280), 32, 1e-5, True, empty(2, 1280))
    ops.conv(small, layer(1280, 1280, 3, 3), small)
    ops.upsample(
        image, layer(640, 640, 3, 3)._replace(phases=torch.empty(2, 2, 640, 2, 2, 640).to(image)), (128, 128)
    )
    ops.downsample(image, layer(640, 640, 3, 3), True)
    ops.attention(*[empty(1, 128, 512)] * 3, 1)
    add_low_rank(ops.gpu, [Update(empty(64, 64), empty(64, 64), [(empty(64, 4), empty(4, 64), 1.0)])])


def launch_transformer(ops, layer):
    """A block of each family, in BF16 as they run."""

    def wide(*shape):
        weight, _, scale, _ = layer(*shape)
        return Affine(weight if ops.precision else weight.bfloat16(), None, scale)

    x, vector, quantize = empty(1, 4128, 3840).bfloat16(), empty(3840).bfloat16(), bool(ops.precision)
    h = ops.modulate(x, None, Modulation(vector, None, 1e-5), quantize)[1]
    norms, rope = empty(1, 2, 128).bfloat16(), empty(4128, 128, dtype=torch.float32)
    mixed = ops.joint_attention([(h, wide(11520, 3840))], norms, rope, 30, 1e-5)
    terms = [(mixed, wide(3840, 3840)), (ops.swiglu(h, wide(20480, 3840)), wide(3840, 10240))]
    ops.sigmoid_gate(x, x, quantize)
    ops.gelu_linear(h, wide(12288, 3840)._replace(bias=empty(12288).bfloat16()))
    ops.modulate(x, Branch(terms[1:], vector, 1e-5), Modulation(vector, None, 1e-5), quantize)
    ops.modulate(x, Branch(terms, vector), Modulation(vector, vector, 1e-6, centred=True), quantize)


def compile_for(capability, chooser):
    triton.runtime.driver.set_active(driver := Driver(capability))
    gpus = [Gpu(capability, 132, gluon) for gluon in (True, False)]
    precisions = [None, *(name for name, format in FORMATS.items() if capability >= format.capability)]
    every = [FusedOps(torch.device("meta"), p, chooser(gpu)) for p in precisions for gpu in gpus]
    precompile(lambda: [launch_everything(ops) for ops in every])
    return driver.compiled


def loops(ptx):
    """The instructions between each label and the last branch back to it."""
    for label in re.finditer(r"^(\$\w+):", ptx, re.MULTILINE):
        ends = list(re.finditer(rf"bra(\.uni)?\s+{re.escape(label[1])};", ptx[label.end() :]))
        if ends:
            yield ptx[label.end() : label.end() + ends[-1].start()]


def describe(source, kernel):
    path = Path(get_cache_manager(kernel.hash).get_file(f"{kernel.name}.ptx"))
    ptx, capability = path.read_text(), kernel.target.arch
    with tempfile.TemporaryDirectory() as folder:
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = [get_ptxas(capability).path, "-v", f"--gpu-name={target}", path, "-o", f"{folder}/out"]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    multiplying = [
        loop for loop in loops(ptx) if re.search(r"\b(wgmma\.mma_async|mma\.sync|tcgen05\.mma)", loop)
    ]
    main_loop = min(multiplying, key=len, default="")
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^\]]*\][^\]]*\], (\w+)", main_loop)
    return {
        "capability": capability,
        "name": kernel.name,
        "operands": str(next(iter(source.signature.values()))),
        "constants": [value for value in source.constants.values() if isinstance(value, int)],
        "warps": kernel.num_warps,
        "shared": kernel.shared,
        "registers": int(re.search(r"Used (\d+) registers", report)[1]),
        "spilled": int(re.search(r"(\d+) bytes spill stores", report)[1]),
        "serialised": "Potential Performance Loss" in report,
        "live barriers": ptx.count("mbarrier.init") - ptx.count("mbarrier.inval"),
        "tensor cores": sorted(set(re.findall(r"(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S*", main_loop))),
        "copy bytes": sorted({int(size, 0) for size in copies}),
        "plain loads": main_loop.count("ld.global"),
        "ptx": str(path),
    }


if __name__ == "__main__":
    chooser = EveryTile if "--tuned" in sys.argv else TileChooser
    for capability in map(int, filter(str.isdigit, sys.argv[1:])):
        with ThreadPoolExecutor(4) as pool:
            for facts in pool.map(lambda compiled: describe(*compiled), compile_for(capability, chooser)):
                print(json.dumps(facts), flush=True)
