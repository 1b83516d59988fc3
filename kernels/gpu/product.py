"""The batch-invariant matrix product.

Each output is one running sum over the depth, first to last, and is never split between programs.
Tiles come in several sizes, but all have the same depth and at least 64 rows, so all use the same
instruction in the same order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tenure.kernels.gpu.arithmetic import EXACT, multiply_add, store


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


TILES = Tile(128, 256, 8, 3), Tile(64, 128, 4, 4), Tile(64, 32, 4, 6)
_DEPTH_BYTES = 128
_ENOUGH_PROGRAMS = 96  # to keep most of a card's multiprocessors busy


def multiply(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    *,
    add: bool = False,
    bias: Tensor | None = None,
    up: Tensor | None = None,
    tile: Tile | None = None,
) -> None:
    """With `up`, `weight` is the gate of a gated product."""
    rows, (columns, depth), matrices = len(x), weight.shape, 1 if up is None else 2

    def programs(tile: Tile) -> int:
        return int(triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns // matrices))

    tile = tile or next((t for t in TILES if rows > t.rows // 2 and programs(t) >= _ENOUGH_PROGRAMS), TILES[-1])
    _multiply[programs(tile),](
        *(x, weight, up, bias, out, rows, columns, depth, x.stride(0), out.stride(0)),
        *(add, tile.rows, tile.columns // matrices, _DEPTH_BYTES // weight.itemsize),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **EXACT,
    )


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, weight, up, bias, out, rows, columns, depth, x_stride, out_stride,
    ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row_tiles = tl.cdiv(rows, ROWS)  # neighbouring programs read the same weights
    row = (tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(0) // row_tiles * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    k = tl.arange(0, DEPTH)
    inputs, place = x + row * x_stride + k[None, :], column * depth + k[:, None]

    sums, ups = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        a = tl.load(inputs + start, (row < rows) & (k[None, :] < depth - start), other=0.0)
        present = (column < columns) & (k[:, None] < depth - start)
        sums = multiply_add(a, tl.load(weight + start + place, present, other=0.0), sums)
        if up is not None:
            ups = multiply_add(a, tl.load(up + start + place, present, other=0.0), ups)

    targets, inside = out + row * out_stride + column, (row < rows) & (column < columns)
    if up is not None:
        sums = sums * tl.sigmoid(sums) * ups
    if bias is not None:
        sums += tl.load(bias + column, column < columns)
    if ADD:
        sums += tl.load(targets, inside)
    store(targets, sums, inside)
