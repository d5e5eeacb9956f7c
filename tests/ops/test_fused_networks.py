"""Whole networks on the kernels, against the reference in FP32. On a GPU if there is one."""

import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from transformers import CLIPTextModelWithProjection

pytest.importorskip("triton")

from accel_diffusion.engines.pytorch.engine import TorchEngine
from accel_diffusion.engines.submodel import Submodel
from accel_diffusion.models.clip import TextEncoder
from accel_diffusion.models.conditioning import Conditioning
from accel_diffusion.models.unet import UNet
from accel_diffusion.models.vae import Decoder, Encoder
from accel_diffusion.ops.fused import FusedOps
from accel_diffusion.ops.reference import Ops
from accel_diffusion.weights.component import Component
from accel_diffusion.weights.weight_map import WeightMap
from benchmarks.random_models import TINY, build
from benchmarks.timing import DEVICE
from tests.helpers import relative_error

NETWORKS = {
    UNet: (UNet2DConditionModel, "unet", torch.float16),
    Conditioning: (UNet2DConditionModel, "unet", torch.float16),
    TextEncoder: (CLIPTextModelWithProjection, "text_encoder_2", torch.float16),
    Decoder: (AutoencoderKL, "vae", torch.bfloat16),
    Encoder: (AutoencoderKL, "vae", torch.bfloat16),
}


def errors(kind, hostile, *candidates):
    """Each candidate's largest error, in the network's 16-bit type."""
    model, name, half = NETWORKS[kind]
    submodel = Submodel(name, Component.from_module(build(model, TINY[name], hostile=hostile)), kind)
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


@pytest.mark.parametrize("hostile", [False, True])
def test_fp8_unet(hostile):
    ops = FusedOps(DEVICE, fp8=True)
    if ops.gpu.capability < 89:
        pytest.skip("this GPU has no FP8")
    # Within one FP8 rounding step, however many layers there are.
    assert errors(UNet, hostile, ops)[0] < 2**-4
