"""A pool and a program that are split over a group, and look to the executor like those of a lone rank.

A page leaves and arrives whole, as the very bytes that a lone rank would hold. So a transfer does not depend on how
many ranks its sender or its receiver has.
"""

import math
from collections.abc import Sequence
from typing import Any, SupportsBytes

import numpy as np
from torch import Tensor

from tenure.engine.ranks.group import RankGroup
from tenure.engine.ranks.rank import Account, Part, SentSpan, SentTable, checksum
from tenure.kernels.interface import Buffer, KvLayout, Program, Span
from tenure.kernels.page_list import PageList
from tenure.kernels.shapes import own_kv_heads


class SplitMemory:
    def __init__(
        self, group: RankGroup, key: int, kv: Tensor, pages: Sequence[int], page_size: int, layout: KvLayout
    ) -> None:
        """`kv` is the leader's part, and `pages` is the size of each rank's part as it was really allocated (G1)."""
        self.pages, self.page_size, self.kv = min(pages), page_size, kv[:]
        self._group, self._key = group, group.handle(self.kv, key).key
        self._planes, self._heads = math.prod(layout.planes) // layout.heads, layout.heads
        self._expected: list[list[int]] = []  # for each page that has arrived in this step, its parts' checksums

    def gather(self, page: int, slots: int) -> bytes:
        parts: list[Part] = self._group.ask("gather", self._key, page, slots, self._heads)
        distinct = [np.frombuffer(part.payload, np.uint8).reshape(self._planes, -1) for part in parts if part.payload]
        whole = np.concatenate(distinct, axis=1).tobytes()
        for rank, (part, own) in enumerate(zip(parts, self._parts(whole), strict=True)):
            if part.checksum != checksum(own):
                self._group.fail(f"rank {rank}'s part of page {page} differs from what would be sent (G3)")
        return whole

    def scatter(self, page: int, slots: int, payload: SupportsBytes) -> None:
        parts = self._parts(bytes(payload))
        self._expected.append(list(map(checksum, parts)))
        self._group.tell_each("scatter", [(self._key, page, slots, part) for part in parts])

    def zero(self, page: int) -> None:
        self._group.tell("zero", self._key, page)

    def is_zero(self, page: int) -> bool:
        return all(self._group.ask("is_zero", self._key, page))

    def finish(self) -> None:
        """Only after this does a page count as scrubbed (G5), or a transfer as written (G3)."""
        accounts: list[Account] = self._group.ask("finish", self._key)
        expected, self._expected = self._expected, []
        self._group.digests = [account.digest for account in accounts]
        self._group.require_agreement()
        for rank, account in enumerate(accounts):
            if account.written != [checksums[rank] for checksums in expected]:
                self._group.fail(f"rank {rank} does not hold its part of a page that arrived (G3)")

    def _parts(self, whole: bytes) -> list[bytes]:
        by_head, size = np.frombuffer(whole, np.uint8).reshape(self._planes, self._heads, -1), self._group.size
        owned = [own_kv_heads(self._heads, rank, size) for rank in range(size)]
        distinct = {heads: by_head[:, heads.start : heads.stop].tobytes() for heads in set(owned)}
        return [distinct[heads] for heads in owned]


class SplitProgram:
    def __init__(self, group: RankGroup, key: int, own: Program) -> None:
        self._group, self._key, self._own = group, group.handle(self, key).key, own

    def run(self, spans: Sequence[Span], pools: Sequence[Tensor], adapters: Tensor | None = None) -> Tensor:
        logits: Tensor = self._tell("run", spans, pools, None if adapters is None else self._group.handle(adapters).key)
        return logits

    def settle(self, spans: Sequence[Span], kept: Sequence[int], pools: Sequence[Tensor]) -> None:
        self._tell("settle", spans, pools, kept)

    def memory_of(self, buffer: Buffer) -> Tensor:
        return self._own.memory_of(buffer)

    def _tell(self, method: str, spans: Sequence[Span], pools: Sequence[Tensor], *more: object) -> Any:
        """The ranks keep each page table, so a step sends only its new entries."""
        tables = [list(map(PageList.of, span.tables[: len(pools)])) for span in spans]  # alive until the step is sent
        sent: list[SentSpan] = [
            (
                span.tokens,
                span.start,
                list(map(self._news_of, own)),
                span.outputs,
                span.tentative,
                span.adapter,
                span.second_text,
            )
            for span, own in zip(spans, tables, strict=True)
        ]
        return self._group.tell(method, self._key, [self._group.handle(kv).key for kv in pools], sent, *more)

    def _news_of(self, table: PageList) -> SentTable:
        handle = self._group.handle(table)
        new_pages, handle.sent = table[handle.sent :].tolist(), len(table)
        return handle.key, table.first, new_pages
