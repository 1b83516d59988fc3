"""The operations that keep a state: a short convolution, and the scan of the gated delta rule and of Mamba-2.

Prefill, decode and settling are one compiled kernel, in which each token has the same arithmetic wherever it lies in
its span (G8). Each part of a state is read and written by one program, which is given the whole span.

`states` is the pool, as [pages, width], from the operation's offset on. Without `writes`, only the states change.
"""

import triton
import triton.language as tl
from torch import Tensor

from tenure.kernels.gpu.activations import activated, clamped
from tenure.kernels.gpu.arithmetic import EXACT
from tenure.kernels.gpu.batch import Batch
from tenure.kernels.shapes import Activation, Recurrence

MAX_KEY_SIZE = 256
_CHANNELS, _TOKENS, _MOST_LANES = 512, 4, 128  # of a convolution's tile, and how many programs share a span's tiles
_COLUMNS = 8  # values of a head's state that one warp keeps in its registers.


def convolve(
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    x: Tensor,
    states: Tensor,
    batch: Batch,
    group: int,
    out: Tensor,
    *,
    writes: bool = True,
) -> None:
    taps, width = weight.shape
    tokens = max(_TOKENS, triton.next_power_of_2(taps))
    lanes = min(_MOST_LANES, triton.cdiv(len(x), batch.span_count * tokens))
    _convolve[triton.cdiv(width, _CHANNELS), batch.span_count, lanes](
        *(x, weight, bias, states, out, batch.span_edges, batch.settled, batch.tables[group], batch.pages, int(writes)),
        *(x.stride(0), states.stride(0), out.stride(0), width, taps, *activation, tokens, _CHANNELS),
        **EXACT,
    )


def scan(
    shape: Recurrence,
    constants: Tensor,
    scale: float,
    step_limits: tuple[float, float],
    x: Tensor,
    gates: Tensor,
    states: Tensor,
    batch: Batch,
    group: int,
    out: Tensor,
    *,
    writes: bool = True,
) -> None:
    _scan[shape.heads * triton.cdiv(shape.value_size, _COLUMNS), batch.span_count](
        *(x, gates, constants, states, out, batch.span_edges, batch.settled, batch.tables[group], batch.pages),
        *(int(writes), float(scale), *map(float, step_limits), x.stride(0), gates.stride(0), states.stride(0)),
        *(out.stride(0), *shape, triton.next_power_of_2(shape.key_size), _COLUMNS),
        num_warps=1,
        num_stages=1,
        **EXACT,
    )


@triton.jit
def _span(span_edges, settled_counts, writes):
    """This program's first row, how many tokens it goes through, and how many of them the state takes in."""
    span = tl.program_id(1)
    first, settled = tl.load(span_edges + span), tl.load(settled_counts + span)
    return first.to(tl.int64), tl.where(writes != 0, tl.load(span_edges + span + 1) - first, settled), settled


