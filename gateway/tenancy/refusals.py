"""Refusals for rate or overload are logged only as counts (A1), so that a flood of them cannot fill the log."""

import asyncio
from collections import Counter

from tenure.engine.audit.records.facts import note
from tenure.engine.audit.records.notes import RefusalCount
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.writing import LogWriter

_INTERVAL_SECONDS = 5


class Refusals:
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
