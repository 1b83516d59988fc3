"""The small operations. Each program has one row."""

import triton
import triton.language as tl
from torch import Tensor

from tenure.kernels.gpu.arithmetic import EXACT, store
from tenure.kernels.gpu.batch import Batch
from tenure.kernels.interface import Heads

_BLOCK = 1024


def take_rows(table: Tensor, numbers: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    _take_rows[rows, triton.cdiv(width, _BLOCK)](table, numbers, out, width, table.stride(0), out.stride(0), _BLOCK)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    _rms_norm[rows,](x, weight, out, epsilon, width, x.stride(0), out.stride(0), block, num_warps=8, **EXACT)


def store_kv(
    qkv: Tensor, rotations: Tensor, norms: Tensor | None, epsilon: float, heads: Heads, kv: Tensor, batch: Batch
) -> None:
    """`kv` is one layer's part of the pool."""
    padded = triton.next_power_of_2(heads.query + 2 * heads.kv), triton.next_power_of_2(heads.size // 2)
    _store_kv[len(qkv),](
        *(qkv, rotations, norms, kv, batch.positions, batch.tables, batch.pages, epsilon, qkv.stride(0), kv.stride(0)),
        *(*heads, kv.shape[3], *padded),
        **EXACT,
    )


@triton.jit
def _take_rows(table, numbers, out, width, table_stride, out_stride, BLOCK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(numbers + row).to(tl.int64) * table_stride + i, i < width)
    tl.store(out + row * out_stride + i, values.to(tl.float32), i < width)


@triton.jit
def _rms_norm(x, weight, out, epsilon, width, x_stride, out_stride, BLOCK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + i, i < width, other=0.0)
    scale = tl.rsqrt(tl.sum(values * values) / width + epsilon)
    store(out + row * out_stride + i, values * scale * tl.load(weight + i, i < width), i < width)


@triton.jit
def _store_kv(
    qkv, rotations, norms, kv, positions, tables, pages, epsilon, qkv_stride, page_stride,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_HALF: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = SIZE // 2
    row, head, i = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, PADDED_HEADS)[:, None],
        tl.arange(0, PADDED_HALF)[None, :],
    )
    present = (head < QUERY_HEADS + 2 * KV_HEADS) & (i < HALF)
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + KV_HEADS
    source = qkv + row * qkv_stride + head * SIZE + i
    first, second = tl.load(source, present, other=0.0), tl.load(source + HALF, present, other=0.0)

    a, b = first, second
    if norms is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / SIZE + epsilon)
        weight = norms + tl.where(is_query, 0, SIZE) + i
        a, b = a * scale * tl.load(weight, present), b * scale * tl.load(weight + HALF, present)
    position = tl.load(positions + row).to(tl.int64)
    rotation = rotations + position * SIZE + i
    cos, sin = tl.load(rotation, i < HALF), tl.load(rotation + HALF, i < HALF)
    first, second = tl.where(is_value, first, a * cos - b * sin), tl.where(is_value, second, b * cos + a * sin)

    tl.debug_barrier()  # in a small tile, several threads load what one is about to overwrite
    tl.store(source, first, present & is_query)
    tl.store(source + HALF, second, present & is_query)
    page = tl.load(pages + tl.load(tables + row) + position // PAGE_SIZE).to(tl.int64)
    slot = kv + page * page_stride + ((head - QUERY_HEADS) * PAGE_SIZE + position % PAGE_SIZE) * SIZE + i
    store(slot, first, present & (head >= QUERY_HEADS))
    store(slot + HALF, second, present & (head >= QUERY_HEADS))
