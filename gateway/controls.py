"""What admins control, held in memory so that no request waits for the database: keys, opt-outs, the kill switch."""

import asyncio
import logging
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.api import Engine
from tenure.engine.audit import switch
from tenure.engine.audit.chain import CONTROL_CHAIN, Head
from tenure.engine.audit.database import Database, cause_of
from tenure.engine.audit.store import read_head
from tenure.engine.audit.tables import tenants
from tenure.gateway.accounts import Role, api_keys, key_digest
from tenure.gateway.threads import on_own_thread

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.4
_SHORTEST_GAP_SECONDS = 0.05  # however many unknown keys arrive


class Caller(NamedTuple):
    key_id: str
    tenant: str


class Admin(NamedTuple):
    key_id: str
    name: str
    role: Role

    @property
    def actor(self) -> str:
        return f"{self.name} ({self.key_id})"


class Controls:
    def __init__(self, database: Database, model: str, engine: Engine) -> None:
        self._database = database
        self._model = model
        self._engine = engine
        self._loaded: Head | None = None
        self._keys: dict[str, Caller | Admin] = {}
        self._hurry = asyncio.Event()
        self._next_reload = asyncio.Event()
        self.readable = True
        self.disabled_because: str | None = None
        self.uncached = frozenset[str]()  # the tenants that have opted out of the prefix cache

    async def find(self, api_key: str) -> Caller | Admin | None:
        digest = key_digest(api_key)
        if digest not in self._keys:  # it may have been made a moment ago
            await self.reloaded()
        return self._keys.get(digest)

    async def reloaded(self) -> None:
        self._hurry.set()
        await self._next_reload.wait()

    async def run(self) -> None:
        while True:
            self._hurry.clear()
            reloaded, self._next_reload = self._next_reload, asyncio.Event()
            try:
                await on_own_thread(self._reload)
                self.readable = True
            except SQLAlchemyError as error:
                if self.readable:
                    log.error("Cannot read keys from %s: %s", self._database, cause_of(error))
                self.readable = False
            self._enforce()
            reloaded.set()
            await asyncio.sleep(_SHORTEST_GAP_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._hurry.wait()

    def _enforce(self) -> None:
        """At every round, because a request that was running at the change may yet add to the cache."""
        if self.disabled_because:
            self._engine.interrupt("model_disabled", "by the kill switch")
            self._engine.purge(None)
        elif self.uncached:
            self._engine.purge(self.uncached)

    def _reload(self) -> None:
        """Every change moves the control chain, so its head says whether there is anything to load."""
        with self._database.read() as connection:
            head = read_head(connection, CONTROL_CHAIN)
            if head != self._loaded:
                self._keys = {
                    key.digest: Caller(key.key_id, key.tenant)
                    if key.tenant
                    else Admin(key.key_id, key.admin, Role(key.role))
                    for key in connection.execute(select(api_keys).where(api_keys.c.revoked.is_(None)))
                }
                self.uncached = frozenset(connection.scalars(select(tenants.c.name).where(tenants.c.prefix_cache == 0)))
                self._note_switch(switch.disabled_because(connection, self._model))
                self._loaded = head

    def _note_switch(self, reason: str | None) -> None:
        if reason and not self.disabled_because:
            log.error("The model is disabled (%s). Nothing is served until `tenure models enable`.", reason)
        elif self.disabled_because and not reason:
            log.warning("The model is enabled again.")
        self.disabled_because = reason
