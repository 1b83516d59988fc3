"""Empties a process's outbox as its log becomes durable."""

import asyncio

from tenure.engine.audit.records.facts import note
from tenure.engine.audit.records.notes import Alive
from tenure.engine.audit.writing import LogWriter
from tenure.engine.protocol.outbox import Outbox

HEARTBEAT_SECONDS = 10


class Sender:
    def __init__(self, log: LogWriter) -> None:
        self.outbox = Outbox(log)
        self._log = log
        self._filled, self._flushed = asyncio.Event(), asyncio.Event()
        self.outbox.on_send = self._filled.set

    async def room(self) -> None:
        await self._log.room()
        while self.outbox.full:
            self._flushed.clear()
            await self._flushed.wait()

    async def run(self) -> None:
        await asyncio.gather(self._keep_sending(), self._keep_beating())

    async def _keep_sending(self) -> None:
        while True:
            self._filled.clear()
            awaited = self.outbox.flush()
            self._flushed.set()
            await (self._filled.wait() if awaited is None else self._log.durable(awaited))

    async def _keep_beating(self) -> None:
        """Gateways take a process for dead if its chain stands still, so an idle one adds a record now and then."""
        while True:
            seq = self._log.last_seq
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._log.head.seq == self._log.last_seq == seq:
                self._log.append(note(Alive()))
