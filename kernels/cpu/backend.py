"""The native kernels behind the common interface."""

import functools
import struct
import sys
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

import tenure.kernels.cpu._native as native
from tenure.kernels.bounds import Bounds, require
from tenure.kernels.cpu.lora import adapters_of, arranged
from tenure.kernels.cpu.structs import NativeOp
from tenure.kernels.cpu.translation import CpuTranslator, RankExchange
from tenure.kernels.interface import Buffer, Draw, Logprobs, Op, Penalties, Span
from tenure.kernels.memory import PageMemory
from tenure.kernels.page_list import PageList

_DRAW = struct.Struct("dqddd")  # `struct draw` in program.h
_POOL = struct.Struct("Pq")  # `struct pool`
_LOGPROB = struct.Struct("if")  # and `struct logprob`


class CpuKernels:
    device = torch.device("cpu")
    dtypes: Sequence[torch.dtype] = torch.bfloat16, torch.float32
    memory = PageMemory
    arithmetic = "1"  # the version of docs/arithmetic.md

    def __init__(self, instruction_set: str, threads: int) -> None:
        self._machine = native.start(instruction_set, threads)
        self.instruction_set: str | None = instruction_set
        self.name = f"native ({instruction_set}, {threads} thread{'s' * (threads > 1)})"
        self.build = f"native/{instruction_set}/{xxhash.xxh3_64_hexdigest(Path(native.__file__).read_bytes())}"

    def arrange_lora(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return arranged(a, b)

    def compile(self, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> "CpuProgram":
        return CpuProgram(self._machine, ops, dtype, max_rows)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        rows, width = logits.shape
        require(
            rows == len(draws) and logits.dtype == torch.float32 and logits.stride(1) == 1,
            "sampling needs one dense float32 row for each draw",
        )
        packed = b"".join([_DRAW.pack(*draw) for draw in draws])
        return native.sample(self._machine, logits.data_ptr(), logits.stride(0), width, packed)

    def penalise(self, logits: Tensor, penalties: Penalties) -> None:
        repetition, frequency, presence, seen, counts, biased, biases = penalties
        kinds = seen.typecode + counts.typecode + biased.typecode + biases.typecode
        require((kinds, len(seen), len(biased)) == ("qqqd", len(counts), len(biases)), "the penalties' lists differ")
        lists = seen.buffer_info()[0], *counts.buffer_info(), biased.buffer_info()[0], *biases.buffer_info()
        native.penalise(*_row(logits), repetition, frequency, presence, *lists)

    def logprobs(self, logits: Tensor, token: int, count: int) -> Logprobs:
        address, width = _row(logits)
        require(0 <= token < width and count >= 0, "a token is not among the logits")
        (_, chosen), *best = _LOGPROB.iter_unpack(
            native.logprobs(self._machine, address, width, token, min(count, width))
        )
        return Logprobs(chosen, tuple(best))


def _row(logits: Tensor) -> tuple[int, int]:
    require(logits.dtype == torch.float32 and logits.stride() == (1,), "logits must be one dense row of float32")
    return logits.data_ptr(), len(logits)


class _Stage(NamedTuple):
    """One call of the C kernels, and the exchange that follows it. A lone rank's whole step is one stage."""

    ops: bytes
    adapted_ops: bytes  # for a step in which some span has an adapter
    begins_after_pick: bool
    exchange: RankExchange | None = None
    ends_after_pick: bool = False


def _both_lists(ops: Sequence[NativeOp]) -> tuple[bytes, bytes]:
    return b"".join(bytes(one) for one in ops if one.kind != native.LORA), b"".join(map(bytes, ops))


class CpuProgram:
    def __init__(self, machine: object, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> None:
        require(dtype in CpuKernels.dtypes, f"the native kernels do not compute in {dtype}")
        self._machine = machine
        self._dtype = dtype
        self._bounds = Bounds(dtype, max_rows)
        self._translator = CpuTranslator(
            dtype,
            max_rows,
            multiplies_pairs=native.multiplies_pairs(machine),
            signed_weights=native.signed_weights(machine),
        )
        self._stages: list[_Stage] = []
        pending, began_after_pick = list[NativeOp](), False
        for op in ops:
            self._bounds.admit(op)
            for translated in self._translator.translate(op):
                if isinstance(translated, RankExchange):
                    self._stages.append(_Stage(*_both_lists(pending), began_after_pick, translated, self._bounds.picks))
                    pending, began_after_pick = [], self._bounds.picks
                else:
                    pending.append(translated)
            result = self.memory_of(op.out)
        if pending:
            self._stages.append(_Stage(*_both_lists(pending), began_after_pick))
        self._settling = b"".join(map(bytes, self._translator.settling))
        # The weights leave every cache cold, and slicing a tensor then takes a hundredth of a lone token's step.
        self._first_rows = functools.cache(lambda count: result[:count])

    def memory_of(self, buffer: Buffer) -> Tensor:
        return self._translator.memory_of(buffer)[:, : buffer.width]

    def run(self, spans: Sequence[Span], pools: Sequence[Tensor], adapters: Tensor | None = None) -> Tensor:
        self._bounds.check(spans, pools, adapters)
        step, rows, picked = self._laid_out(spans, pools)
        pages = adapters_of(spans, adapters)
        for stage in self._stages:
            native.run(self._machine, stage.adapted_ops if pages else stage.ops, stage.begins_after_pick, *step, pages)
            if stage.exchange:
                stage.exchange.make(picked if stage.ends_after_pick else rows)
        return self._first_rows(picked if self._bounds.picks else rows)

    def settle(self, spans: Sequence[Span], kept: Sequence[int], pools: Sequence[Tensor]) -> None:
        if self._settling and any(kept):
            rests = [span.rest(count) for span, count in zip(spans, kept, strict=True) if span.tentative]
            self._bounds.check(rests, pools)
            native.run(self._machine, self._settling, False, *self._laid_out(rests, pools)[0], b"")

    def _laid_out(
        self, spans: Sequence[Span], pools: Sequence[Tensor]
    ) -> tuple[tuple[bool, bytes, int, bytes, int], int, int]:
        """The step as the C kernels take it, and how many rows it has before the pick and after."""
        numbers, rows, picked = array("q"), 0, 0
        for tokens, start, own_tables, outputs, tentative, _, second_text in spans:
            tables = array("q")
            for table in map(PageList.of, own_tables[: len(pools)]):
                tables.extend((table.first, len(table.numbers)))  # `struct table` in program.h
                tables += table.numbers
            second = sys.maxsize if second_text is None else second_text
            numbers.extend((len(tokens), len(tables), start, outputs, tentative, second))  # `struct span` in module.c
            numbers.extend(tokens)
            numbers += tables
            rows, picked = rows + len(tokens), picked + outputs
        places = b"".join([_POOL.pack(kv.data_ptr(), kv.stride(0) * kv.itemsize) for kv in pools])
        return (self._dtype == torch.bfloat16, numbers.tobytes(), rows, places, pools[0].shape[-2]), rows, picked
