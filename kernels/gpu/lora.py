"""Adapters' updates to a product. One kernel shrinks each row to a page's ranks, and another expands those to columns.

A tile is a few consecutive rows of one span, so it has one adapter. Every tile has the same shape and order of sums,
so a row's bits do not depend on the batch (G8). A row without an adapter is in no tile, and is never touched.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tenure.kernels.bounds import MOST_ADAPTER_PAGES
from tenure.kernels.gpu.arithmetic import EXACT, multiply_add, store
from tenure.kernels.interface import LORA_RANK, Lora

_ROWS, _COLUMNS, _DEPTH_BYTES = 16, 128, 256
_TILE_NUMBERS = tl.constexpr(3 + MOST_ADAPTER_PAGES)


class AdapterTiles:
    """A step's tiles on the device. They lie at a fixed address, so that a captured graph can read new ones."""

    def __init__(self, max_rows: int, device: torch.device) -> None:
        # By tile: its first row, how many rows and pages it has, and those pages.
        self.table = torch.zeros(max_rows, _TILE_NUMBERS.value, dtype=torch.int32, device=device)
        self.count = 0
        self.most_pages = 0  # it is rounded up to a power of two, so that there are few graphs

    def clear(self) -> None:
        self.count = self.most_pages = 0

    def load(self, adapters: Sequence[Sequence[int]], row_counts: Sequence[int], least_count: int) -> None:
        """Both lists are by span. Tiles with no rows and no pages are added until there are `least_count`."""
        tiles, end = [], 0
        for pages, rows in zip(adapters, row_counts, strict=True):
            end += rows
            firsts = range(end - rows, end, _ROWS) if pages else ()
            unused = [0] * (MOST_ADAPTER_PAGES - len(pages))
            tiles += [[first, min(_ROWS, end - first), len(pages), *pages, *unused] for first in firsts]
        tiles += [[0] * _TILE_NUMBERS.value] * (least_count - len(tiles))
        if tiles:
            self.table[: len(tiles)].copy_(torch.from_numpy(np.array(tiles, np.int32)))
        self.count = len(tiles)
        self.most_pages = int(triton.next_power_of_2(max(map(len, adapters))))


class PlacedLora(NamedTuple):
    """Where one product's updates lie in a page, as tables on the device."""

    updates: Tensor  # [updates, 4]: the flag, the first input's vector, the first input, and the number of inputs
    blocks: Tensor  # [blocks of columns, 3]: the update, the first column, and the number of columns
    vectors: Tensor  # by column

    @classmethod
    def of(cls, lora: Sequence[Lora], device: torch.device) -> "PlacedLora":
        updates = [(one.flag, one.a, one.inputs.start, len(one.inputs)) for one in lora]
        blocks = [
            (number, one.at + first, min(_COLUMNS, len(one.b) - first))
            for number, one in enumerate(lora)
            for first in range(0, len(one.b), _COLUMNS)
        ]
        vectors = np.zeros(lora[-1].at + len(lora[-1].b), np.int64)
        for one in lora:
            vectors[one.at : one.at + len(one.b)] = one.b
        return cls(*(torch.tensor(table, dtype=torch.int64, device=device) for table in (updates, blocks, vectors)))


def room_for_ranks(rows: int, dtype: torch.dtype, device: torch.device, updates: int) -> Tensor:
    return torch.zeros(rows, updates, MOST_ADAPTER_PAGES, LORA_RANK, dtype=dtype, device=device)


def add_updates(x: Tensor, lora: PlacedLora, tiles: AdapterTiles, pool: Tensor, low: Tensor, sums: Tensor) -> None:
    """`sums` is float32, and `low` comes from `room_for_ranks`."""
    common = lora.updates, tiles.table, pool, low, pool.stride(0), low.stride(0), low.stride(1)
    depth = _DEPTH_BYTES // x.itemsize
    _shrink[tiles.count, len(lora.updates), tiles.most_pages](x, x.stride(0), *common, _ROWS, depth, LORA_RANK, **EXACT)
    _expand[len(lora.blocks), tiles.count](
        sums, sums.stride(0), lora.blocks, lora.vectors, *common, _ROWS, _COLUMNS, LORA_RANK, **EXACT
    )


@triton.jit
def _rows(tile, ROWS: tl.constexpr):
    i = tl.arange(0, ROWS)[:, None]
    return (tl.load(tile) + i).to(tl.int64), i < tl.load(tile + 1)


@triton.jit
def _shrink(
    x, x_stride, updates, tiles, pool, low, page_stride, low_stride, update_stride,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, RANK: tl.constexpr,
):  # fmt: skip
    tile, update, number = tiles + tl.program_id(0) * _TILE_NUMBERS, tl.program_id(1), tl.program_id(2)
    if number >= tl.load(tile + 2):
        return
    page, own = pool + tl.load(tile + 3 + number).to(tl.int64) * page_stride, updates + update * 4
    if tl.load(page + tl.load(own)).to(tl.float32) == 0:
        return
    row, wanted = _rows(tile, ROWS)
    k, rank, depth = tl.arange(0, DEPTH), tl.arange(0, RANK)[None, :], tl.load(own + 3).to(tl.int32)
    inputs = x + row * x_stride + tl.load(own + 2) + k[None, :]
    vectors = page + (tl.load(own + 1) + k[:, None]) * RANK + rank
    sums = tl.zeros((ROWS, RANK), tl.float32)
    for start in range(0, depth, DEPTH):
        values = tl.load(inputs + start, wanted & (k[None, :] < depth - start), other=0.0)
        sums = multiply_add(values, tl.load(vectors + start * RANK, k[:, None] < depth - start, other=0.0), sums)
    store(low + row * low_stride + update * update_stride + number * RANK + rank, sums, wanted)


@triton.jit
def _expand(
    out, out_stride, blocks, vectors, updates, tiles, pool, low, page_stride, low_stride, update_stride,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANK: tl.constexpr,
):  # fmt: skip
    block, tile = blocks + tl.program_id(0) * 3, tiles + tl.program_id(1) * _TILE_NUMBERS
    row, wanted = _rows(tile, ROWS)
    update, i, rank = tl.load(block), tl.arange(0, COLUMNS)[None, :], tl.arange(0, RANK)
    column, present = tl.load(block + 1) + i, i < tl.load(block + 2)
    flag, places = tl.load(updates + update * 4), tl.load(vectors + column, present, other=0) * RANK + rank[:, None]
    lows = low + row * low_stride + update * update_stride + rank[None, :]
    targets = out + row * out_stride + column
    sums = tl.load(targets, wanted & present, other=0.0)
    for number in range(tl.load(tile + 2)):
        page = pool + tl.load(tile + 3 + number).to(tl.int64) * page_stride
        if tl.load(page + flag).to(tl.float32) != 0:
            ranks = tl.load(lows + number * RANK, wanted, other=0.0)
            sums = multiply_add(ranks, tl.load(page + places, present, other=0.0), sums)
    tl.debug_barrier()  # in a small tile, several threads load what one is about to overwrite
    tl.store(targets, sums, wanted & present)
