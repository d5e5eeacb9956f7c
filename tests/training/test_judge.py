import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter

from training.judge import judge_image
from training.scenes import COLOURS, SCENES, SIZE, Scene, draw_scenes

RED, BLUE = COLOURS["red"], COLOURS["blue"]
DISC = ("ellipse", (30, 20, 94, 84))


def paint(*strokes, colour=RED, background=BLUE, size=(SIZE, SIZE)):
    """Drawn by Pillow, so these pictures share no code with the judge's templates."""
    image = Image.new("RGB", size, background)
    for method, points in strokes:
        getattr(ImageDraw.Draw(image), method)(points, fill=colour)
    return image


@pytest.mark.parametrize("noise", [0, 4])
def test_reads_every_generated_scene(noise):
    torch.manual_seed(noise)
    images = 255 * draw_scenes(list(SCENES)).permute(0, 2, 3, 1)
    images = (images + noise * torch.randn_like(images)).round().clamp(0, 255).byte()
    assert tuple(judge_image(Image.fromarray(image.numpy())) for image in images) == SCENES


@pytest.mark.parametrize("size", [(SIZE, SIZE), (200, 104)])
@pytest.mark.parametrize(
    ("shape", "strokes"),
    [
        ("circle", [DISC]),
        ("square", [("rectangle", (20, 30, 80, 90))]),
        ("triangle", [("polygon", (60, 20, 25, 90, 95, 90))]),
        ("cross", [("rectangle", (30, 49, 90, 71)), ("rectangle", (49, 30, 71, 90))]),
    ],
)
def test_reads_shapes_drawn_by_pillow(shape, strokes, size):
    assert judge_image(paint(*strokes, size=size)) == Scene(shape, "red", "blue")


REJECTED = {
    "noise": Image.fromarray(np.random.default_rng(0).integers(0, 256, (SIZE, SIZE, 3), dtype=np.uint8)),
    "blank": paint(),
    "speck": paint(("ellipse", (60, 60, 68, 68))),
    "oval": paint(("ellipse", (20, 40, 100, 90))),
    "oblong": paint(("rectangle", (20, 40, 100, 90))),
    "diamond": paint(("polygon", (64, 24, 104, 64, 64, 104, 24, 64))),
    "upside-down triangle": paint(("polygon", (60, 90, 25, 20, 95, 20))),
    "two circles": paint(("ellipse", (10, 10, 60, 60)), ("ellipse", (70, 70, 120, 120))),
    "blurred": paint(DISC).filter(ImageFilter.GaussianBlur(6)),
    "burnt shape": paint(DISC, colour=(255, 0, 0)),
    "unnamed background": paint(DISC, background=(128, 128, 128)),
}


@pytest.mark.parametrize("name", REJECTED)
def test_rejects_anything_else(name):
    assert judge_image(REJECTED[name]) is None


def test_rejects_a_patch_of_a_third_colour():
    image = paint(DISC)
    image.paste(COLOURS["green"], (90, 95, 115, 120))
    assert judge_image(image) is None
