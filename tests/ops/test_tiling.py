"""The order in which the product's kernels take their tiles. On a GPU if there is one."""

from itertools import product

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from accel_diffusion.ops.kernels.tiling import BAND, split_tile
from benchmarks.timing import DEVICE

ACROSS = 3


@triton.jit(do_not_specialize=["down"])
def _places(Rows, Columns, down, across):
    row, column = split_tile(tl.program_id(0), down, across, 1)
    tl.store(Rows + tl.program_id(0), row)
    tl.store(Columns + tl.program_id(0), column)


@pytest.mark.parametrize("down", [1, 4, 5, 16, 17, 20, 21, 32, 33, 36, 37, 65, 129])
def test_each_tile_of_a_linear_comes_once_and_no_band_is_thin(down):
    places = torch.empty(2, down * ACROSS, dtype=torch.int32, device=DEVICE)
    _places[(down * ACROSS,)](*places, down, ACROSS)
    assert sorted(map(tuple, places.T.tolist())) == list(product(range(down), range(ACROSS)))
    heights = places[1].unique_consecutive(return_counts=True)[1]
    assert min(down, BAND.value // 2) <= heights.min() and heights.max() <= 1.25 * BAND.value
