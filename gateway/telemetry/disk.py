"""Estimates how soon the audit log will fill its disk."""

import asyncio
import shutil
import time
from collections import deque
from contextlib import suppress

from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.audit.writing import Database
from tenure.gateway.threads import on_own_thread

_DAY = 86_400
_INTERVAL_SECONDS = 60
_FAR_OFF_DAYS = 3650.0


class DiskWatch:
    def __init__(self, database: Database, capacity: int | None) -> None:
        """`capacity` is the database's size limit in bytes. Without it, free space is known only for a SQLite file."""
        self._database = database
        self._capacity = capacity
        self._sizes = deque[tuple[float, int]](maxlen=_DAY // _INTERVAL_SECONDS)
        self.size: int | None = None
        self.days_until_full: float | None = None

    async def run(self) -> None:
        while True:
            with suppress(SQLAlchemyError, OSError):  # the log writer already reports these errors
                await on_own_thread(lambda: self.measure(time.monotonic()))
            await asyncio.sleep(_INTERVAL_SECONDS)

    def measure(self, now: float) -> None:
        self.size = size = self._database.size()
        self._sizes.append((now, size))
        free = [self._capacity - size] if self._capacity else []
        free += [shutil.disk_usage(self._database.file).free] if self._database.file else []
        if free:
            then, before = self._sizes[0]
            days = max(0, min(free)) * (now - then) / (size - before) / _DAY if size > before else _FAR_OFF_DAYS
            self.days_until_full = round(min(days, _FAR_OFF_DAYS), 2)
