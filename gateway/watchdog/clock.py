"""Records in the control chain when an API key expires, and when the system clock jumps."""

import asyncio
import logging
from contextlib import suppress

from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.audit import control
from tenure.engine.audit.records.actions import ClockStepped
from tenure.engine.audit.times.clock import monotonic_ms, now_ms
from tenure.engine.audit.writing import Database
from tenure.gateway.tenancy import keys
from tenure.gateway.tenancy.controls import Controls
from tenure.gateway.threads import on_own_thread

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 0.5
_LEAST_STEP_MS = 2000


class ClockWatch:
    def __init__(self, database: Database, controls: Controls, chain: int) -> None:
        self._database = database
        self._controls = controls
        self._chain = chain
        self._offset = now_ms() - monotonic_ms()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            await self.look()

    async def look(self) -> None:
        step, expired = now_ms() - monotonic_ms() - self._offset, self._controls.expired_keys()
        step = step if abs(step) >= _LEAST_STEP_MS else 0
        if step or expired:
            with suppress(SQLAlchemyError):  # the log writer reports database errors, and the next call retries
                await on_own_thread(lambda: self._record(step, expired))

    def _record(self, step_ms: int, expired: list[str]) -> None:
        with control.change(self._database, "server") as change:
            if step_ms:
                change.record(ClockStepped(self._chain, milliseconds=step_ms))
            for key_id in expired:
                keys.mark_expired(change, key_id)
        if step_ms:
            self._offset += step_ms
            log.warning("The system's clock jumped by %+.0f s. The audit log's times jump with it.", step_ms / 1000)
