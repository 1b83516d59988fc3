"""Offers each new head of the log's tree to its witnesses, and publishes it with their cosignatures (A12).

No request waits for this. A head waits briefly for the witnesses that were prompt last time, and for no other.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from tenure.engine.audit import proving
from tenure.engine.audit.custody import Home
from tenure.engine.audit.errors import cause_of
from tenure.engine.audit.proving import LogTree, NoteKey
from tenure.engine.audit.records.witnesses import Witness
from tenure.engine.audit.times.clock import iso
from tenure.gateway.threads import on_own_thread
from tenure.gateway.watchdog.submitter import PROMPT_SECONDS, Submitter
from tenure.gateway.watchdog.tree_keeper import TreeKeeper
from tenure.verify.notes import SignedNote

log = logging.getLogger(__name__)

_PARTING_SECONDS = 1.0  # for the last leaf, which delays the server's stop


class Witnessing:
    def __init__(self, witnesses: Sequence[Witness], home: Home, key: NoteKey, keeper: TreeKeeper) -> None:
        self.is_forked = False  # the log has proof of another history under its present key
        self._database = home.database
        self._key = key
        self._keeper = keeper
        self._submitters = [Submitter(witness, home, key) for witness in witnesses]
        self._offers: dict[Submitter, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()

    def status(self) -> list[dict[str, Any]]:
        return [
            {
                "name": each.witness.name,
                "size": each.size,
                "cosigned_at": each.cosigned_at and iso(1000 * each.cosigned_at),
                "problem": each.problem,
            }
            for each in self._submitters
        ]

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """From here on, a new head is published only once it has been offered."""
        with self._reporting():
            with proving.cosigning(self._database) as connection:
                if self._submitters:
                    proving.publish(connection, self._key, size=0)
                else:
                    proving.stop_waiting_for_witnesses(connection)
            self._look_for_fork()
            self._keeper.publish()
        async with AsyncExitStack() as stack:
            for submitter in self._submitters:
                await stack.enter_async_context(submitter.client)
            try:
                yield
            finally:
                await self._end_offers()

    async def run(self) -> None:
        while self._submitters:
            await self.offer()
            await self._keeper.next_checkpoint()

    async def offer_last_leaf(self) -> None:
        if self._submitters:
            await self._end_offers()
            for submitter in self._submitters:
                submitter.is_prompt = True  # even one that was down is waited for, as there is no next time
            await self.offer(is_last=True)

    async def offer(self, *, is_last: bool = False) -> None:
        """Offers the newest head to each witness that is not busy with an older one, and then publishes it."""
        async with self._turn:
            with self._reporting():
                size = await on_own_thread(self._durable_size)
                await self._collect(size, _PARTING_SECONDS if is_last else PROMPT_SECONDS)
                await self._save(size)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # an altered row can cause any, and none may end the server
            for submitter in self._submitters:
                submitter.report(f"Its cosignatures cannot be kept: {cause_of(error)}")

    async def _end_offers(self) -> None:
        for offer in self._offers.values():
            offer.cancel()
        await asyncio.gather(*self._offers.values(), return_exceptions=True)

    async def _collect(self, size: int, seconds: float) -> None:
        for submitter in self._submitters:
            if submitter not in self._offers or self._offers[submitter].done():
                self._offers[submitter] = asyncio.create_task(submitter.offer(size))
        if awaited := {self._offers[each]: each for each in self._submitters if each.is_prompt}:
            _, late = await asyncio.wait(awaited, timeout=seconds)
            for offer in late:
                awaited[offer].report_slow()

    async def _save(self, size: int) -> None:
        unsaved = {each: each.unsaved for each in self._submitters if each.unsaved}
        await on_own_thread(partial(self._store, unsaved, size))
        for submitter, saved in unsaved.items():
            if submitter.unsaved is saved:
                submitter.unsaved = None

    def _store(self, unsaved: dict[Submitter, SignedNote | int], size: int) -> None:
        log_key = self._key.verifier
        with proving.cosigning(self._database) as connection:
            for submitter, word in unsaved.items():
                if isinstance(word, int):
                    proving.keep_claim(connection, word, log=log_key, witness=submitter.witness.key)
                else:
                    proving.keep_cosignature(connection, word, log=log_key, witness=submitter.witness.key)
            words = proving.read_last_words(connection)
            sizes = {word.witness: word.size for word in words if word.log_key == str(log_key)}
            if not any(_is_left_to_another(each, sizes, size) for each in self._submitters):
                proving.publish(connection, self._key, size)
        if any(each.problem for each in self._submitters):
            self._look_for_fork()
        self._keeper.publish()

    def _durable_size(self) -> int:
        """A witness must not see a leaf that a failover of PostgreSQL could take back."""
        with self._database.read() if self._database.file else self._database.write() as connection:
            return LogTree(connection).size

    def _look_for_fork(self) -> None:
        with self._database.read() as connection:
            is_forked = any(fork.log_key == str(self._key.verifier) for fork in proving.read_forks(connection))
        if is_forked and not self.is_forked:
            log.error("This log was forked or rolled back. `tenure audit verify` says more. Serving goes on.")
        self.is_forked = is_forked


def _is_left_to_another(submitter: Submitter, sizes: dict[str, int], size: int) -> bool:
    """Whether another gateway gets this witness's cosignatures, and so will publish a head that has one."""
    stored = sizes.get(str(submitter.witness.key), 0)
    if submitter.size == size or stored == size:
        return False
    return submitter.overtaken == size or (stored >= size - 1 and stored > submitter.size)
