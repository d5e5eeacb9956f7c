"""The workflows' own graphs on the other backends, against the torch backend."""

import numpy as np
import pytest
import torch

from benchmarks.accuracy import exactly
from random_models import sd as models
from random_models.sd import TINY
from tests.pipelines.parity import accelerate, mask, picture, run, tiny

SMALL = {"width": 24, "height": 16, "num_inference_steps": 3}
SEEDS = 24  # one small picture's error can be twice another's, on either backend


def everything(**options):
    """Inpainting with a ControlNet, an IP-Adapter and step caching, through a tiny VAE."""
    vae = models.random_tiny_vae(tiny(), width=16)
    vae.decoder.layers[-1].bias += 0.5
    controlnet = models.random_controlnet(tiny(), TINY["unet"])
    pipe = accelerate(models.for_task(tiny(), vae=vae), controlnet=controlnet, step_cache=3, **options)
    encoder = models.random_image_encoder(tiny())["image_encoder"]
    pipe.load_ip_adapter(models.random_ip_adapter(tiny().unet), image_encoder=encoder)
    pictures = {"image": picture(), "mask_image": mask(), "control_image": picture(seed=1), "strength": 1.0}
    return pipe, pictures | {"ip_adapter_image": picture(seed=2)}


def sd_15(**options):
    return accelerate(models.random_sd_pipeline(), **options), {}


def refined(**options):
    pipe = accelerate(tiny(), **options)
    return pipe, {"refiner": pipe.load_refiner(models.random_refiner(tiny())), "denoising_end": 0.5}


def draw(workflow, seeds=1, **options):
    pipe, arguments = workflow(**options)
    noises = [torch.randn(1, 4, 2, 3, generator=torch.Generator().manual_seed(seed)) for seed in range(seeds)]
    with pipe:
        first, second = (
            np.stack([run(pipe, **SMALL | arguments, latents=noise) for noise in noises]) for _ in range(2)
        )
    assert np.array_equal(first, second)
    return first


@pytest.mark.slow
@pytest.mark.parametrize("workflow", [everything, sd_15, refined])
@pytest.mark.parametrize("backend", ["onnxruntime", "triton"])
def test_on_the_cpu(backend, workflow):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("the kernels are compiled here, not interpreted")
    assert np.abs(draw(workflow, backend=backend) - draw(workflow)).max() <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("workflow", [everything, sd_15, refined])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_in_cuda_graphs(backend, workflow):
    with exactly():
        drawn = draw(workflow, backend=backend, device="cuda", dtype=torch.float32)
    assert np.abs(drawn - draw(workflow)).max() <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("workflow", [everything, sd_15, refined])
def test_in_16_bits_the_kernels_are_as_close_as_pytorch(workflow):
    exact = draw(workflow, SEEDS)
    fused, plain = (draw(workflow, SEEDS, backend=b, device="cuda") - exact for b in ("triton", "torch"))
    assert np.abs(fused).mean() <= 1.2 * np.abs(plain).mean() < 1


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_in_8_bits(precision):
    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    lossy = draw(everything, backend="triton", device="cuda", precision=precision)
    assert np.abs(lossy - draw(everything)).mean() < 3
