"""One gateway's dealings with one witness: what it sends, and what it makes of each answer."""

import logging
import time
from contextlib import suppress
from functools import partial
from typing import NoReturn

from tenure.engine.audit import proving
from tenure.engine.audit.custody import Home
from tenure.engine.audit.errors import cause_of
from tenure.engine.audit.proving import LogTree, NoteKey
from tenure.engine.audit.records.witnesses import CLOCKS_MAY_DIFFER_SECONDS, Witness
from tenure.gateway.threads import on_own_thread
from tenure.gateway.watchdog.witness_client import Inconsistent, OtherSize, WitnessClient, WitnessFailed
from tenure.verify.notes import SignedNote

log = logging.getLogger(__name__)

PROMPT_SECONDS = 2.0
_MOST_TRIES = 4  # each other gateway that wins the race to a witness costs one


class Submitter:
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
            self.is_prompt = time.monotonic() - began < PROMPT_SECONDS
            lead = (self.cosigned_at or 0) - time.time()
            if not self.is_prompt:
                self.report_slow()
            elif self.overtaken != size:
                is_far_off = abs(lead) > CLOCKS_MAY_DIFFER_SECONDS
                self.report("Its clock and this server's are more than five minutes apart." if is_far_off else None)

    def report_slow(self) -> None:
        self.is_prompt = False
        self.report("It is slow to answer, so checkpoints are published without it.")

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
