"""The kernels in plain torch: what the others are tested against, and the fallback where there is no compiler.

Their last bits are torch's own, and not those of docs/arithmetic.md. Torch chooses the order of a sum by the shape of
the whole tensor, so a batched product gives a row different bits in different company. Working on one row at a time is
slow, and keeps G8.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tenure.kernels import interface as op
from tenure.kernels import torch_logits
from tenure.kernels.bounds import require
from tenure.kernels.cpu.extension import IS_BUILT
from tenure.kernels.interface import Buffer, Draw, Op, Span
from tenure.kernels.memory import PageMemory
from tenure.kernels.page_list import PageList
from tenure.kernels.reference_operations import ReferenceRow, convolve, evaluate, pick, scan
from tenure.kernels.weights import Scaled, dense


class ReferenceKernels:
    name = "reference (plain torch)"
    instruction_set: str | None = None
    device = torch.device("cpu")
    dtypes: Sequence[torch.dtype] = torch.bfloat16, torch.float16, torch.float32
    memory = PageMemory
    penalise = staticmethod(torch_logits.penalise)
    logprobs = staticmethod(torch_logits.logprobs)

    @property
    def build(self) -> str:
        capability = torch.backends.cpu.get_cpu_capability()
        loader = "native" if IS_BUILT else "torch"
        return f"reference/torch-{torch.__version__}/{capability}/{torch.get_num_threads()}-threads/{loader}-loading"

    arithmetic = build  # torch orders each sum as it likes

    def arrange_lora(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return a, b

    def compile(self, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> "ReferenceProgram":
        return ReferenceProgram([_widened(step, Tensor) for step in ops], max_rows)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        return [_sample(row, draw) for row, draw in zip(logits, draws, strict=True)]


class ReferenceProgram:
    def __init__(self, ops: Sequence[Op], max_rows: int) -> None:
        self._ops, self._max_rows = ops, max_rows
        self._shown: dict[Buffer, Tensor] = {}
        self._tentative: dict[tuple[int, int, int], list[Tensor]] = {}  # by span, group and offset: each next state

    def memory_of(self, buffer: Buffer) -> Tensor:
        return self._shown.setdefault(buffer, torch.zeros(self._max_rows, buffer.width))

    def run(self, spans: Sequence[Span], pools: Sequence[Tensor], adapters: Tensor | None = None) -> Tensor:
        rows = [
            ReferenceRow(
                token=token,
                position=span.start + i,
                tables=tables,
                picked=len(span.tokens) - i <= span.outputs,
                span=number,
                is_tentative=len(span.tokens) - i <= span.tentative,
                values={},
                whole=span,
                adapter=_adapter_pages(span, adapters),
            )
            for number, span in enumerate(spans)
            for tables in [list(map(PageList.of, span.tables))]
            for i, token in enumerate(span.tokens)
        ]
        self._tentative.clear()
        for number, row in enumerate(rows):
            row.values.update({buffer: memory[number].clone() for buffer, memory in self._shown.items()})
        for stored in self._ops:
            step = _widened(stored, Scaled)  # only now, so that quantised weights stay small
            if isinstance(step, op.Pick):
                before, rows = rows, [row for row in rows if row.picked]
            for number, row in enumerate(rows):
                if isinstance(step, op.Convolve | op.Scan):
                    result = self._recur(step, row, pools)
                elif isinstance(step, op.Pick):
                    result = pick(step, row, before)
                else:
                    result = evaluate(step, row, pools)
                row.values[step.out] = result.to(step.out.dtype).float()
                if step.out in self._shown:
                    self._shown[step.out][number] = row.values[step.out]
        return torch.stack([row.values[step.out] for row in rows]) if rows else torch.empty(0, step.out.width)

    def settle(self, spans: Sequence[Span], kept: Sequence[int], pools: Sequence[Tensor]) -> None:
        for (span, group, offset), states in self._tentative.items():
            if kept[span]:
                state = states[kept[span] - 1]
                pools[group][spans[span].tables[group][0], 0, offset : offset + len(state)] = state

    def _recur(self, step: op.Convolve | op.Scan, row: ReferenceRow, pools: Sequence[Tensor]) -> Tensor:
        stored = pools[step.group][row.tables[step.group][0], 0, step.offset :]
        tentative = self._tentative.setdefault((row.span, step.group, step.offset), [])
        before = tentative[-1] if tentative else stored
        result, after = convolve(step, row, before) if isinstance(step, op.Convolve) else scan(step, row, before)
        if row.is_tentative:
            tentative.append(after)
        else:
            stored[: len(after)] = after
        return result


def _adapter_pages(span: Span, pool: Tensor | None) -> list[Tensor]:
    pages = [pool[page, 0] for page in span.adapter if pool is not None and 0 <= page < len(pool)]
    require(len(pages) == len(span.adapter), "an adapter's page is outside the pool")
    return pages


def _widened(step: Op, kind: type) -> Op:
    """With its matrices of that kind in float32. Experts are widened one by one, as they are chosen."""
    if not isinstance(step, op.Product | op.GatedProduct | op.HeadProduct):
        return step
    fields: dict[str, Any] = step._asdict()
    matrices = [name for name in ("weight", "gate", "up") if type(fields.get(name)) is kind]
    wide: dict[str, Any] = {name: dense(fields[name]).float() for name in matrices}
    return step._replace(**wide)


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
