"""The small operations. Each program has one row, or a part of one."""

import triton
import triton.language as tl
from torch import Tensor

from tenure.kernels.gpu.activations import activated, gated
from tenure.kernels.gpu.arithmetic import EXACT, store
from tenure.kernels.gpu.batch import Batch
from tenure.kernels.shapes import IDENTITY, Activation, Heads

_BLOCK = 1024
_LARGE_HEADS = 8  # that one program rotates, if they have more than 128 numbers


def take_rows(table: Tensor, numbers: Tensor, out: Tensor, scale: float = 1) -> None:
    (rows, width), strides = out.shape, (table.stride(0), out.stride(0))
    _take_rows[rows, triton.cdiv(width, _BLOCK)](table, numbers, out, float(scale), width, *strides, _BLOCK)


def activate(
    x: Tensor,
    out: Tensor,
    activation: Activation = IDENTITY,
    times: Tensor | None = None,
    scale: float = 1,
    *,
    add: bool = False,
) -> None:
    (rows, width), strides = out.shape, (x.stride(0), 0 if times is None else times.stride(0), out.stride(0))
    _activate[rows, triton.cdiv(width, _BLOCK)](
        x, times, out, float(scale), width, *strides, x.shape[1] == 1, add, *activation, _BLOCK, **EXACT
    )


def gate(both: Tensor, out: Tensor, activation: Activation) -> None:
    """Finishes a gated product as its own kernel does, to the same bits. A row has the gates, and then the rest."""
    rows, width = out.shape
    _gate[rows, triton.cdiv(width, _BLOCK)](
        both, out, width, both.stride(0), out.stride(0), *activation, _BLOCK, **EXACT
    )


def normalise(
    x: Tensor,
    weight: Tensor,
    epsilon: float,
    out: Tensor,
    bias: Tensor | None = None,
    *,
    parts: int = 1,
    add: bool = False,
) -> None:
    """A LayerNorm with `bias`, or else an RMS norm, of as many of each row's numbers as there are weights."""
    width, strides = len(weight) // parts, (x.stride(0), out.stride(0))
    block = triton.next_power_of_2(width)
    warps = 8 if parts == 1 else min(8, triton.cdiv(block, 256))
    _normalise[len(x), parts](
        x, weight, bias, out, epsilon, width, *strides, parts, add, block, num_warps=warps, **EXACT
    )


