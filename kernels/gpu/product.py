"""The batch-invariant matrix product.

Each output is one running sum over the depth, first to last, and is never split between programs.
Tiles come in several sizes, but all have the same depth and at least 64 rows, so all use the same
instruction in the same order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tenure.kernels.gpu.activations import activated, gated
from tenure.kernels.gpu.arithmetic import EXACT, multiply_add, store
from tenure.kernels.gpu.quantised import Quantised, load_numbers, round_rows, widened
from tenure.kernels.shapes import GROUP, IDENTITY, Activation

Weight = Tensor | Quantised


class ExpertLists(NamedTuple):
    """The choices of each expert. A choice is one of a row's experts, numbered `row * chosen + rank`."""

    choices: Tensor  # [experts, rows]
    counts: Tensor  # [experts]
    rows: int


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
    weight: Weight,
    out: Tensor,
    *,
    add: bool = False,
    bias: Tensor | None = None,
    activation: Activation = IDENTITY,
    up: Weight | None = None,
    up_bias: Tensor | None = None,
    lists: ExpertLists | None = None,
    tile: Tile | None = None,
) -> None:
    """With `up`, `weight` is the gate of a gated product. A stack has one matrix, and any bias, for each head.

    With `lists`, it has one for each expert, and `out` has a row for each choice. `x` has a row for each choice too,
    or else one for each token.
    """
    (*stack, columns, depth), parts = weight.shape, 1 if up is None else 2
    rows, count = lists.rows if lists else len(x), stack[0] if stack else 1
    usual_rows = len(out) // count if lists else rows

    def programs(tile: Tile) -> int:
        return int(triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns // parts))

    # A product of integers keeps two sums for each output, for which the largest tile leaves no registers.
    tiles = TILES[1:] if isinstance(weight, Quantised) and weight.rounded else TILES
    suitable = (t for t in tiles if usual_rows > t.rows // 2 and programs(t) * count >= _ENOUGH_PROGRAMS)
    tile = tile or next(suitable, TILES[-1])
    listed = (lists.choices, lists.counts, lists.choices.stride(0)) if lists else (None, None, 0)
    choices = len(out) // len(x)
    tile_depth = _DEPTH_BYTES // x.itemsize
    x_scales = order = None
    encoding, block = "floats", (1, 1)
    (numbers, scales), stages = _numbers_and_scales(weight), tile.stages
    if isinstance(weight, Quantised):
        encoding, block, order, stages = weight.encoding, weight.block, weight.order, min(stages, 2)
        if weight.rounded:
            round_rows(x, weight.balance, weight.rounded)
            (x, x_scales), depth, tile_depth = weight.rounded, weight.rounded.numbers.shape[1], GROUP
    _multiply[programs(tile), count](
        *(x, x_scales, order, numbers, scales, *_numbers_and_scales(up), bias, up_bias, out, *listed),
        *(rows, columns, depth, x.stride(0), weight.numbers.shape[-1] if isinstance(weight, Quantised) else depth),
        *(out.stride(0), add, choices, tile.rows, tile.columns // parts, tile_depth, encoding, *block, *activation),
        num_warps=tile.warps,
        num_stages=stages,
        **EXACT,
    )


def _numbers_and_scales(weight: Weight | None) -> tuple[Tensor | None, Tensor | None]:
    return (weight.numbers, weight.scales) if isinstance(weight, Quantised) else (weight, None)


@triton.jit
def _accumulate(a, a_scales, columns, scales, scale_place, k, present, sums, ENCODING: tl.constexpr):
    if ENCODING == "floats":
        return multiply_add(a, tl.load(columns + k, present, other=0.0), sums)
    else:  # noqa: RET505
        numbers, scale = load_numbers(columns, k, present, ENCODING), tl.load(scales + scale_place).to(tl.float32)
        if a_scales is None:
            return multiply_add(a, widened(numbers, scale, ENCODING, a.dtype), sums)
        else:  # noqa: RET505
            return sums + tl.dot(a, numbers, out_dtype=tl.int32).to(tl.float32) * scale * a_scales


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, x_scales, order, weight, scales, up, up_scales, bias, up_bias, out, lists, counts, list_stride,
    rows, columns, depth, x_stride, weight_stride, out_stride,
    ADD: tl.constexpr, CHOICES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    ENCODING: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr,
):  # fmt: skip
    row_tiles, matrix = (
        tl.cdiv(rows, ROWS),
        tl.program_id(1).to(tl.int64),
    )  # neighbouring programs read the same weights
    first_row = tl.program_id(0) % row_tiles * ROWS
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(0) // row_tiles * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    k = tl.arange(0, DEPTH)
    if lists is None:
        wanted, source = row < rows, row
        inputs = x + row * x_stride + matrix * depth + k[None, :]
        targets = out + row * out_stride + matrix * columns + column
    else:
        count = tl.load(counts + matrix)
        if first_row >= count:  # so an expert that no row chose is never read
            return
        wanted = row < count
        choice = tl.load(lists + matrix * list_stride + row, wanted, other=0).to(tl.int64)
        source = choice // CHOICES
        inputs, targets = x + source * x_stride + k[None, :], out + choice * out_stride + column
    place = (matrix * columns + column) * weight_stride
    scale_row = matrix * tl.cdiv(columns, BLOCK_COLUMNS) + tl.minimum(column, columns - 1) // BLOCK_COLUMNS

    sums, ups = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        shift = start
        if order is not None:
            shift = (tl.load(order + matrix * depth + start + k, k < depth - start, other=0) - k)[None, :]
        a = tl.load(inputs + shift, wanted & (k[None, :] < depth - start), other=0.0)
        present = (column < columns) & (k[:, None] < depth - start)
        scale_depth = start if BLOCK_DEPTH % DEPTH == 0 else tl.minimum(start + k[:, None], depth - 1)
        scale_place = scale_row * tl.cdiv(depth, BLOCK_DEPTH) + scale_depth // BLOCK_DEPTH
        a_scales = None
        if x_scales is not None:
            a_scales = tl.load(x_scales + source * (depth // DEPTH) + start // DEPTH, wanted, other=0.0)
        at = start + k[:, None]
        sums = _accumulate(a, a_scales, weight + place, scales, scale_place, at, present, sums, ENCODING)
        if up is not None:
            ups = _accumulate(a, a_scales, up + place, up_scales, scale_place, at, present, ups, ENCODING)

    inside = wanted & (column < columns)
    if bias is not None:
        sums += tl.load(bias + matrix * columns + column, column < columns)
    if up_bias is not None:
        ups += tl.load(up_bias + matrix * columns + column, column < columns)
    sums = activated(sums, FUNCTION, LIMIT, SLOPE) if up is None else gated(sums, ups, FUNCTION, LIMIT, SLOPE)
    if ADD:
        sums += tl.load(targets, inside)
    store(targets, sums, inside)
