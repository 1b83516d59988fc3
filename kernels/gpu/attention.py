"""Paged attention, with the same arithmetic for prefill and decode.

A context is cut into splits at multiples of SPLIT, counted from position 0. Each split's softmax is
worked out alone, and the splits are folded together in order, after any sink. For a prompt, one program
does all of that. For decoding, the splits go to different programs and a second kernel folds them.
The tile and the order are the same, so the bits are too (G8).

Pages are read in place. Slots that none of a tile's queries sees are never loaded.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenure.kernels.gpu.arithmetic import EXACT, FLOOR, multiply_add, narrow, padded, store
from tenure.kernels.gpu.batch import SPLIT, Batch
from tenure.kernels.shapes import Heads

MAX_HEAD_SIZE = 512
_KEY_BYTES = 128  # of one dimension of a block of keys, or half as many for heads of more than 128
_QUERY_BYTES = 32 << 10  # of a tile's queries. With a block of keys and values, they fit any card's shared memory.
_LOG2_E = tl.constexpr(math.log2(math.e))
_DECODE_PROGRAMS = 2048


def tile_rows(heads: Heads, dtype: torch.dtype) -> int:
    """How many query heads, over all its tokens, one tile has."""
    return min(64, _QUERY_BYTES // (padded(heads.size) * dtype.itemsize))


def tile_tokens(heads: Heads, dtype: torch.dtype) -> int:
    return tile_rows(heads, dtype) * heads.kv // heads.query


def part_width(heads: Heads) -> int:
    """A split's result: for each query head, its sums, its peak and its total."""
    return heads.query * (padded(heads.size) + 4)


