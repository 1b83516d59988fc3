"""What every rank does with its own part of the pages. It keeps a digest of what it really did (A2)."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsBytes

import xxhash
from torch import Tensor

from tenure.kernels.interface import Pages, Program, Span
from tenure.kernels.page_list import PageList
from tenure.kernels.shapes import is_first_to_hold

_ZERO, _SCATTER, _GATHER, _RUN, _SETTLE, _ADAPT = range(6)

# These are plain tuples, because hundreds are sent for each step.
SentTable = tuple[int, int, Sequence[int]]  # its key, its first index, and the pages that have not been sent yet
SentSpan = tuple[Sequence[int], int, Sequence[SentTable], int, int, Sequence[int], int | None]  # as in a Span


class Part(NamedTuple):
    """A rank's part of a page. A rank whose part is a copy of an earlier rank's gives only the checksum."""

    payload: bytes | None
    checksum: int


class Account(NamedTuple):
    """What a rank says at the end of a step."""

    digest: str  # of page numbers, positions and counts. It has no content in it, so it can be logged (A5).
    written: list[int]  # the checksum of each part that arrived, as the pool now holds it


class Rank:
    def __init__(self, number: int, count: int, seed: int) -> None:
        """`seed` is the group's secret, so that nobody can test a guess at the steps against a logged digest."""
        self.number, self.count = number, count
        self.held: dict[int, Any] = {}  # programs, pools and page tables, by the leader's keys
        self._digest = xxhash.xxh3_128(seed=seed)
        self._written: dict[int, list[SupportsBytes]] = {}

    def forget(self, keys: Sequence[int]) -> None:
        for key in keys:
            self.held.pop(key, None)

    def zero(self, pool: int, page: int) -> None:
        self._pool(pool).zero(page)
        self._did(_ZERO, pool, page)

    def is_zero(self, pool: int, page: int) -> bool:
        return self._pool(pool).is_zero(page)

    def scatter(self, pool: int, page: int, slots: int, part: bytes) -> None:
        self._pool(pool).scatter(page, slots, part)
        self._written.setdefault(pool, []).append(self._pool(pool).gather(page, slots))
        self._did(_SCATTER, pool, page, slots)

    def gather(self, pool: int, page: int, slots: int, heads: int) -> Part:
        payload = bytes(self._pool(pool).gather(page, slots))
        self._did(_GATHER, pool, page, slots)
        return Part(payload if is_first_to_hold(heads, self.number, self.count) else None, checksum(payload))

    def run(self, program: int, pools: Sequence[int], sent: Sequence[SentSpan], adapters: int | None) -> Tensor:
        spans, adapter_pool = self._spans(sent), None if adapters is None else self._pool(adapters).kv
        logits = self._program(program).run(spans, [self._pool(pool).kv for pool in pools], adapter_pool)
        self._did_spans(_RUN, program, pools, spans)  # a GPU works meanwhile
        for number, span in enumerate(spans):
            if span.adapter and adapters is not None:
                self._did(_ADAPT, adapters, number, len(span.adapter), *span.adapter)
        return logits

    def settle(self, program: int, pools: Sequence[int], sent: Sequence[SentSpan], kept: Sequence[int]) -> None:
        spans = self._spans(sent)
        self._program(program).settle(spans, kept, [self._pool(pool).kv for pool in pools])
        self._did_spans(_SETTLE, program, pools, spans)
        self._did(*kept)

    def finish(self, pool: int) -> Account:
        self._pool(pool).finish()
        return Account(self._digest.hexdigest(), [checksum(bytes(part)) for part in self._written.pop(pool, ())])

    def _spans(self, sent: Sequence[SentSpan]) -> list[Span]:
        return [
            Span(tokens, start, [self._table(*one) for one in tables], outputs, tentative, adapter, second_text)
            for tokens, start, tables, outputs, tentative, adapter, second_text in sent
        ]

    def _table(self, key: int, first: int, new_pages: Sequence[int]) -> PageList:
        if key not in self.held:
            self.held[key] = PageList(first=first)
        table: PageList = self.held[key]
        table.extend(new_pages)
        return table

    def _pool(self, key: int) -> Pages:
        pool: Pages = self.held[key]
        return pool

    def _program(self, key: int) -> Program:
        program: Program = self.held[key]
        return program

    def _did_spans(self, action: int, program: int, pools: Sequence[int], spans: Sequence[Span]) -> None:
        for span in spans:
            for pool, table in zip(pools, map(PageList.of, span.tables), strict=True):
                self._did(action, program, pool, span.start, len(span.tokens), span.tentative, table.first, len(table))
                self._digest.update(memoryview(table.numbers))

    def _did(self, *numbers: int) -> None:
        self._digest.update(memoryview(array("q", numbers)))


def checksum(part: bytes) -> int:
    return xxhash.xxh3_64_intdigest(part)
