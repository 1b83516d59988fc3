"""Decides whether the server can take a new request, and counts those that it has taken and refused."""

import asyncio
from collections import Counter

from tenure.engine.audit.records.facts import note
from tenure.engine.audit.records.notes import RefusalCount
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.writing import LogWriter
from tenure.gateway.errors import ApiError, log_unavailable, model_disabled, unavailable
from tenure.gateway.generation.live_audit import LiveAudit
from tenure.gateway.generation.served_model import ServedModel, ServedModels
from tenure.gateway.tenancy.controls import Controls

_INTERVAL_SECONDS = 5


class Refusals:
    """Refusals for rate or overload are logged only as counts (A1), so that a flood of them cannot fill the log."""

    def __init__(self, log: LogWriter) -> None:
        self._log = log
        self._counts = Counter[tuple[str, str]]()
        self._since = now_ms()

    def count(self, tenant: str, code: str) -> None:
        self._counts[tenant, code] += 1

    def flush(self) -> None:
        for (tenant, code), count in self._counts.items():
            self._log.append(note(RefusalCount(tenant=tenant, code=code, count=count, since=self._since)))
        self._counts.clear()
        self._since = now_ms()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            if self._log.accepting:  # otherwise the counts carry over to the next flush
                self.flush()


class Intake:
    def __init__(self, models: ServedModels, controls: Controls, audit: LiveAudit) -> None:
        self.in_flight = 0
        self.requests_taken = 0
        self.draining = False
        self.refusals = Refusals(audit.log)
        self._models = models
        self._controls = controls
        self._audit = audit

    def refusal(self, *models: ServedModel) -> ApiError | None:
        """Returns the error for a new request, or None if one of `models` (by default, of all) could accept it."""
        if self.draining:
            return unavailable("shutting_down", "The server is shutting down.")
        if all(model.switch.reason for model in models or self._models):
            return model_disabled()
        if self._audit.is_failing or not self._controls.readable:
            return log_unavailable()
        return None
