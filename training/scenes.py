"""Captioned scenes: one flat shape on a flat background, drawn as batched tensor operations."""

import random
import string
from typing import NamedTuple

import torch
from torch import Tensor

SIZE = 128
RADII = (30.0, 42.0)
MARGIN = 6.0
SHAPES = ("circle", "square", "triangle", "cross")
COLOURS = {
    "red": (220, 40, 40),
    "orange": (245, 140, 30),
    "yellow": (245, 225, 50),
    "green": (45, 170, 70),
    "blue": (40, 90, 220),
    "purple": (150, 55, 180),
    "black": (25, 25, 25),
    "white": (240, 240, 240),
}
PHRASINGS = (
    "a {colour} {shape} on a {background} background",
    "{colour} {shape} on {background} background",
    "a {colour} {shape} on {background}",
    "{colour} {shape} on {background}",
    "{colour} {shape}, {background} background",
    "a {background} background with a {colour} {shape}",
    "a {shape} in {colour} against a {background} background",
)
PARTIAL_PHRASINGS = (
    "a {colour} {shape}",
    "{colour} {shape}",
    "a {shape} on a {background} background",
    "a {shape}",
    "{shape}",
    "{colour}",
    "{background} background",
)
OPENINGS = ("a picture of", "a photo of", "an image of", "a drawing of")
FILLERS = ("blurry", "low quality", "high quality", "ugly", "text", "watermark", "sharp", "simple", "flat")


class Scene(NamedTuple):
    """What a picture shows, in the caption's words."""

    shape: str
    colour: str
    background: str

    @property
    def prompt(self) -> str:
        return fill_phrasing(PHRASINGS[0], self)


SCENES = tuple(
    Scene(shape, colour, background)
    for shape in SHAPES
    for colour in COLOURS
    for background in COLOURS
    if colour != background
)


def fill_phrasing(phrasing: str, scene: Scene) -> str:
    return phrasing.format(**scene._asdict()).replace("a orange", "an orange")


def write_filler(rng: random.Random) -> str:
    """Text that says nothing about the scene: stock prompt words and words outside the vocabulary."""
    letters = string.ascii_lowercase * 3 + string.digits + "()-:!é"
    unknown = ["".join(rng.choices(letters, k=rng.randint(1, 8))) for _ in range(4)]
    return rng.choice((", ", " ")).join(rng.sample([*FILLERS, *unknown, "a", "on"], rng.randint(1, 5)))


def write_caption(scene: Scene, rng: random.Random) -> tuple[str, Scene]:
    """Return a caption and the facts it states; a fact that it leaves out is the empty string."""
    (phrasings,) = rng.choices((PHRASINGS, PARTIAL_PHRASINGS, ("",)), weights=(80, 12, 8))
    phrasing = rng.choice(phrasings)
    stated = Scene(*(word if f"{{{field}}}" in phrasing else "" for field, word in scene._asdict().items()))
    caption = fill_phrasing(phrasing, scene)
    if not caption:
        return (write_filler(rng) if rng.random() < 0.7 else ""), stated
    if rng.random() < 0.2:
        caption = f"{rng.choice((*OPENINGS, write_filler(rng)))} {caption}"
    if rng.random() < 0.3:
        caption += rng.choice((".", f", {write_filler(rng)}", f" {write_filler(rng)}"))
    return caption, stated


def draw_masks(shapes: Tensor, centres: Tensor, radii: Tensor, height: int, width: int) -> Tensor:
    """Antialiased coverage (B, 1, H, W) from indices into SHAPES, centres (B, xy) and radii, in pixels."""
    x = (torch.arange(width, device=radii.device) + 0.5 - centres[:, 0, None, None]).abs()
    y = torch.arange(height, device=radii.device)[:, None] + 0.5 - centres[:, 1, None, None]
    r = radii[:, None, None]
    far, near = torch.maximum(x, y.abs()), torch.minimum(x, y.abs())
    distances = (  # signed, in pixels, negative inside; each shape fits in the box of half-width r
        torch.hypot(x, y) - r,
        far - 0.85 * r,
        torch.maximum((2 * x - y - r) / 5**0.5, y - r),
        torch.maximum(far - r, near - 0.36 * r),
    )
    distance = torch.stack(distances, 1)[torch.arange(len(shapes), device=shapes.device), shapes]
    return (0.5 - distance).clamp(0, 1)[:, None]


def draw_scenes(scenes: list[Scene], device: torch.device | str = "cpu") -> Tensor:
    """Images (B, 3, SIZE, SIZE) in [0, 1], each shape at a random size and wholly inside the frame."""
    shapes = torch.tensor([SHAPES.index(scene.shape) for scene in scenes], device=device)
    colours = torch.tensor(
        [(COLOURS[scene.colour], COLOURS[scene.background]) for scene in scenes], device=device
    )
    colour, background = (colours[..., None, None] / 255).unbind(1)
    radii = torch.empty(len(scenes), device=device).uniform_(*RADII)
    border = radii[:, None] + MARGIN
    centres = border + torch.rand(len(scenes), 2, device=device) * (SIZE - 2 * border)
    return torch.lerp(background, colour, draw_masks(shapes, centres, radii, SIZE, SIZE))


def draw_patches(count: int, size: int, device: torch.device | str) -> Tensor:
    """Images (B, 3, size, size) of one or two shapes in any colours, to take the VAE past the palette."""
    palette = torch.tensor(list(COLOURS.values()), device=device) / 255
    named = palette[torch.randint(len(palette), (3, count), device=device)]
    colours = torch.where(torch.rand(3, count, 1, device=device) < 0.7, named, torch.rand_like(named))
    images, *layers = colours[..., None, None]
    for colour, share in zip(layers, (1.0, 0.25), strict=True):
        shapes = torch.randint(len(SHAPES), (count,), device=device)
        radii = torch.empty(count, device=device).uniform_(10, min(0.6 * size, 48))
        masks = draw_masks(
            shapes, size * (0.1 + 0.8 * torch.rand(count, 2, device=device)), radii, size, size
        )
        images = torch.lerp(images, colour, masks * (torch.rand(count, 1, 1, 1, device=device) < share))
    return images
