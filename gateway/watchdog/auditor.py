"""A server's background work on the audit log: replaying it, signing checkpoints, and tripping the kill switch."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.audit.custody import CheckpointWriter, Revision
from tenure.engine.audit.errors import BadKey, cause_of
from tenure.engine.audit.questions import Inquiry, ReplayRound
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.writing import read_head
from tenure.gateway.threads import on_own_thread

log = logging.getLogger(__name__)

_REPLAY_SECONDS = 1.0
_SHORTEST_GAP_SECONDS = 0.05  # between rounds of replay, however many requests for receipts are waiting
_REST_FACTOR = 9  # after a round, replay pauses for this multiple of its duration, even if a receipt is waiting
_CHECKPOINT_SECONDS = 2.0
_RESTRICTIONS_SECONDS = 1.0


class Auditor:
    def __init__(
        self,
        inquiry: Inquiry,
        heads: Callable[[], list[Head]],
        checkpoints: CheckpointWriter,
        catch_up: Callable[[int], ReplayRound],
    ) -> None:
        """`heads` returns the head of the server's chain, then its workers' heads, all from their writers' memory."""
        self._inquiry = inquiry
        self._database = inquiry.database
        self._heads = heads
        self._catch_up = catch_up
        self._checkpoints = checkpoints
        self._judged: list[Head] = []
        self._signed: list[Head] = []
        self._kept: Revision | None = None
        self._round_wanted, self._round_done = asyncio.Event(), asyncio.Event()
        self._control_moved = asyncio.Event()
        self._current_at = time.monotonic()
        self._earlier: dict[str, int] | None = None  # a cluster's verdicts from before this start
        self.problems: dict[str, str] = {}  # errors by task. New requests are refused while there are any.
        self.verdicts = dict.fromkeys(("exposed", "crossed", "blank", "unknown", "clean"), 0)

    @property
    def lag_seconds(self) -> float:
        return 0 if self._judged == self._heads() else time.monotonic() - self._current_at

    async def next_round(self) -> None:
        """Asks for an early round of replay, and returns once it has finished."""
        self._round_wanted.set()
        await self._round_done.wait()

    def sign_soon(self) -> None:
        """Called when the control chain grows, since a forensic query may be waiting for its record to be signed."""
        self._control_moved.set()

    async def run(self) -> None:
        await asyncio.gather(self._keep_judging(), self._keep_signing(), self._watch_restrictions())

    def judge(self) -> None:
        heads, began = self._heads(), time.monotonic()
        if not self._judged:  # on the first round, also finish replaying any chain that a dead server left
            found = self._inquiry.update_verdicts()
            for problem in found.problems + [p for standing in found.chains.values() for p in standing.problems]:
                log.error("The audit log is damaged. %s", problem)
        counts, is_doubted, is_behind = self._catch_up(heads[0].chain)
        self.sound_alarm()
        earlier = self._earlier = counts if self._earlier is None else self._earlier
        verdicts = {name: max(0, counts.get(name, 0) - earlier.get(name, 0)) for name in self.verdicts}
        doubted = {"unknown": verdicts["unknown"] + verdicts["clean"], "clean": 0}
        self.verdicts = verdicts | doubted if is_doubted else verdicts
        if not is_behind:
            self._judged, self._current_at = heads, began

    def sound_alarm(self) -> None:
        replace(self._inquiry, actor="watchdog").sound_alarm()

    def sign(self) -> None:
        """Signs the heads that the writers hold in memory, so that tampering with their chains is never signed."""
        with self._database.read() as connection:
            control_head = read_head(connection, CONTROL_CHAIN)
        time_signed = now_ms()  # read first, so that the heads cover everything delivered by this time
        heads = [control_head, *self._heads()]
        if heads == self._signed:
            self._checkpoints.require_file()
        else:
            self._checkpoints.write(time_signed, heads)
            self._signed = heads
            if self._inquiry.home:
                self._inquiry.home.renew_mark()

    def keep_restrictions(self) -> None:
        """For those that the watchdog imposed, or an operator on a host where the checkpoints are out of reach."""
        if self._inquiry.home:
            self._kept = self._inquiry.home.keep_restrictions(self._kept)

    async def _keep_judging(self) -> None:
        while True:
            wanted = self._round_wanted.is_set()
            self._round_wanted.clear()
            done, self._round_done = self._round_done, asyncio.Event()
            began = time.monotonic()
            if wanted or self._judged != self._heads():
                await self._attempt("store verdicts", self.judge)
            else:
                self._current_at = time.monotonic()
            done.set()
            rest = min(max(_SHORTEST_GAP_SECONDS, _REST_FACTOR * (time.monotonic() - began)), _REPLAY_SECONDS / 2)
            await asyncio.sleep(rest)
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPLAY_SECONDS - rest):
                    await self._round_wanted.wait()

    async def _keep_signing(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECKPOINT_SECONDS):
                    await self._control_moved.wait()
            self._control_moved.clear()
            await self._attempt("write a checkpoint", self.sign)

    async def _watch_restrictions(self) -> None:
        """It is a task of its own, since the archive may be in an object store that is slow to answer."""
        while True:
            with suppress(SQLAlchemyError):  # the log's writer reports such an error
                await on_own_thread(self.keep_restrictions)
            await asyncio.sleep(_RESTRICTIONS_SECONDS)

    async def _attempt(self, task: str, work: Callable[[], None]) -> None:
        try:
            await on_own_thread(work)
        except (SQLAlchemyError, OSError, BadKey) as error:
            if task not in self.problems:
                log.error("Cannot %s: %s. New requests get 503 until that is fixed.", task, cause_of(error))
            self.problems[task] = cause_of(error)
        else:
            if self.problems.pop(task, None):
                log.warning("Can %s again.", task)
