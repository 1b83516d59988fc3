"""The kernels in plain torch: the definition of right, and the fallback where there is no compiler.

Torch chooses the order of a sum by the shape of the whole tensor, so a batched product gives a row
different bits in different company. Working on one row at a time is slow, and keeps G8.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from tenure.kernels.interface import (
    Attend,
    Buffer,
    Draw,
    Embed,
    GatedProduct,
    Op,
    Pick,
    Product,
    RmsNorm,
    Span,
    StoreKv,
)
from tenure.kernels.memory import PageMemory


class ReferenceKernels:
    name = "reference (plain torch)"
    device, dtypes = torch.device("cpu"), (torch.bfloat16, torch.float16, torch.float32)
    memory = PageMemory

    @property
    def build(self) -> str:
        capability = torch.backends.cpu.get_cpu_capability()
        return f"reference/torch-{torch.__version__}/{capability}/{torch.get_num_threads()}-threads"

    def compile(self, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> "ReferenceProgram":
        return ReferenceProgram([_with_float32_weights(op) for op in ops])

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        return [_sample(row, draw) for row, draw in zip(logits, draws, strict=True)]


class _Row(NamedTuple):
    token: int
    position: int
    pages: Sequence[int]
    picked: bool
    values: dict[Buffer, Tensor]


class ReferenceProgram:
    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops = ops

    def run(self, spans: Sequence[Span], kv: Tensor) -> Tensor:
        rows = [
            _Row(token, span.start + i, span.pages, len(span.tokens) - i <= span.outputs, {})
            for span in spans
            for i, token in enumerate(span.tokens)
        ]
        for op in self._ops:
            if isinstance(op, Pick):
                rows = [row for row in rows if row.picked]
            out = op.qkv if isinstance(op, StoreKv) else op.out
            for row in rows:
                row.values[out] = _evaluate(op, row, kv).to(out.dtype).float()
        return torch.stack([row.values[out] for row in rows]) if rows else torch.empty(0, out.width)


def _with_float32_weights(op: Op) -> Op:
    match op:
        case Product():
            return op._replace(weight=op.weight.float())
        case GatedProduct():
            return op._replace(gate=op.gate.float(), up=op.up.float())
    return op


def _evaluate(op: Op, row: _Row, kv: Tensor) -> Tensor:
    match op:
        case Embed(table):
            return table[row.token]
        case RmsNorm(x, weight, epsilon):
            return _normalised(row.values[x], weight, epsilon)
        case Product(x, weight, out, add, bias):
            product = weight @ row.values[x] + (0 if bias is None else bias)
            return row.values[out] + product if add else product
        case GatedProduct(x, gate, up):
            return silu(gate @ row.values[x]) * (up @ row.values[x])
        case StoreKv():
            return _store_kv(op, row, kv)
        case Attend():
            return _attend(op, row, kv)
        case Pick(x):
            return row.values[x]


def _normalised(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def _store_kv(op: StoreKv, row: _Row, kv: Tensor) -> Tensor:
    heads = op.heads
    turning, values = row.values[op.qkv].view(-1, heads.size).split([heads.query + heads.kv, heads.kv])
    if op.norms is not None:
        turning = _normalised(turning, op.norms[[0] * heads.query + [1] * heads.kv], op.epsilon)
    cos, sin = op.rotations[row.position]
    first, second = turning.chunk(2, dim=1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=1)

    index, slot = divmod(row.position, kv.shape[4])
    kv[row.pages[index], op.layer, :, :, slot] = torch.stack([turned[heads.query :], values]).to(kv.dtype)
    return torch.cat([turned, values]).flatten()


def _attend(op: Attend, row: _Row, kv: Tensor) -> Tensor:
    heads, page_size = op.heads, kv.shape[4]
    queries = row.values[op.qkv][: heads.query * heads.size].view(heads.kv, -1, heads.size)

    positions = torch.arange(row.position + 1)
    pages = torch.tensor(row.pages)[positions // page_size]
    slots = kv[pages, op.layer, :, :, positions % page_size].float()  # [positions, 2, kv heads, head size]
    keys, values = slots.permute(1, 2, 0, 3)
    return torch.flatten(torch.softmax(queries @ keys.mT * heads.size**-0.5, dim=-1) @ values)


def _sample(logits: Tensor, draw: Draw) -> int | None:
    if not logits.max().isfinite():
        return None
    if draw.temperature == 0:
        return int(logits.argmax())

    weights = ((logits.double() - logits.max()) / draw.temperature).exp()
    if 0 < draw.top_k < len(weights):
        weights[weights < weights.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ranked = weights.sort(descending=True).values
        mass = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(mass, draw.top_p * mass[-1])]] = 0
    weights[weights < draw.min_p] = 0

    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, draw.uniform * mass[-1], right=True))
