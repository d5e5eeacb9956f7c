"""The scripts in pipelines/: on the demo model where it can show the effect, else on random models."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file

from accel_diffusion.weights.files import contents_of
from benchmarks import workflow_models as models
from benchmarks.random_models import TINY
from tests.pipelines.parity import picture, tiny
from training.judge import judge_image
from training.scenes import Scene

RECIPES = Path(__file__).parents[2] / "pipelines"


def cook(name, folder, **options):
    output = folder / f"{name}.png"
    runpy.run_path(str(RECIPES / f"{name}.py"))["main"](**options, output=output, backend="torch")
    return Image.open(output)


@pytest.fixture(scope="module")
def circle(tmp_path_factory):
    return cook("text_to_image", tmp_path_factory.mktemp("circle"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, pipe = tmp_path_factory.mktemp("models"), tiny()
    picture().save(folder / "picture.png")
    pipe.save_pretrained(folder / "model")
    models.random_refiner(pipe).save_pretrained(folder / "refiner")
    models.random_controlnet(pipe, TINY["unet"]).save_pretrained(folder / "controlnet")
    vae = models.random_tiny_vae(pipe, width=16)
    vae.decoder.layers[-1].bias += 0.5
    vae.save_pretrained(folder / "vae")
    adapters = folder / "adapter/sdxl_models"
    models.random_image_encoder(pipe)["image_encoder"].save_pretrained(adapters / "image_encoder")
    save_file(contents_of(models.random_ip_adapter(pipe.unet))[0], adapters / "ip-adapter_sdxl.safetensors")
    return {path.stem: str(path) for path in folder.iterdir()}


def test_text_to_image(circle):
    assert judge_image(circle) == Scene("circle", "red", "blue")


def test_image_to_image(circle, tmp_path):
    assert judge_image(cook("image_to_image", tmp_path, picture=circle)) == Scene("square", "yellow", "blue")


def test_inpainting(circle, tmp_path):
    mask = Image.new("L", circle.size)
    mask.paste(255, (8, 8, 120, 120))
    assert judge_image(cook("inpainting", tmp_path, picture=circle, mask=mask)) == Scene(
        "triangle", "white", "blue"
    )


def test_high_resolution(tmp_path):
    image = cook("high_resolution", tmp_path)
    assert (image.size, judge_image(image)) == ((160, 160), Scene("circle", "red", "blue"))


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("refiner", ["refiner"]),
        ("controlnet", ["picture", "controlnet"]),
        ("ip_adapter", ["picture", "adapter"]),
        ("real_time", ["vae"]),
    ],
)
def test_with_a_second_model(name, needs, files, tmp_path):
    image = cook(name, tmp_path, **{key: files[key] for key in ["model", *needs]})
    assert image.size == (64, 64)
    assert np.asarray(image).std() > 5
