"""Reads a scene from pixels alone, with no learned part."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from training.scenes import COLOURS, SHAPES, Scene, draw_masks

MAX_COLOUR_ERROR = 40.0  # RGB distance; the closest two named colours are 85 apart
MAX_STRAY_SHARE = 0.01
MIN_SHAPE_SHARE = 0.02
MIN_OVERLAP = 0.88  # intersection over union; a circle and a square of one area reach 0.83


def judge_image(image: Image.Image) -> Scene | None:
    """The scene that `image` shows, or None unless it is one clean known shape in named colours."""
    pixels = torch.from_numpy(np.array(image.convert("RGB"))).float()  # (H, W, 3)
    background = torch.cat((pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1])).median(0).values
    offsets = pixels - background
    differs = offsets.norm(dim=-1) > MAX_COLOUR_ERROR
    if differs.float().mean() < MIN_SHAPE_SHARE:
        return None
    colour = pixels[differs].median(0).values
    contrast = colour - background
    coverage = (offsets @ contrast / contrast.square().sum().clamp(min=1)).clamp(0, 1)
    # An edge blends the two colours; a pixel that is no such blend belongs to something else.
    strays = (offsets - coverage[..., None] * contrast).norm(dim=-1) > MAX_COLOUR_ERROR
    if strays.float().mean() > MAX_STRAY_SHARE:
        return None
    scene = Scene(name_shape(coverage), name_colour(colour), name_colour(background))
    return scene if all(scene) else None


def name_colour(rgb: Tensor) -> str:
    """The nearest named colour, or "" if none is near."""
    errors = (torch.tensor(list(COLOURS.values())) - rgb).norm(dim=-1)
    return list(COLOURS)[errors.argmin()] if errors.min() <= MAX_COLOUR_ERROR else ""


def name_shape(coverage: Tensor) -> str:
    """The shape that overlaps `coverage` (H, W) best at the same area and centroid, or "" if none fits."""
    height, width = coverage.shape
    shapes = torch.arange(len(SHAPES))
    models = draw_masks(
        shapes, torch.full((len(SHAPES), 2), 50.0), torch.full((len(SHAPES),), 40.0), 100, 100
    )[:, 0]
    mask = (coverage > 0.5).float()
    scales = (mask.sum() / models.sum((1, 2))).sqrt()
    centres = find_centroids(mask) - (find_centroids(models) - 50) * scales[:, None]
    fitted = draw_masks(shapes, centres, 40 * scales, height, width)[:, 0]
    # Soft coverage on both sides, so that a blurred edge costs overlap and a half-covered pixel does not.
    coverage = ((coverage - 0.1) / 0.8).clamp(0, 1)
    overlaps = torch.minimum(fitted, coverage).sum((1, 2)) / torch.maximum(fitted, coverage).sum((1, 2))
    return SHAPES[overlaps.argmax()] if overlaps.max() >= MIN_OVERLAP else ""


def find_centroids(masks: Tensor) -> Tensor:
    """(..., H, W) to (..., xy)."""
    profiles = masks.sum(-2), masks.sum(-1)
    return torch.stack([p @ (torch.arange(p.shape[-1]) + 0.5) / p.sum(-1) for p in profiles], -1)
