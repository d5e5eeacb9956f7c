"""Hires fix against two calls of diffusers, with the web UI's steps, seeds and sizes."""

import random

import numpy as np
import PIL
import pytest
import torch
import torch.nn.functional as F
from packaging.version import Version
from PIL import Image

from accel_diffusion.errors import InputError, NonFiniteError
from accel_diffusion.inputs.hires import hires_sizes
from accel_diffusion.sampling import resizing
from random_models.sd import for_task, random_refiner
from tests.families import flow
from tests.pipelines.parity import REQUEST, accelerate, assert_close, mask, ours, picture, run, seeded, tiny
from tests.pipelines.tasks import controlnet, tiny_sd
from tests.serving.support import save_lora

FIRST = {"width": 32, "height": 24}
HIRES = {"hires_scale": 2, "hires_steps": 2, "hires_strength": 0.5}
SECOND = {"num_inference_steps": 4, "strength": 0.5}  # two steps of 2 / 0.5


def draft(pipe, **arguments):
    return pipe(**REQUEST | FIRST | {"generator": seeded(1)} | arguments).images


@pytest.mark.parametrize(
    ("base", "name", "options"),
    [
        (tiny, None, {"mode": "bilinear"}),
        (tiny, "Latent (bicubic antialiased)", {"mode": "bicubic", "antialias": True}),
        (tiny_sd, "latent-nearest-exact", {"mode": "nearest-exact"}),
    ],
)
def test_a_latent_upscaler(base, name, options):
    latents = F.interpolate(draft(base(), output_type="latent"), (6, 8), **options)
    expected = run(for_task(base(), "Img2Img"), image=latents, **SECOND)
    assert_close(run(accelerate(base()), **FIRST | HIRES, hires_upscaler=name), expected)


@pytest.mark.parametrize("name", ["lanczos", "nearest"])
def test_pixels_are_those_of_two_calls_with_pillow_between(name):
    batch = {"prompt": ["red", "blue"], "seed": [1, 2]}
    first = draft(ours(), prompt=batch["prompt"], generator=seeded(batch["seed"]))
    larger = [image.resize((64, 48), Image.Resampling[name.upper()]) for image in first]
    actual = run(ours(), **FIRST | HIRES | batch, hires_upscaler=name)
    assert np.array_equal(actual, run(ours(), image=larger, **SECOND | batch))
    assert_close(actual, run(for_task(tiny(), "Img2Img"), image=larger, **SECOND | batch))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_resizing_is_pillows_to_the_bit(device, monkeypatch):
    monkeypatch.setattr(resizing, "BAND", 2000)
    rng = np.random.default_rng(0)
    for kind in ["lanczos", "nearest"] * 40:
        old, new = rng.integers(1, 90, (2, 2)).tolist()
        if new[1] < old[0] and Version(PIL.__version__).major < 13:
            continue  # since then, a picture that loses rows may lose them before its columns change
        pixels = rng.integers(0, 256, (*old, 3), np.uint8)
        actual = resizing.resize(torch.from_numpy(pixels).permute(2, 0, 1).to(device), *new, kind)
        expected = Image.fromarray(pixels).resize(new, Image.Resampling[kind.upper()])
        assert np.array_equal(actual.permute(1, 2, 0).cpu(), expected), (kind, old, new)


def test_another_shape_is_cut_from_the_middle():
    larger = draft(ours())[0].resize((64, 48), Image.Resampling.LANCZOS).crop((16, 0, 48, 48))
    size = HIRES | {"hires_scale": None, "hires_width": 32, "hires_height": 48}
    assert np.array_equal(
        run(ours(), **FIRST | size, hires_upscaler="Lanczos"), run(ours(), image=larger, **SECOND)
    )
    latents = F.interpolate(draft(ours(), output_type="latent"), (6, 8), mode="bilinear")[..., 2:6]
    assert np.array_equal(run(ours(), **FIRST | size), run(ours(), image=latents, **SECOND))


@pytest.mark.parametrize(
    ("asked", "upscaled", "result"),
    [
        ((None, None, None), (1664, 2432), (1664, 2432)),
        ((1.15, None, None), (952, 1392), (952, 1392)),
        ((None, 1024, None), (1024, 1496), (1024, 1496)),
        ((None, None, 2048), (1400, 2048), (1400, 2048)),
        ((None, 1536, 1536), (1536, 2240), (1536, 1536)),
    ],
)
def test_sizes(asked, upscaled, result):
    assert hires_sizes((832, 1216), *asked, 8) == (upscaled, result)


def test_the_steps_that_are_asked_for_run():
    rng = random.Random(0)
    for pipe in [ours(), flow.ours("turbo"), flow.ours("klein")] * 12:
        steps, strength = rng.randint(1, 30), rng.choice([1, rng.randint(5, 99) / 100])
        asked = {"hires_steps": steps, "hires_strength": strength, "spacing": rng.choice(["model", "webui"])}
        schedule = pipe.check("a", width=32, height=32, **asked).passes[1].schedule
        assert (len(schedule), schedule.steps) == (steps, int(steps / min(strength, 0.999)))
    assert len(ours().check("a", num_inference_steps=7, hires_scale=1).passes[1].schedule) == 7


