"""Grows the log's Merkle tree by the clock (A12). No request waits for it, and its failure stops none."""

import asyncio
import logging
import time

from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.audit.errors import DamagedTree, cause_of
from tenure.engine.audit.proving import LEAF_MS, add_leaf, enter_responses
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.writing import Database
from tenure.gateway.threads import on_own_thread

log = logging.getLogger(__name__)

_ENTERING_SECONDS = 0.5  # before each leaf. Only a backlog takes that long, as after an upgrade.


class TreeKeeper:
    def __init__(self, database: Database, digests: Digests) -> None:
        self.problem: str | None = None
        self._database = database
        self._digests = digests
        self._grown = asyncio.Event()

    async def next_leaf(self) -> None:
        await self._grown.wait()

    async def run(self) -> None:
        while True:
            await asyncio.sleep((LEAF_MS - now_ms() % LEAF_MS + 1) / 1000)
            await on_own_thread(self.grow)
            self._grown.set()
            self._grown.clear()

    def grow(self, *, even_if_early: bool = False) -> None:
        now, deadline = now_ms(), time.monotonic() + _ENTERING_SECONDS
        try:
            while enter_responses(self._database, self._digests) and time.monotonic() < deadline:
                pass
            add_leaf(self._database, now, even_if_early=even_if_early)
        except (SQLAlchemyError, OSError, DamagedTree) as error:
            if not self.problem:
                log.error("The log's tree cannot grow, so new responses get no proof: %s", cause_of(error))
            self.problem = cause_of(error)
        else:
            self.problem = None