def attend(
    qkv: Tensor,
    heads: Heads,
    scale: float,
    sliding_window: int | None,
    kv: Tensor,
    batch: Batch,
    out: Tensor,
    parts: Tensor | None = None,
    group: int = 0,
    sinks: Tensor | None = None,
    span_ends: Tensor | None = None,
) -> None:
    """`kv` is one layer's part of the pool. With `parts`, [splits, part width], each row is a tile.

    With `span_ends`, as `RowSpans` has them, every token sees as far as the last of its span. That takes no `parts`.
    """
    size, tiles, window = padded(heads.size), batch.tile_counts[group], sliding_window or 0
    lanes = 1 if parts is None else min(64, batch.max_splits, triton.cdiv(_DECODE_PROGRAMS, tiles * heads.kv))
    keys = (_KEY_BYTES if size <= 128 else _KEY_BYTES // 2) // kv.itemsize
    _attend[tiles, heads.kv, lanes](
        *(qkv, kv, sinks, out, parts, batch.tiles[group], batch.positions, batch.tables[group], batch.pages),
        *(batch.first_parts, span_ends, _LOG2_E.value * scale, qkv.stride(0), kv.stride(0), out.stride(0)),
        *(*heads, size, kv.shape[3], tile_rows(heads, kv.dtype), keys, SPLIT, window),
        num_warps=4 if size <= 128 else 8,
        num_stages=1 if kv.itemsize > 2 else 3 if size <= 128 else 2,
        **EXACT,
    )
    if parts is not None:
        places = parts, sinks, out, batch.positions, batch.first_parts, out.stride(0)
        _fold_parts[tiles, heads.query](*places, heads.query, heads.size, size, SPLIT, window, num_warps=1, **EXACT)


@triton.jit
def _first_seen(position, WINDOW: tl.constexpr):
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@triton.jit
def _fold(peak, total, sums, split_peak, split_total, split_sums):
    new_peak = tl.maximum(peak, split_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(split_peak - new_peak)
    return new_peak, total * old + split_total * new, sums * old + split_sums * new


@triton.jit
def _attend(
    qkv, kv, sinks, out, parts, tiles, positions, tables, pages, first_parts, span_ends,
    scale, qkv_stride, page_stride, out_stride,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    PAGE_SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SPLIT: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """A tile is a few consecutive tokens of one sequence, times the query heads that share one KV head."""
    SHARING: tl.constexpr = QUERY_HEADS // KV_HEADS
    tile, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)  # the longest first
    first_row = tl.load(tiles + tile)
    count, start = tl.load(tiles + tile + 1) - first_row, tl.load(positions + first_row)
    table, end = pages + tl.load(tables + first_row), start + count
    if span_ends is not None:
        end = start + tl.load(span_ends + first_row) - first_row

    r, i = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    token, head = r // SHARING, kv_head * SHARING + r % SHARING
    row, present = (first_row + token).to(tl.int64), (token < count) & (i < SIZE)
    queries = narrow(tl.load(qkv + row * qkv_stride + head * SIZE + i, present, other=0.0), kv.dtype.element_ty)
    keys_plane = kv + kv_head * PAGE_SIZE * SIZE
    values_plane = keys_plane + KV_HEADS * PAGE_SIZE * SIZE

    all_peak, all_total = tl.full((ROWS, 1), FLOOR, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    if sinks is not None:
        all_peak, all_total = tl.load(sinks + head) * _LOG2_E, all_total + 1
    all_sums = tl.zeros((ROWS, PADDED), tl.float32)
    earliest = _first_seen(start, WINDOW)
    first_block = earliest // KEYS * KEYS
    for split in range(first_block // SPLIT + tl.program_id(2), tl.cdiv(end, SPLIT), tl.num_programs(2)):
        peak, total = tl.full((ROWS, 1), FLOOR, tl.float32), tl.zeros((ROWS, 1), tl.float32)
        sums = tl.zeros((ROWS, PADDED), tl.float32)
        for block in range(tl.maximum(split * SPLIT, first_block), tl.minimum(split * SPLIT + SPLIT, end), KEYS):
            key = block + tl.arange(0, KEYS)
            seen = (key >= earliest) & (key < end)
            page = tl.load(table + key // PAGE_SIZE, seen, other=0).to(tl.int64)
            slots = (page * page_stride + key % PAGE_SIZE * SIZE)[:, None] + i
            written = seen[:, None] & (i < SIZE)

            keys = tl.load(keys_plane + slots, written, other=0.0)
            scores = multiply_add(queries, tl.trans(keys), tl.zeros((ROWS, KEYS), tl.float32)) * scale
            last_seen = start + token if span_ends is None else end - 1
            scores = tl.where(key[None, :] <= last_seen, scores, float("-inf"))
            if WINDOW:
                scores = tl.where(key[None, :] > start + token - WINDOW, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            shrink, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak)
            peak, total = new_peak, total * shrink + tl.sum(weights, 1, keep_dims=True)
            values = tl.load(values_plane + slots, written, other=0.0)
            sums = multiply_add(narrow(weights, kv.dtype.element_ty), values, sums * shrink)

        if parts is None:
            all_peak, all_total, all_sums = _fold(all_peak, all_total, all_sums, peak, total, sums)
        else:
            part = parts + ((tl.load(first_parts + first_row) + split).to(tl.int64) * QUERY_HEADS + head) * (PADDED + 4)
            tl.store(part + i, sums, token < count)
            tl.store(part + PADDED, peak, token < count)
            tl.store(part + PADDED + 1, total, token < count)

    if parts is None:
        store(out + row * out_stride + head * SIZE + i, all_sums / all_total, present)


@triton.jit
def _fold_parts(
    parts, sinks, out, positions, first_parts, out_stride,
    QUERY_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, SPLIT: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    row, head, i = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    first = tl.load(first_parts + row).to(tl.int64)
    peak, total, sums = tl.full((), FLOOR, tl.float32), tl.zeros((), tl.float32), tl.zeros((PADDED,), tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + head) * _LOG2_E, total + 1
    position = tl.load(positions + row)
    for split in range(_first_seen(position, WINDOW) // SPLIT, position // SPLIT + 1):
        part = parts + ((first + split) * QUERY_HEADS + head) * (PADDED + 4)
        peak, total, sums = _fold(
            peak, total, sums, tl.load(part + PADDED), tl.load(part + PADDED + 1), tl.load(part + i)
        )
    store(out + row * out_stride + head * SIZE + i, sums / total, i < SIZE)