def test_a_controlnet_and_loras_act_in_both_passes(tmp_path):
    pipe, hint = accelerate(tiny(), controlnet=controlnet("sdxl")), picture()
    save_lora(tiny().unet, tmp_path / "ink.safetensors", 0)
    pipe.load_lora_weights(tmp_path / "ink.safetensors", adapter_name="ink", activate=False)
    both = {"control_image": hint, "controlnet_conditioning_scale": 0.7, "loras": {"ink": 1.0}}
    latents = F.interpolate(draft(pipe, **both, output_type="latent"), (6, 8), mode="bilinear")
    request = pipe.check(**REQUEST | FIRST | HIRES, image=hint, controlnet_conditioning_scale=0.7)
    actual = pipe.run(request, generator=seeded(1), loras=both["loras"]).images
    assert np.array_equal(actual, run(pipe, image=latents, **both | SECOND))


def test_after_image_to_image_and_before_a_refiner():
    pipe, edit = accelerate(tiny()), {"image": picture(), "strength": 0.7}
    refiner = {"refiner": pipe.load_refiner(random_refiner(tiny())), "denoising_end": 0.75}
    latents = F.interpolate(draft(pipe, **edit, output_type="latent"), (6, 8), mode="bilinear")
    expected = run(pipe, image=latents, **SECOND | refiner)
    assert np.array_equal(run(pipe, **FIRST | HIRES | edit | refiner), expected)
    assert not np.array_equal(run(pipe, image=latents, **SECOND), expected)


@pytest.mark.parametrize("model", ["turbo", "klein"])
def test_the_transformers(model):
    pipe, short = flow.ours(model), {"max_sequence_length": 96}
    first, second = {"width": 32, "height": 32} | short, SECOND | short
    if model == "klein":  # so bright that its values from -1 to 1 look like ones from 0 to 1
        first["image_reference"] = second["image_reference"] = picture(32, 32).point(lambda x: 150 + x // 3)
    latents = F.interpolate(draft(pipe, **first, output_type="latent"), (8, 8), mode="bilinear")
    assert np.array_equal(run(pipe, **first | HIRES), run(pipe, image=latents, **second))
    larger = draft(pipe, **first)[0].resize((64, 64), Image.Resampling.LANCZOS)
    assert np.array_equal(
        run(pipe, **first | HIRES, hires_upscaler="lanczos"), run(pipe, image=larger, **second)
    )


def test_an_interrupt_gives_the_first_picture_and_nan_is_not_hidden():
    def stop(pipe, *_):
        pipe._interrupt = True

    def spoil(pipe, step, timestep, tensors):
        return {"latents": tensors["latents"] * torch.nan} if tensors["latents"].shape[3] == 4 else {}

    assert run(ours(), **FIRST | HIRES, callback_on_step_end=stop).shape == (1, 24, 32, 3)
    with pytest.raises(NonFiniteError):
        run(ours(), **FIRST | HIRES, hires_upscaler="lanczos", callback_on_step_end=spoil)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"hires_scale": 0.5}, "from 1 to 8"),
        ({"hires_scale": 2, "hires_width": 64}, "not both"),
        ({"hires_width": 16}, "smaller than the first pass's 32x24"),
        ({"hires_width": 60}, "multiple of 8"),
        ({"hires_width": 8192, "hires_height": 8}, "too unlike"),
        ({"width": 4096, "height": 2048, "hires_scale": 2}, "past the limit"),
        ({"hires_strength": 0}, "past the limit of 1000 steps"),
        ({"hires_steps": 30, "hires_strength": 0.5, "sampler": "lcm"}, "In hires fix: "),
        ({"hires_upscaler": "4x.pth"}, "or a model from load_upscaler"),
        (
            {"hires_steps": 2, "image": picture(), "mask_image": mask()},
            "mask_image cannot be used with hires",
        ),
    ],
)
def test_bad_input(arguments, cause):
    with pytest.raises(InputError, match=cause):
        ours().check("a", **FIRST | arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("upscaler", ["latent", "lanczos"])
def test_nothing_waits_for_the_gpu_between_the_passes(upscaler):
    def watch(pipe, step, timestep, tensors):
        is_first = tensors["latents"].shape[3] == 4
        torch.cuda.set_sync_debug_mode("error" if is_first else "default")

    with accelerate(tiny(), device="cuda", backend="auto") as pipe:
        arguments = FIRST | HIRES | {"hires_upscaler": upscaler}
        expected = [run(pipe, **arguments) for _ in range(2)][-1]  # the second, since the slab may have moved
        try:
            assert np.array_equal(run(pipe, **arguments, callback_on_step_end=watch), expected)
        finally:
            torch.cuda.set_sync_debug_mode("default")
