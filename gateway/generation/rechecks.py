"""Chooses the responses that the engine computes again, and acts on the results.

This catches faults that no guard and no record can show, such as a broken kernel or a flipped bit, on real traffic.
"""

import asyncio
import logging
import random
from collections.abc import Callable
from functools import partial

from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.api import Rechecked
from tenure.engine.audit import control, switch
from tenure.engine.audit.errors import cause_of
from tenure.engine.audit.records.facts import note
from tenure.engine.audit.records.notes import GuardTrip, RecheckDiffered, RecheckMatched
from tenure.engine.audit.writing import Database, LogWriter
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.telemetry.metrics import Metrics
from tenure.gateway.tenancy.controls import Controls
from tenure.gateway.threads import on_own_thread

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1


class Rechecks:
    def __init__(self, writer: LogWriter, database: Database, controls: Controls, metrics: Metrics) -> None:
        self._log = writer
        self._database = database
        self._controls = controls
        self._metrics = metrics
        self._chance = random.SystemRandom()  # so that nobody can tell which responses will be checked
        self._differed = asyncio.Queue[tuple[str | None, str]]()  # a model's label, and a request's id

    def watch(
        self, model: ServedModel, request: int, request_id: str, sequences: int
    ) -> Callable[[Rechecked], None] | None:
        """Returns what the engine is to call with each sequence's result, or None if this request is not chosen."""
        if self._chance.random() >= model.recheck_share:
            return None
        unmatched = set(range(sequences))

        def record(outcome: Rechecked) -> None:
            self._metrics.recheck_results[outcome.result] += 1
            if outcome.result == "differed":
                self._record_difference(request, request_id, model.fingerprint, outcome)
                self._differed.put_nowait((model.label, request_id))
            elif outcome.result == "matched":
                unmatched.discard(outcome.sequence)
                if not unmatched:
                    self._log.append(note(RecheckMatched(outcome.worker), request))
            elif (failure := outcome.failure) and failure.guard:
                self._log.append(note(GuardTrip(failure.guard, failure.detail), request))
                self._metrics.guard_trips[failure.guard] += 1

        return record

    async def run(self) -> None:
        """Throws the kill switch for each difference, however long the database takes to accept that."""
        while True:
            difference = await self._differed.get()
            await self._log.settled()  # or a crash could keep the switch, and lose the doubt
            try:
                await on_own_thread(partial(self._disable, *difference))
            except SQLAlchemyError as error:
                log.error("Cannot throw the kill switch: %s.", cause_of(error))
                self._differed.put_nowait(difference)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                await self._controls.reloaded()

    def _record_difference(self, request: int, request_id: str, fingerprint: str, outcome: Rechecked) -> None:
        chain = self._log.head.chain
        differed = RecheckDiffered(request_id, chain, outcome.sequence, outcome.token, outcome.worker, fingerprint)
        self._log.append(note(differed, request))
        log.error("%s differed at token %s when it was rechecked on %s.", request_id, outcome.token, outcome.worker)

    def _disable(self, model: str | None, request_id: str) -> None:
        with control.change(self._database, "watchdog") as change:
            switch.disable(change, model, f"{request_id} differed when it was rechecked")
