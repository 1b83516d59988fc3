"""A mixture of experts: choosing them, listing each one's choices, their two products, and adding up the results.

Only the listing looks at more than one row, and it decides only which rows share a tile (G8).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenure.kernels.gpu.arithmetic import EXACT
from tenure.kernels.gpu.product import ExpertLists, Weight, multiply
from tenure.kernels.ranks import Ranks
from tenure.kernels.shapes import Activation, Routing

_BLOCK = 1024


class ExpertWeights(NamedTuple):
    """One layer's, on the device. The fields are those of `Experts`."""

    bias: Tensor | None
    scales: Tensor | None
    activation: Activation
    gate: Weight
    up: Weight | None
    down: Weight
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class ExpertBuffers:
    """Owns the memory between the steps, which all layers of one shape share."""

    def __init__(self, routing: Routing, inner: int, ranks: Ranks, x: Tensor, out: Tensor) -> None:
        self._routing, self._ranks = routing, ranks
        choices = len(x) * routing.chosen
        self._expert_of, self._weight_of = x.new_zeros(choices, dtype=torch.int32), out.new_zeros(choices)
        self._lists = self._expert_of.new_zeros(routing.experts, len(x))
        self._counts = self._expert_of.new_zeros(routing.experts)
        self._gated, self._results = x.new_zeros(choices, inner), out.new_zeros(choices, out.shape[1])
        self._own = self._gated if ranks.count == 1 else x.new_zeros(choices, len(ranks.part(inner)))

    def mix(self, x: Tensor, logits: Tensor, weights: ExpertWeights, out: Tensor, *, add: bool) -> None:
        routing, (rows, width) = self._routing, out.shape
        choices, lists = rows * routing.chosen, ExpertLists(self._lists, self._counts, rows)
        _route[rows,](
            *(logits, weights.bias, weights.scales, self._expert_of, self._weight_of),
            *(float(routing.scale), float(routing.epsilon), logits.stride(0)),
            *(routing.experts, routing.chosen, routing.groups, routing.chosen_groups),
            *(routing.scoring == "sigmoid", routing.normalise, triton.next_power_of_2(routing.experts)),
            num_warps=1,
            **EXACT,
        )
        _list_choices[routing.experts,](
            self._expert_of, self._lists, self._counts, choices, self._lists.stride(0), _BLOCK
        )
        multiply(
            *(x, weights.gate, self._own[:choices]),
            bias=weights.gate_bias,
            activation=weights.activation,
            up=weights.up,
            up_bias=None if weights.up is None else weights.up_bias,
            lists=lists,
        )
        if self._ranks.count > 1:
            self._ranks.gather(self._own[:choices], self._gated[:choices])
        multiply(self._gated[:choices], weights.down, self._results[:choices], bias=weights.down_bias, lists=lists)
        _add_results[rows, triton.cdiv(width, _BLOCK)](
            self._results, self._weight_of, out, width, out.stride(0), routing.chosen, add, _BLOCK, **EXACT
        )


@triton.jit
def _best(ranks, allowed, i):
    """The highest rank that is allowed, and its index, or the lowest index if several tie."""
    peak = tl.max(tl.where(allowed, ranks, float("-inf")))
    return peak, tl.min(tl.where(allowed & (ranks == peak), i, 1 << 30))


@triton.jit
def _without_nan(ranks):
    """A NaN equals nothing, so `_best` would give an index that no expert has."""
    return tl.where(ranks == ranks, ranks, float("-inf"))


@triton.jit
def _route(
    logits, bias, scales, expert_of, weight_of, scale, epsilon, logits_stride,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALISE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    exists = i < EXPERTS
    ranks = tl.load(logits + row * logits_stride + i, exists, other=float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(ranks)
        ranks = scores
    else:
        scores = tl.exp(ranks - tl.max(ranks))
        scores = scores / tl.sum(scores)
    if bias is not None:
        ranks += tl.load(bias + i, exists, other=0.0)
    ranks, allowed = _without_nan(ranks), exists

    if CHOSEN_GROUPS < GROUPS:
        group, totals = i // (EXPERTS // GROUPS), tl.zeros((PADDED,), tl.float32)
        for number in range(GROUPS):
            highest, index = _best(ranks, group == number, i)
            second, _ = _best(ranks, (group == number) & (i != index), i)
            totals = tl.where(group == number, highest + second, totals)
        totals, allowed = _without_nan(totals), i < 0
        for _number in range(CHOSEN_GROUPS):
            _, index = _best(totals, exists & ~allowed, i)
            allowed |= group == index // (EXPERTS // GROUPS)

    rank_of = tl.full((PADDED,), CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        _, index = _best(ranks, allowed & (rank_of == CHOSEN), i)
        rank_of = tl.where(i == index, rank, rank_of)
    chosen = rank_of < CHOSEN
    if NORMALISE:
        scores = scores / (tl.sum(tl.where(chosen, scores, 0.0)) + epsilon)
    if scales is not None:
        scores *= tl.load(scales + i, exists)
    tl.store(expert_of + row * CHOSEN + rank_of, i, chosen)
    tl.store(weight_of + row * CHOSEN + rank_of, scores * scale, chosen)


@triton.jit(do_not_specialize=["choices"])
def _list_choices(expert_of, lists, counts, choices, list_stride, BLOCK: tl.constexpr):
    expert, count = tl.program_id(0), tl.zeros((), tl.int32)
    for start in range(0, choices, BLOCK):
        choice = start + tl.arange(0, BLOCK)
        own = (tl.load(expert_of + choice, choice < choices, other=-1) == expert).to(tl.int32)
        tl.store(lists + expert * list_stride + count + tl.cumsum(own) - 1, choice, own == 1)
        count += tl.sum(own)
    tl.store(counts + expert, count)


@triton.jit
def _add_results(
    results, weight_of, out, width, out_stride, CHOSEN: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr
):
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in range(CHOSEN):
        choice = row * CHOSEN + rank
        total += tl.load(weight_of + choice) * tl.load(results + choice * width + i, i < width, other=0.0)
    targets = out + row * out_stride + i
    if ADD:
        total += tl.load(targets, i < width)
    tl.store(targets, total, i < width)
