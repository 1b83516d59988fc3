"""Chooses a token for each row, on the device and with no sort. Each program has one row.

A filter is a threshold on the weights. Positive floats are ordered like their bits, so it is found
four bits at a time.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenure.kernels.gpu.arithmetic import EXACT
from tenure.kernels.interface import Draw

_BLOCK = 4096


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
    rows, width = logits.shape
    numbers = [
        (d.temperature and min(max(1 / d.temperature, 1e-30), 1e30), d.top_k if d.top_k < width else 0, *d[2:])
        for d in draws
    ]
    settings = torch.tensor(numbers, dtype=torch.float32).to(logits.device)
    tokens = torch.empty(rows, dtype=torch.int32, device=logits.device)
    _sample[rows,](logits, settings, tokens, width, logits.stride(0), _BLOCK, num_warps=16, **EXACT)
    return [None if token < 0 else token for token in tokens.tolist()]


@triton.jit
def _weights(row, i, width, peak, coldness, least):
    weights = tl.exp((tl.load(row + i, i < width, other=float("-inf")) - peak) * coldness)
    return tl.where(weights >= least, weights, 0.0)


@triton.jit
def _total(row, width, peak, coldness, least, BLOCK: tl.constexpr):
    total = 0.0
    for start in range(0, width, BLOCK):
        total += tl.sum(_weights(row, start + tl.arange(0, BLOCK), width, peak, coldness, least))
    return total


@triton.jit
def _threshold(row, width, peak, coldness, least, wanted, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The greatest weight such that those which reach it have the `wanted` mass, or count."""
    bits, ONE = tl.zeros((), tl.int32), 0x3F800000
    for digit in range(8):
        candidates = tl.minimum(bits + (tl.arange(0, 16) << tl.maximum(26 - 4 * digit, 0)), ONE)
        sums = tl.zeros((16, BLOCK // 4), tl.float32)
        for start in range(0, width, BLOCK // 4):
            weights = _weights(row, start + tl.arange(0, BLOCK // 4), width, peak, coldness, least)[None, :]
            reach = weights.to(tl.int32, bitcast=True) >= candidates[:, None]
            sums += tl.where(reach, weights if BY_MASS else 1.0, 0.0)
        bits = tl.max(tl.where(tl.sum(sums, 1) >= wanted, candidates, bits))
    return tl.maximum(least, bits.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["logits"])  # layout decides a sum's order
def _sample(logits, settings, tokens, width, stride, BLOCK: tl.constexpr):
    row, own = logits + tl.program_id(0).to(tl.int64) * stride, settings + 5 * tl.program_id(0)
    coldness, top_k, top_p, min_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)

    peak, token = tl.full((), float("-inf"), tl.float32), tl.full((), -1, tl.int32)
    for start in range(0, width, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = tl.load(row + i, i < width, other=float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        highest = tl.max(x)
        token = tl.where(highest > peak, tl.min(tl.where(x == highest, i, width)), token)
        peak = tl.maximum(peak, highest)

    if tl.abs(peak) == float("inf"):
        token = tl.full((), -1, tl.int32)
    elif coldness > 0:
        least = tl.zeros((), tl.float32)
        if top_k > 0:
            least = _threshold(row, width, peak, coldness, least, top_k, False, BLOCK)
        if top_p < 1:
            mass = top_p * _total(row, width, peak, coldness, least, BLOCK)
            least = _threshold(row, width, peak, coldness, least, mass, True, BLOCK)
        least = tl.maximum(least, min_p)

        # The last token whose share begins at or before the target. Whatever the rounding, it passed the filters.
        target, before = tl.load(own + 4) * _total(row, width, peak, coldness, least, BLOCK), 0.0
        for start in range(0, width, BLOCK):
            i = start + tl.arange(0, BLOCK)
            weights = _weights(row, i, width, peak, coldness, least)
            last = tl.max(tl.where((weights > 0) & (before + (tl.cumsum(weights, 0) - weights) <= target), i, -1))
            token = tl.where(last >= 0, last, token)
            before += tl.sum(weights)
    tl.store(tokens + tl.program_id(0), token)