@triton.jit
def _inputs(x, tail, token, present, x_stride, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    """A token before the span's first has a negative number, and lies in the tail."""
    own = tl.load(x + token.to(tl.int64) * x_stride, present & (token >= 0), other=0.0)
    return tl.where(token < 0, tl.load(tail + (token + TAPS - 1) * WIDTH, present & (token < 0), other=0.0), own)


@triton.jit(do_not_specialize=["writes"])
def _convolve(
    x, weight, bias, states, out, span_edges, settled_counts, tables, pages, writes, x_stride, page_stride, out_stride,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr,
    TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Only a span's first tile reaches back into the tail, so the program that has that tile also renews the tail."""
    first, count, settled = _span(span_edges, settled_counts, writes)
    if tl.program_id(2) * TOKENS >= count:
        return
    t, i = tl.arange(0, TOKENS)[:, None], tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    inputs = x + first * x_stride + i
    tail = states + tl.load(pages + tl.load(tables + first)).to(tl.int64) * page_stride + i

    for start in range(tl.program_id(2) * TOKENS, count * writes, tl.num_programs(2) * TOKENS):
        token = start + t
        present, sums = (token < count) & (i < WIDTH), tl.zeros((TOKENS, CHANNELS), tl.float32)
        if bias is not None:
            sums += tl.load(bias + i, i < WIDTH)
        for tap in tl.static_range(TAPS):
            earlier = _inputs(inputs, tail, token + tap + 1 - TAPS, present, x_stride, WIDTH, TAPS)
            sums += tl.load(weight + tap * WIDTH + i, i < WIDTH) * earlier
        tl.store(out + (first + token) * out_stride + i, activated(sums, FUNCTION, LIMIT, SLOPE), present)

    if tl.program_id(2) == 0:
        kept = (t < TAPS - 1) & (i < WIDTH)
        newest = _inputs(inputs, tail, settled + t + 1 - TAPS, kept, x_stride, WIDTH, TAPS)
        tl.debug_barrier()  # other threads may still be reading the old tail
        tl.store(tail + t * WIDTH, newest, kept)


@triton.jit
def _softplus(x):
    return tl.where(x > 0, x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def _of_length_one(x):
    return x * tl.rsqrt(tl.sum(x * x, 0, keep_dims=True) + 1e-6)


@triton.jit(do_not_specialize=["writes"])
def _scan(
    x, gates, constants, states, out, span_edges, settled_counts, tables, pages,
    writes, scale, least_step, most_step, x_stride, gates_stride, page_stride, out_stride,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, DELTA_RULE: tl.constexpr,
    PADDED_KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A state is [heads, values, keys]. Each program has a few values, and a warp's threads divide the keys."""
    first, count, settled = _span(span_edges, settled_counts, writes)
    if count == 0:
        return
    BLOCKS: tl.constexpr = (VALUES + COLUMNS - 1) // COLUMNS
    head, k = tl.program_id(0) // BLOCKS, tl.arange(0, PADDED_KEYS)[:, None]
    column = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_key, is_value = k < KEYS, column < VALUES
    page = tl.load(pages + tl.load(tables + first)).to(tl.int64)
    stored = states + page * page_stride + (head * VALUES + column) * KEYS + k
    state = tl.load(stored, is_key & is_value, other=0.0)
    rate, bias = tl.load(constants + head), tl.load(constants + HEADS + head)
    skip = tl.load(constants + 2 * HEADS + head)

    queries = head // (HEADS // KEY_HEADS) * KEYS + k
    keys, values = queries + KEY_HEADS * KEYS, 2 * KEY_HEADS * KEYS + head * VALUES + column
    second_gate = HEADS if DELTA_RULE else 0
    x, gates, out = x + first * x_stride, gates + first * gates_stride + head, out + first * out_stride + head * VALUES
    query, key = tl.load(x + queries, is_key, other=0.0), tl.load(x + keys, is_key, other=0.0)
    value, gate, strength = tl.load(x + values, is_value, other=0.0), tl.load(gates), tl.load(gates + second_gate)

    for token in range(count):
        # The next token is loaded while this one is worked on. The last one is loaded twice.
        ahead = tl.where(token + 1 < count, 1, 0)
        x, gates = x + ahead * x_stride, gates + ahead * gates_stride
        next_query, next_key = tl.load(x + queries, is_key, other=0.0), tl.load(x + keys, is_key, other=0.0)
        next_value = tl.load(x + values, is_value, other=0.0)
        next_gate, next_strength = tl.load(gates), tl.load(gates + second_gate)

        step = clamped(_softplus(gate + bias), least_step, most_step)
        state *= tl.exp(-rate * step)
        if DELTA_RULE:
            query, key = _of_length_one(query), _of_length_one(key)
            change = (value - tl.sum(key * state, 0, keep_dims=True)) * tl.sigmoid(strength)
        else:
            change = value * step
        state += key * change
        result = tl.sum(query * scale * state, 0, keep_dims=True) + skip * value
        tl.store(out + column, result, column < VALUES * writes)
        if token + 1 == settled:
            tl.debug_barrier()  # in a small tile, several threads load what one is about to overwrite
            tl.store(stored, state, is_key & is_value)
        out += out_stride
        query, key, value, gate, strength = next_query, next_key, next_value, next_gate, next_strength
