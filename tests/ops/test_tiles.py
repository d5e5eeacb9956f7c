"""The choice of tiles, on a described H100."""

import random

import pytest

pytest.importorskip("triton")

from accel_diffusion.ops import tiles
from accel_diffusion.ops.kernels.gpu import Gpu


class H100(Gpu):
    runs_gluon = True


GPU = H100(90, 132)


def test_every_choice_is_one_that_the_first_image_compiled():
    pick = random.Random(0)
    for _ in range(2000):
        side, fp8 = pick.choice([1, 2, 3]), pick.random() < 0.3
        outputs, gated = pick.choice([128, 320, 640, 1280]), side == 1 and pick.random() < 0.3
        shape = pick.randint(1, 16), pick.randint(1, 64), pick.randint(1, 64), pick.choice([128, 320, 1280])
        tile = tiles.choose_tile(GPU, shape, outputs, side, fp8, gated)
        assert tile or not (fp8 or side == 2)
        if tile:
            assert tile._replace(splits=1) in dict(tiles.candidates(GPU, outputs, side, fp8, gated))
            assert tile.splits == 1 or (side == 3 and outputs % (tile.wide + tile.narrow) == 0 and not fp8)


@pytest.mark.parametrize(("size", "splits"), [(8, 9), (16, 3), (32, 1)])
def test_small_convolutions_are_split_to_fill_the_gpu(size, splits):
    assert tiles.choose_tile(GPU, (2, size, size, 1280), 1280, 3, False).splits == splits
