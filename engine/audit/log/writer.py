"""Writes one process's chain, in grouped commits beside the model (A3, A4)."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.audit.errors import Fenced, LogUnavailable, cause_of
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.store import read_head, write_link
from tenure.engine.audit.records.chain import extend
from tenure.engine.audit.records.facts import Fact, Head, PageFact, Record
from tenure.engine.audit.times.clock import now_ms

log = logging.getLogger(__name__)

# How long records are gathered into one commit when nobody is waiting for them. A commit costs far more than a record,
# so page events wait longer, until a record of any other kind joins them.
_LINGER_SECONDS, _PAGES_LINGER_ROUNDS = 0.05, 6
_STALL_SECONDS = 2.0  # a commit that takes this long counts as failing, even before it reports an error
_RETRY_SECONDS = 0.2
_MOST_LINK_RECORDS = 5_000
_ID_BITS = 36


class _RolledBack(Exception):
    pass


class LogWriter:
    def __init__(self, database: Database, head: Head, capacity: int = 100_000) -> None:
        self._database = database
        self._capacity = capacity
        self._buffer: list[Record] = []
        self._appended: list[float] = []  # when each buffered record was appended, by the monotonic clock
        self._ids = itertools.count(head.chain << _ID_BITS)
        self._filled, self._wanted, self._changed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.head = head  # every record up to this head is durable
        self.problem: str | None = None

    @property
    def last_seq(self) -> int:
        return self.head.seq + len(self._buffer)

    @property
    def lag_seconds(self) -> float:
        return time.monotonic() - self._appended[0] if self._appended else 0

    @property
    def full(self) -> bool:
        """Workers plan no steps while this is true. Steps under way are still recorded, which adds a bounded amount."""
        return len(self._buffer) >= self._capacity

    @property
    def accepting(self) -> bool:
        """New requests stop well before the buffer is full, so they cannot crowd out running ones."""
        return self.problem is None and len(self._buffer) < self._capacity // 2

    def mint_id(self) -> int:
        """Returns an id for a request or a transfer that no chain has used or will use."""
        return next(self._ids)

    def append(self, fact: Fact) -> int:
        seq = self.last_seq + 1
        self._buffer.append(Record(seq, now_ms(), fact))
        self._appended.append(time.monotonic())
        self._filled.set()
        return seq

    async def durable(self, seq: int) -> None:
        """Returns once record `seq` is committed and the log is working, however long that takes."""
        await self._until(lambda: self.head.seq >= seq and self.problem is None)

    async def durable_or_fail(self, seq: int) -> None:
        await self._until(lambda: self.head.seq >= seq or self.problem is not None)
        if self.head.seq < seq:
            raise LogUnavailable(self.problem)

    async def settled(self) -> None:
        """Returns once all that has been appended is committed, or the log is failing."""
        with suppress(LogUnavailable):
            await self.durable_or_fail(self.last_seq)

    async def room(self) -> None:
        await self._until(lambda: not self.full)

    async def run(self) -> None:
        thread = ThreadPoolExecutor(1, thread_name_prefix="audit-log")
        try:
            while True:
                await self._filled.wait()
                await self._linger()
                records = self._buffer[:_MOST_LINK_RECORDS]
                self.head = await self._commit_until_done(thread, records)
                del self._buffer[: len(records)], self._appended[: len(records)]
                if len(self._buffer) < _MOST_LINK_RECORDS:
                    self._wanted.clear()
                if not self._buffer:
                    self._filled.clear()
                self._report(None)
        finally:
            thread.shutdown(wait=False)

    async def _linger(self) -> None:
        for _ in range(_PAGES_LINGER_ROUNDS):
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    await self._wanted.wait()
            is_large = len(self._buffer) >= _MOST_LINK_RECORDS
            if self._wanted.is_set() or is_large or any(type(record.fact) is not PageFact for record in self._buffer):
                return

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._wanted.set()
            await self._changed.wait()

    async def _commit_until_done(self, thread: ThreadPoolExecutor, records: Sequence[Record]) -> Head:
        loop = asyncio.get_running_loop()
        stall = loop.call_later(_STALL_SECONDS, lambda: self._report(self.problem or "the database is locked or slow"))
        try:
            while True:
                try:
                    return await loop.run_in_executor(thread, self._commit, records)
                except (SQLAlchemyError, _RolledBack) as error:
                    self._report(cause_of(error))
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            stall.cancel()

    def _commit(self, records: Sequence[Record]) -> Head:
        """Reads the stored head first: a failed commit may have succeeded, and a database may have lost a commit.

        That read must be in a `write`, because no standby may have the rows that it finds until that has ended.
        """
        with self._database.write() as connection:
            stored = read_head(connection, self.head.chain)
            if stored == self.head:
                return write_link(connection, self.head, records)
        if stored == extend(self.head, records):
            return stored
        if stored.seq < self.head.seq:
            raise _RolledBack(
                f"it has lost records {stored.seq + 1} to {self.head.seq}, which this server had committed"
            )
        raise Fenced(f"Chain {stored.chain} of the audit log was closed or changed by another process.")

    def _report(self, problem: str | None) -> None:
        if problem != self.problem:
            if problem:
                log.error("Cannot write the audit log to %s: %s. Output is held.", self._database, problem)
            else:
                log.warning("The audit log can be written again.")
        self.problem = problem
        self._changed.set()
        self._changed.clear()
