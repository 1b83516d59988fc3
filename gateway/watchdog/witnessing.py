"""Offers each new head of the log's tree to its witnesses, and publishes it with their cosignatures (A12).

No request waits for this. A head waits briefly for the witnesses that were prompt last time, and for no other.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from tenure.engine.audit import proving
from tenure.engine.audit.custody import Home
from tenure.engine.audit.errors import cause_of
from tenure.engine.audit.proving import LogTree, NoteKey
from tenure.engine.audit.records.witnesses import Witness
from tenure.engine.audit.times.clock import iso
from tenure.gateway.threads import on_own_thread
from tenure.gateway.watchdog.tree_keeper import TreeKeeper
from tenure.gateway.watchdog.witness_client import Inconsistent, OtherSize, WitnessClient, WitnessFailed
from tenure.verify.notes import SignedNote

log = logging.getLogger(__name__)

_PROMPT_SECONDS = 2.0
_PARTING_SECONDS = 1.0  # for the last leaf, which delays the server's stop
_CLOCKS_MAY_DIFFER_SECONDS = 300
_MOST_TRIES = 4  # each other gateway that wins the race to a witness costs one


class Submitter:
    """This gateway's dealings with one witness."""

    def __init__(self, witness: Witness, home: Home, key: NoteKey) -> None:
        self.witness = witness
        self.client = WitnessClient(witness)
        self.problem: str | None = None
        self.is_prompt = True
        self.overtaken: int | None = None  # a size that came too late, as another gateway had offered a larger one
        self.size = 0  # of the last tree that it cosigned for this gateway
        self.cosigned_at: int | None = None  # in seconds, by its clock
        self.unsaved: SignedNote | int | None = None  # its cosigned checkpoint, or the size in its claim
        self._home = home
        self._key = key
        self._old_size = 0  # what it is thought to have

    async def offer(self, size: int) -> None:
        began = time.monotonic()
        try:
            await self._submit(size)
        except WitnessFailed as failure:
            self.is_prompt = False
            self.report(str(failure))
        except Exception as error:  # an altered row can cause any, and none may end the server
            self.report(f"The tree cannot be read for it: {cause_of(error)}")
        else:
            self.is_prompt = time.monotonic() - began < _PROMPT_SECONDS
            lead = (self.cosigned_at or 0) - time.time()
            if not self.is_prompt:
                self.report_slow()
            elif self.overtaken != size:
                is_far_off = abs(lead) > _CLOCKS_MAY_DIFFER_SECONDS
                self.report("Its clock and this server's are more than five minutes apart." if is_far_off else None)

    def report_slow(self) -> None:
        self.is_prompt = False
        self.report(f"It takes more than {_PROMPT_SECONDS:.0f} s, so checkpoints are published without it.")

    def report(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            log.error("The witness %s has a problem. %s Serving goes on.", self.witness.name, problem)
        elif self.problem and not problem:
            log.warning("The witness %s cosigns again.", self.witness.name)
        self.problem = problem

    async def _submit(self, size: int) -> None:
        for _ in range(_MOST_TRIES):
            checkpoint, proof, tree_size = await on_own_thread(partial(self._request, size))
            if self._old_size > tree_size:
                await self._look_into_refusal()
            if self._old_size > size:
                self.overtaken = size
                return
            try:
                cosigned = await self.client.add_checkpoint(checkpoint, old_size=self._old_size, proof=proof)
            except OtherSize as other:
                if other.size < self.size:
                    log.error("The witness %s has forgotten a tree that it cosigned.", self.witness.name)
                    self.size = 0
                self._old_size = other.size
            except Inconsistent:
                await self._look_into_refusal()
            else:
                self.size = self._old_size = size
                self.cosigned_at = cosigned.signed_at(self.witness.key)
                self.unsaved = cosigned
                return
        raise WitnessFailed("It refuses each size that it has itself asked for.")

    def _request(self, size: int) -> tuple[SignedNote, list[bytes], int]:
        with self._home.database.read() as connection:
            tree = LogTree(connection)
            proof = tree.consistency(old_size=self._old_size, size=size) if self._old_size <= size else []
            return proving.signed_head(tree, self._key, size), proof, tree.size

    async def _look_into_refusal(self) -> NoReturn:
        """The witness says that it has another history. Only a checkpoint under the log's own key proves that."""
        claimed_size, self._old_size = self._old_size, 0  # so that the next offer asks it afresh
        if not claimed_size:
            raise WitnessFailed("It refuses a first checkpoint, which cannot contradict any other.")
        self.unsaved = claimed_size
        checkpoint = None
        with suppress(WitnessFailed):
            checkpoint = await self.client.latest_checkpoint(self._key.verifier.name)
        if await on_own_thread(partial(self._record_fork, checkpoint)):
            raise WitnessFailed("It holds signed proof that this log was forked or rolled back.")
        raise WitnessFailed("It says that it has seen another history of this log, but shows no proof.")

    def _record_fork(self, checkpoint: str | None) -> bool:
        log_key = self._key.verifier
        with self._home.database.read() as connection:
            known = [(each.log_key, each.witness) for each in proving.read_forks(connection)]
            if (str(log_key), self.witness.name) in known:
                return True
            fork = proving.fork_shown_by(connection, checkpoint, log=log_key, witness=self.witness.key)
        if fork:
            with self._home.change("watchdog") as change:
                proving.record_fork(change, fork)
        return bool(fork)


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
        """From here on, a new head is published only once it has been offered. The last leaf is offered at the end."""
        with self._reporting():
            with proving.cosigning(self._database) as connection:
                if self._submitters:
                    proving.publish(connection, self._key, size=0)
                else:
                    proving.stop_waiting_for_witnesses(connection)
            self._read_tree()
            self._keeper.publish()
        async with AsyncExitStack() as stack:
            for submitter in self._submitters:
                await stack.enter_async_context(submitter.client)
            try:
                yield
                await self._offer_last_leaf()
            finally:
                await self._end_offers()

    async def run(self) -> None:
        while self._submitters:
            await self.offer()
            await self._keeper.next_checkpoint()

    async def _offer_last_leaf(self) -> None:
        if self._submitters:
            await self._end_offers()
            for submitter in self._submitters:
                submitter.is_prompt = True  # even one that was down is waited for, as there is no next time
            await self.offer(_PARTING_SECONDS)

    async def offer(self, seconds: float = _PROMPT_SECONDS) -> None:
        """Offers the newest head to each witness that is not busy with an older one, and then publishes it."""
        async with self._turn:
            with self._reporting():
                size = await on_own_thread(self._read_tree)
                await self._collect(size, seconds)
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
        self._read_tree()
        self._keeper.publish()

    def _read_tree(self) -> int:
        with self._database.read() as connection:
            is_forked = any(fork.log_key == str(self._key.verifier) for fork in proving.read_forks(connection))
            if is_forked and not self.is_forked:
                log.error("This log was forked or rolled back. `tenure audit verify` says more. Serving goes on.")
            self.is_forked = is_forked
            return LogTree(connection).size


def _is_left_to_another(submitter: Submitter, sizes: dict[str, int], size: int) -> bool:
    """Whether another gateway gets this witness's cosignatures, and so will publish a head that has one."""
    stored = sizes.get(str(submitter.witness.key), 0)
    if submitter.size == size or stored == size:
        return False
    return submitter.overtaken == size or (stored >= size - 1 and stored > submitter.size)
