"""Grows the log's Merkle tree by the clock (A12). No token waits for it, and its failure stops no request."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from tenure.engine.audit.errors import cause_of
from tenure.engine.audit.proving import LEAF_MS, NoteKey, Registrar, add_leaf, published_head
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.writing import Database
from tenure.gateway.threads import on_own_thread
from tenure.verify.notes import SignedNote

log = logging.getLogger(__name__)

_ENTERING_SECONDS = 0.5  # before each leaf. Only a backlog takes that long, as after an upgrade.


class TreeKeeper:
    def __init__(self, database: Database, digests: Digests, key: NoteKey) -> None:
        self.problem: str | None = None
        self.checkpoint: SignedNote | None = None  # the one that tenants are given, once it could be read
        self._database = database
        self._registrar = Registrar(database, digests)
        self._key = key
        self._size: int | None = None
        self._loop = asyncio.get_running_loop()
        self._published = asyncio.Event()
        self._growing, self._publishing = threading.Lock(), threading.Lock()

    async def next_checkpoint(self) -> None:
        await self._published.wait()

    async def run(self) -> None:
        while True:
            await asyncio.sleep((LEAF_MS - now_ms() % LEAF_MS + 1) / 1000)
            await on_own_thread(self.grow)

    def grow(self, *, even_if_early: bool = False) -> None:
        with self._growing:
            leaf = partial(self._add_leaf, now_ms(), even_if_early=even_if_early)
            failures = [_failure_of(self._enter), _failure_of(leaf), _failure_of(self.publish)]
            problem = next(filter(None, failures), self._registrar.problem)
            if problem and not self.problem:
                log.error("Some responses get no proof, since the log's tree cannot take them in: %s", problem)
            self.problem = problem

    def publish(self) -> None:
        """Reads again which checkpoint tenants are to be given. Any thread may call it."""
        with self._publishing:
            with self._database.write() as connection:  # only a write vouches that a standby has what was read
                checkpoint = published_head(connection, self._key)
            self.checkpoint = checkpoint
        self._loop.call_soon_threadsafe(self._wake)

    def _enter(self) -> None:
        deadline = time.monotonic() + _ENTERING_SECONDS
        for _ in self._registrar.round():
            if time.monotonic() > deadline:
                break

    def _add_leaf(self, now: int, *, even_if_early: bool) -> None:
        self._size = add_leaf(self._database, now, even_if_early=even_if_early, size_before=self._size)

    def _wake(self) -> None:
        self._published.set()
        self._published = asyncio.Event()


def _failure_of(step: Callable[[], None]) -> str | None:
    try:
        step()
    except Exception as error:  # an altered row can cause any, and none may end the server
        return cause_of(error) or repr(error)
    return None