def rotate(x: Tensor, rotations: Tensor, heads: int, first: int, interleaved: bool, batch: Batch) -> None:
    (rows, width), pairs = x.shape, rotations.shape[2]
    _rotate[rows,](
        *(x, rotations, batch.positions, x.stride(0), heads, width // heads, first, pairs, interleaved),
        *(triton.next_power_of_2(heads), triton.next_power_of_2(pairs)),
        **EXACT,
    )


def store_row(x: Tensor, kv: Tensor, batch: Batch) -> None:
    """`kv` is the pool from the row's offset on."""
    rows, width = x.shape
    places = x, kv, batch.positions, batch.tables[0], batch.pages
    _store_row[rows,](*places, width, x.stride(0), kv.stride(1), kv.shape[1], triton.next_power_of_2(width))


def store_kv(
    qkv: Tensor,
    rotations: Tensor | None,
    norms: Tensor | None,
    epsilon: float,
    heads: Heads,
    kv: Tensor,
    batch: Batch,
    group: int = 0,
    query_scales: Tensor | None = None,
) -> None:
    """`kv` is one layer's part of its cache group's pool."""
    count, pairs = heads.query + 2 * heads.kv, 0 if rotations is None else rotations.shape[2]
    tile = triton.next_power_of_2(count) if heads.size <= 128 else _LARGE_HEADS
    _store_kv[len(qkv), triton.cdiv(count, tile)](
        *(qkv, rotations, norms, query_scales, kv, batch.positions, batch.tables[group], batch.pages, epsilon),
        *(qkv.stride(0), kv.stride(0), *heads, pairs, norms is not None and len(norms) == 3, kv.shape[3]),
        *(tile, triton.next_power_of_2(heads.size // 2)),
        **EXACT,
    )


@triton.jit
def _take_rows(table, numbers, out, scale, width, table_stride, out_stride, BLOCK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(numbers + row).to(tl.int64) * table_stride + i, i < width)
    tl.store(out + row * out_stride + i, values.to(tl.float32) * scale, i < width)


@triton.jit
def _activate(
    x, times, out, scale, width, x_stride, times_stride, out_stride, IS_ONE_NUMBER: tl.constexpr, ADD: tl.constexpr,
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + (i * 0 if IS_ONE_NUMBER else i), i < width, other=0.0).to(tl.float32)
    values = activated(values, FUNCTION, LIMIT, SLOPE)
    if times is not None:
        values *= tl.load(times + row * times_stride + i, i < width)
    values *= scale
    if ADD:
        values += tl.load(out + row * out_stride + i, i < width)
    tl.debug_barrier()  # `out` may be an input
    store(out + row * out_stride + i, values, i < width)


@triton.jit
def _gate(
    both, out, width, both_stride, out_stride,
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sources = both + row * both_stride + i
    gates, ups = tl.load(sources, i < width, other=0.0), tl.load(sources + width, i < width, other=0.0)
    store(out + row * out_stride + i, gated(gates, ups, FUNCTION, LIMIT, SLOPE), i < width)


@triton.jit
def _normalise(
    x, weight, bias, out, epsilon, width, x_stride, out_stride,
    PARTS: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if PARTS > 1:
        first = tl.program_id(1) * width
        x, weight, out = x + first, weight + first, out + first
    values = tl.load(x + row * x_stride + i, i < width, other=0.0)
    if bias is not None:
        values = tl.where(i < width, values - tl.sum(values) / width, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values) / width + epsilon) * tl.load(weight + i, i < width)
    if bias is not None:
        values += tl.load(bias + i, i < width)
    if ADD:
        values += tl.load(out + row * out_stride + i, i < width)
    tl.debug_barrier()  # `out` may be `x`
    store(out + row * out_stride + i, values, i < width)


@triton.jit
def _rotate(
    x, rotations, positions, x_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, FIRST: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_PAIRS: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HEADS)[:, None]
    i = tl.arange(0, PADDED_PAIRS)[None, :]
    present = (head < HEADS) & (i < PAIRS)
    firsts = x + row * x_stride + head * SIZE + FIRST + (2 * i if INTERLEAVED else i)
    seconds = firsts + (1 if INTERLEAVED else PAIRS)
    rotation = rotations + tl.load(positions + row).to(tl.int64) * 2 * PAIRS + i
    cos, sin = tl.load(rotation, i < PAIRS), tl.load(rotation + PAIRS, i < PAIRS)
    a, b = tl.load(firsts, present), tl.load(seconds, present)
    tl.debug_barrier()  # in a small tile, several threads load what one is about to overwrite
    tl.store(firsts, a * cos - b * sin, present)
    tl.store(seconds, b * cos + a * sin, present)


@triton.jit
def _store_row(
    x, kv, positions, tables, pages, width, x_stride, slot_stride, PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    position = tl.load(positions + row)
    page = tl.load(pages + tl.load(tables + row) + position // PAGE_SIZE).to(tl.int64)
    slot = kv + (page * PAGE_SIZE + position % PAGE_SIZE) * slot_stride
    store(slot + i, tl.load(x + row * x_stride + i, i < width), i < width)


@triton.jit
def _store_kv(
    qkv, rotations, norms, query_scales, kv, positions, tables, pages, epsilon, qkv_stride, page_stride,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    NORMS_VALUES: tl.constexpr, PAGE_SIZE: tl.constexpr, TILE_HEADS: tl.constexpr, PADDED_HALF: tl.constexpr,
):  # fmt: skip
    """A head is taken as pairs of numbers: first those that rope turns, and then the two halves of the rest."""
    HALF: tl.constexpr = SIZE // 2
    IS_PARTIAL: tl.constexpr = PAIRS > 0 and PAIRS < HALF
    row, head, i = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    if TILE_HEADS < QUERY_HEADS + 2 * KV_HEADS:
        head += tl.program_id(1) * TILE_HEADS
    place, apart = i, HALF
    if IS_PARTIAL:
        place, apart = tl.where(i < PAIRS, i, i + PAIRS), tl.where(i < PAIRS, PAIRS, HALF - PAIRS)
    present = (head < QUERY_HEADS + 2 * KV_HEADS) & (i < HALF)
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + KV_HEADS
    source = qkv + row * qkv_stride + head * SIZE + place
    first, second = tl.load(source, present, other=0.0), tl.load(source + apart, present, other=0.0)

    a, b = first, second
    if norms is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / SIZE + epsilon)
        weight = norms + tl.where(is_query, 0, SIZE) + place
        if NORMS_VALUES:
            weight += tl.where(is_value, SIZE, 0)
        a, b = a * scale * tl.load(weight, present), b * scale * tl.load(weight + apart, present)
        if NORMS_VALUES:
            first, second = a, b
    position = tl.load(positions + row).to(tl.int64)
    if rotations is not None:
        rotation = rotations + position * (2 * PAIRS) + i
        cos, sin = tl.load(rotation, i < PAIRS), tl.load(rotation + PAIRS, i < PAIRS)
        turned_a, turned_b = a * cos - b * sin, b * cos + a * sin
        a = tl.where(i < PAIRS, turned_a, a) if IS_PARTIAL else turned_a
        b = tl.where(i < PAIRS, turned_b, b) if IS_PARTIAL else turned_b
    if query_scales is not None:
        factor = tl.where(is_query, tl.load(query_scales + position), 1.0)
        a, b = a * factor, b * factor
    first, second = tl.where(is_value, first, a), tl.where(is_value, second, b)

    tl.debug_barrier()  # in a small tile, several threads load what one is about to overwrite
    tl.store(source, first, present & is_query)
    tl.store(source + apart, second, present & is_query)
    if KV_HEADS > 0:
        page = tl.load(pages + tl.load(tables + row) + position // PAGE_SIZE).to(tl.int64)
        slot = kv + page * page_stride + ((head - QUERY_HEADS) * PAGE_SIZE + position % PAGE_SIZE) * SIZE + place
        store(slot, first, present & (head >= QUERY_HEADS))
        store(slot + apart, second, present & (head >= QUERY_HEADS))
