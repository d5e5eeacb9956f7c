"""Whole networks on the kernels, against the reference in FP32. On a GPU if there is one."""

import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from transformers import CLIPTextModelWithProjection

pytest.importorskip("triton")

from accel_diffusion.engines.pytorch.engine import TorchEngine
from accel_diffusion.engines.submodel import Submodel
from accel_diffusion.families.sd.networks.conditioning import Conditioning
from accel_diffusion.families.sd.networks.unet import UNet
from accel_diffusion.models.clip import ClipTextEncoder
from accel_diffusion.models.vae import VaeDecoder, VaeEncoder
from accel_diffusion.ops.fused import FusedOps
from accel_diffusion.ops.quantization import FORMATS
from accel_diffusion.ops.reference import Ops
from accel_diffusion.weights.component import Component
from accel_diffusion.weights.weight_map import WeightMap
from benchmarks.timing import DEVICE
from random_models import build
from random_models.sd import TINY
from tests.helpers import relative_error

NETWORKS = {
    UNet: (UNet2DConditionModel, "unet"),
    Conditioning: (UNet2DConditionModel, "unet"),
    ClipTextEncoder: (CLIPTextModelWithProjection, "text_encoder_2"),
    VaeDecoder: (AutoencoderKL, "vae"),
    VaeEncoder: (AutoencoderKL, "vae"),
}


def errors(kind, hostile, *candidates, config=None, half=torch.float16):
    """Each candidate's largest error, in the 16-bit type `half`."""
    model, name = NETWORKS[kind]
    submodel = Submodel(
        name, Component.from_module(build(model, TINY[name] | (config or {}), hostile=hostile)), kind
    )
    sizes = {"batch": 1, "height": 6, "width": 5} if kind is UNet else {"batch": 1, "height": 2, "width": 2}
    feeds = submodel.network(Ops()).example(sizes | {"tokens": 77, "steps": 3}, half)

    def run(ops, device, dtype):
        return TorchEngine(submodel, ops, WeightMap(submodel.component, device, dtype), device)(**feeds)

    expected = run(Ops(), torch.device("cpu"), torch.float32)
    results = [run(ops, DEVICE, half) for ops in candidates]
    return [max(relative_error(result[key], expected[key]) for key in expected) for result in results]


@pytest.mark.parametrize("kind", NETWORKS)
def test_as_accurate_as_pytorch(kind):
    fused, plain = errors(kind, True, FusedOps(DEVICE), Ops())
    assert fused < 1.2 * plain


@pytest.mark.parametrize("kind", [VaeDecoder, VaeEncoder])
def test_the_vae_keeps_the_precision_of_fp16_past_its_range(kind):
    (half,), (brain,) = (
        errors(kind, True, FusedOps(DEVICE), half=half) for half in (torch.float16, torch.bfloat16)
    )
    assert half < brain / 4


@pytest.mark.parametrize("hostile", [False, True])
def test_unet_in_eight_bits(hostile, monkeypatch):
    if DEVICE.type == "cpu":  # the interpreter would take minutes over the weights. test_kernels.py has those
        for name in ("quantize", "quantize_feed_forward"):
            monkeypatch.delattr(FusedOps, name)
    names = [name for name in FORMATS if FusedOps(DEVICE).gpu.capability >= FORMATS[name].capability]
    wide = {"block_out_channels": [32, 64, 64]}  # INT8 takes widths that are multiples of 64
    found = errors(UNet, hostile, *(FusedOps(DEVICE, name) for name in [None, *names]), config=wide)
    # Within one rounding step, however many layers there are.
    assert all(
        found[0] < error < {"fp8": 2**-4, "int8": 2**-5}[name]
        for name, error in zip(names, found[1:], strict=True)
    )
