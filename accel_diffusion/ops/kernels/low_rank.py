"""Adds LoRAs to many matrices in one launch. With one for each, a switch would wait for the host."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .gpu import Gpu, await_inputs

ROWS, COLUMNS, RANK = tl.constexpr(64), tl.constexpr(64), tl.constexpr(32)  # at a time
ALIGNMENT = tl.constexpr(16)  # bytes, of every row but those of `up`
IN_FLIGHT = 16  # programs for each multiprocessor, at least. One alone would mostly wait for memory


class Update(NamedTuple):
    """`out = base + sum(scale * up @ down)`, rounded once. All are contiguous, and of one 16-bit type."""

    base: Tensor
    out: Tensor
    terms: Sequence[tuple[Tensor, Tensor, float]]  # up [rows, rank], down [rank, columns], scale


@triton.jit
def _aligned(Table, dtype: tl.constexpr):
    return tl.multiple_of(tl.load(Table).to(tl.pointer_type(dtype)), ALIGNMENT)


@triton.jit
def _add_low_rank(Like, Updates, Terms, Scales, OVERLAP: tl.constexpr):
    """An update is (base, out, rows, columns, first term, end of terms). A term is (up, down, rank)."""
    dtype: tl.constexpr = Like.dtype.element_ty
    await_inputs(OVERLAP)
    Updates += 6 * tl.program_id(1)
    Base, Out = _aligned(Updates, dtype), _aligned(Updates + 1, dtype)
    rows, columns = tl.load(Updates + 2).to(tl.int32), tl.load(Updates + 3).to(tl.int32)
    first, end = tl.load(Updates + 4).to(tl.int32), tl.load(Updates + 5).to(tl.int32)
    columns = tl.multiple_of(columns, ALIGNMENT // 2)
    across = tl.cdiv(columns, COLUMNS)
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS) * across, tl.num_programs(0)):
        row = tile // across * ROWS + tl.arange(0, ROWS)[:, None]
        column = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < columns)
        base = tl.load(Base + row * columns + column, inside)
        change = tl.zeros((ROWS, COLUMNS), tl.float32)
        for term in range(first, end):
            Up, Down = (
                tl.load(Terms + 3 * term).to(tl.pointer_type(dtype)),
                _aligned(Terms + 3 * term + 1, dtype),
            )
            rank, scale = tl.load(Terms + 3 * term + 2).to(tl.int32), tl.load(Scales + term)
            for start in tl.range(0, rank, RANK, num_stages=1):
                k = start + tl.arange(0, RANK)
                up = tl.load(Up + row * rank + k[None, :], (row < rows) & (k[None, :] < rank), 0.0)
                down = tl.load(
                    Down + k[:, None] * columns + column, (k[:, None] < rank) & (column < columns), 0.0
                )
                change += scale * tl.dot(up, down)
        tl.store(Out + row * columns + column, (base.to(tl.float32) + change).to(dtype), inside)


def suits(base: Tensor) -> bool:
    return base.ndim > 1 and base.itemsize == 2 and base.nbytes // len(base) % ALIGNMENT.value == 0


def add_low_rank(gpu: Gpu, updates: Sequence[Update]) -> None:
    table: list[int] = []
    terms: list[int] = []
    scales: list[float] = []
    for base, out, own in updates:
        rows = base.shape[0]
        table += (
            base.data_ptr(),
            out.data_ptr(),
            rows,
            base.numel() // rows,
            len(scales),
            len(scales) + len(own),
        )
        for up, down, scale in own:
            terms += up.data_ptr(), down.data_ptr(), down.shape[0]
            scales.append(scale)
    like = updates[0].base
    lists = (table, torch.int64), (terms, torch.int64), (scales, torch.float32)
    on_host = (torch.tensor(values, dtype=dtype, device="cpu") for values, dtype in lists)
    tables = [tensor.to(like.device, non_blocking=True) for tensor in on_host]
    programs = gpu.multiprocessors * triton.cdiv(IN_FLIGHT, len(updates))
    gpu.launch(_add_low_rank, (programs, len(updates)), like, *tables)
