"""Latent attention, and the indexer that makes it sparse.

Each row has programs of its own, which take its keys in order, so prefill and decode are the same arithmetic (G8).
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from tenure.kernels.gpu.arithmetic import EXACT, FLOOR, multiply_add, narrow, padded, store
from tenure.kernels.gpu.batch import Batch
from tenure.kernels.shapes import Indexer, LatentHeads

MAX_RANK = 512
_HEADS = 16  # that read a block of latent vectors together
_SCORED_KEYS, _SCORING_PROGRAMS, _COUNTED_KEYS = 64, 32, 4096


def attend(
    queries: Tensor,
    rotated: Tensor,
    heads: LatentHeads,
    scale: float,
    chosen: Tensor | None,
    kv: Tensor,
    batch: Batch,
    out: Tensor,
) -> None:
    """`kv` is the pool from this layer's offset on."""
    _attend_latent[len(out), triton.cdiv(heads.query, _HEADS)](
        *(queries, rotated, chosen, kv, out, batch.positions, batch.tables[0], batch.pages, math.log2(math.e) * scale),
        *(queries.stride(0), rotated.stride(0), 0 if chosen is None else chosen.stride(0), out.stride(0), kv.stride(1)),
        *(*heads, padded(heads.rank), padded(heads.rotated), 0 if chosen is None else chosen.shape[1]),
        *(kv.shape[1], _HEADS, 64 // kv.itemsize),
        num_stages=1,
        **EXACT,
    )


def choose_keys(
    queries: Tensor, weights: Tensor, indexer: Indexer, kv: Tensor, batch: Batch, scores: Tensor, out: Tensor
) -> None:
    """`scores` is int32 [rows, positions]. If it has fewer rows than the step, they are used several times over."""
    lanes = min(_SCORING_PROGRAMS, triton.cdiv(scores.shape[1], 16 * _SCORED_KEYS))
    for first in range(0, len(out), len(scores)):
        rows = min(len(scores), len(out) - first)
        _score_keys[rows, lanes](
            *(queries, weights, kv, scores, batch.positions, batch.tables[0], batch.pages, first),
            *(queries.stride(0), weights.stride(0), scores.stride(0), kv.stride(1)),
            *(*indexer, padded(indexer.heads), padded(indexer.size), kv.shape[1], _SCORED_KEYS),
            num_stages=1,
            **EXACT,
        )
        _list_best_keys[rows,](
            scores, out, batch.positions, first, scores.stride(0), out.stride(0), indexer.top_k, _COUNTED_KEYS
        )


@triton.jit
def _slots(kv, table, position, present, slot_stride, PAGE_SIZE: tl.constexpr):
    page = tl.load(table + position // PAGE_SIZE, present, other=0).to(tl.int64)
    return (kv + (page * PAGE_SIZE + position % PAGE_SIZE) * slot_stride)[:, None]


@triton.jit
def _attend_latent(
    queries, rotated, chosen, kv, out, positions, tables, pages, scale,
    queries_stride, rotated_stride, chosen_stride, out_stride, slot_stride,
    QUERY_HEADS: tl.constexpr, RANK: tl.constexpr, REST: tl.constexpr,
    PADDED_RANK: tl.constexpr, PADDED_REST: tl.constexpr, TOP_K: tl.constexpr,
    PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    i, j = tl.arange(0, PADDED_RANK)[None, :], tl.arange(0, PADDED_REST)[None, :]
    dtype: tl.constexpr = kv.dtype.element_ty
    has_i, has_j = (head < QUERY_HEADS) & (i < RANK), (head < QUERY_HEADS) & (j < REST)
    query = narrow(tl.load(queries + row * queries_stride + head * RANK + i, has_i, other=0.0), dtype)
    query_rest = narrow(tl.load(rotated + row * rotated_stride + head * REST + j, has_j, other=0.0), dtype)
    table, count = pages + tl.load(tables + row), tl.load(positions + row) + 1
    if chosen is not None:
        count = tl.minimum(count, TOP_K)

    peak, total = tl.full((HEADS, 1), FLOOR, tl.float32), tl.zeros((HEADS, 1), tl.float32)
    sums = tl.zeros((HEADS, PADDED_RANK), tl.float32)
    for start in range(0, count, KEYS):
        position = start + tl.arange(0, KEYS)
        present = position < count
        if chosen is not None:
            position = tl.load(chosen + row * chosen_stride + position, present, other=0)
        slots = _slots(kv, table, position, present, slot_stride, PAGE_SIZE)
        latents = tl.load(slots + i, present[:, None] & (i < RANK), other=0.0)
        rests = tl.load(slots + RANK + j, present[:, None] & (j < REST), other=0.0)

        scores = multiply_add(query, tl.trans(latents), tl.zeros((HEADS, KEYS), tl.float32))
        scores = tl.where(present[None, :], multiply_add(query_rest, tl.trans(rests), scores) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shrink, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak)
        peak, total = new_peak, total * shrink + tl.sum(weights, 1, keep_dims=True)
        sums = multiply_add(narrow(weights, dtype), latents, sums * shrink)
    store(out + row * out_stride + head * RANK + i, sums / total, has_i)


@triton.jit(do_not_specialize=["first"])
def _score_keys(
    queries, weights, kv, scores, positions, tables, pages, first,
    queries_stride, weights_stride, scores_stride, slot_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr, PADDED_HEADS: tl.constexpr, PADDED: tl.constexpr,
    PAGE_SIZE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The scores are stored as integers that are in the same order as the floats."""
    own = tl.program_id(0).to(tl.int64)
    row, head, i = first + own, tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED)[None, :]
    table, count = pages + tl.load(tables + row), tl.load(positions + row) + 1
    if count <= TOP_K:
        return
    query = tl.load(queries + row * queries_stride + head * SIZE + i, (head < HEADS) & (i < SIZE), other=0.0)
    query = narrow(query, kv.dtype.element_ty)
    weight = tl.load(weights + row * weights_stride + head, head < HEADS, other=0.0)
    for start in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
        position = start + tl.arange(0, KEYS)
        present = position < count
        slots = _slots(kv, table, position, present, slot_stride, PAGE_SIZE)
        keys = tl.load(slots + i, present[:, None] & (i < SIZE), other=0.0)
        products = multiply_add(query, tl.trans(keys), tl.zeros((PADDED_HEADS, KEYS), tl.float32))
        score = tl.sum(weight * tl.maximum(products, 0.0), 0)
        bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # minus zero ties with zero
        tl.store(scores + own * scores_stride + position, bits ^ (bits >> 31 & 0x7FFFFFFF), present)


@triton.jit
def _count_reaching(scores, count, threshold, BLOCK: tl.constexpr):
    reaching = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        position = start + tl.arange(0, BLOCK)
        reaching += ((position < count) & (tl.load(scores + position, position < count) >= threshold)).to(tl.int32)
    return tl.sum(reaching)


@triton.jit(do_not_specialize=["first"])
def _list_best_keys(scores, out, positions, first, scores_stride, out_stride, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    own = tl.program_id(0).to(tl.int64)
    scores, out, count = (
        scores + own * scores_stride,
        out + (first + own) * out_stride,
        tl.load(positions + first + own) + 1,
    )
    if count <= TOP_K:
        for start in range(0, count, BLOCK):
            position = start + tl.arange(0, BLOCK)
            tl.store(out + position, position, position < count)
        return

    # Halving finds the lowest score that is chosen. Of the keys that tie at it, the earliest fill what room is left.
    edge, stride = tl.full((), -(1 << 31), tl.int64), tl.full((), 1 << 31, tl.int64)
    for _ in range(32):
        edge = tl.where(_count_reaching(scores, count, edge + stride, BLOCK) >= TOP_K, edge + stride, edge)
        stride = stride >> 1
    room_for_ties, listed = TOP_K - _count_reaching(scores, count, edge + 1, BLOCK), tl.zeros((), tl.int32)
    for start in range(0, count, BLOCK):
        position = start + tl.arange(0, BLOCK)
        score, present = tl.load(scores + position, position < count), position < count
        ties = (present & (score == edge)).to(tl.int32)
        taken = ((present & (score > edge)) | ((ties == 1) & (tl.cumsum(ties) <= room_for_ties))).to(tl.int32)
        tl.store(out + listed + tl.cumsum(taken) - 1, position, taken == 1)
        room_for_ties, listed = room_for_ties - tl.sum(ties), listed + tl.sum(taken)
