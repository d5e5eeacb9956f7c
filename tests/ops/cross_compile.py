"""Compile, with no GPU, every kernel that full-size SDXL launches on one architecture.

    python -m tests.ops.cross_compile 90

It runs apart from the tests, which put Triton in its interpreter.
"""

import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from accel_diffusion.ops import packing
from accel_diffusion.ops.fused import FusedOps
from accel_diffusion.ops.kernels.gpu import Gpu
from accel_diffusion.ops.reference import Affine


class Driver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda device: 0
        self.compiled = []
        self.launcher_cls = lambda source, metadata: self.compiled.append(metadata)


def empty(*shape, dtype=torch.float16):
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)


def layer(*shape, dtype=torch.float16):
    if dtype == packing.FP8:
        return Affine(empty(*shape, dtype=dtype), empty(shape[0]), empty(shape[0], dtype=torch.float32))
    return Affine(empty(*shape, dtype=dtype), empty(shape[0], dtype=dtype))


def launch_everything(ops, dtype):
    fp8, tokens, image = dtype == packing.FP8, empty(2, 1024, 1280), empty(2, 320, 128, 128)
    h = ops.geglu(ops.layer_norm(tokens, layer(1280), 1e-5, fp8), layer(10240, 1280, dtype=dtype))
    ops.linear_norm(h, layer(1280, 5120, dtype=dtype), tokens, layer(1280), 1e-5, fp8)
    h = ops.group_norm(image, layer(320), 32, 1e-5, True, empty(2, 320), fp8)
    ops.conv(h, layer(320, 320, 3, 3, dtype=dtype), image)
    ops.concat_norm(image, image, layer(640), 32, 1e-5, fp8)
    if fp8:
        for keys in (77, 1024):
            pair = [empty(2, keys, 1280)] * 2
            ops.linear(ops.attention(tokens, *pair, 20, reach=empty(2, 1280)), layer(1280, 1280, dtype=dtype))
        return
    ops.geglu(empty(1, 1, 1280), layer(10240, 1280))
    shallow = empty(2, 4096, 640)  # deeper linears go to cuBLAS
    ops.linear_norm(shallow, layer(640, 640), shallow, layer(640), 1e-5)
    small = empty(2, 1280, 8, 8)
    ops.conv(
        ops.group_norm(small, layer(1280), 32, 1e-5, True, empty(2, 1280)), layer(1280, 1280, 3, 3), small
    )
    ops.downsample(image, layer(320, 320, 3, 3), True)
    for keys in (77, 1024):
        ops.attention(tokens, empty(2, keys, 1280), empty(2, keys, 1280), 20)
    ops.attention(*[empty(1, 128, 512, dtype=torch.bfloat16)] * 3, 1)
    for width in (128, 256):
        image = empty(1, width, 512, 512, dtype=torch.bfloat16)
        ops.conv(image, layer(width, width, 3, 3, dtype=torch.bfloat16), image)


def compile_for(capability):
    triton.runtime.driver.set_active(driver := Driver(capability))
    ops = FusedOps(torch.device("meta"))
    ops.gpu = Gpu(capability, 132)
    dtypes = [torch.float16] + [packing.FP8] * (capability >= 89)
    ops.rehearse(lambda: [launch_everything(ops, dtype) for dtype in dtypes])
    return driver.compiled


if __name__ == "__main__":
    for capability in map(int, sys.argv[1:]):
        for kernel in compile_for(capability):
            ptx = Path(get_cache_manager(kernel.hash).get_file(f"{kernel.name}.ptx")).read_text()
            unretired = ptx.count("mbarrier.init") - ptx.count("mbarrier.inval")
            print(capability, kernel.name, kernel.shared, unretired)
