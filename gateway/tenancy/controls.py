"""An in-memory copy of the keys, limits, adapters and kill switches, so that no request waits for the database."""

import asyncio
import json
import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, select
from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.api import TenantPolicy
from tenure.engine.audit import switch
from tenure.engine.audit.control import has_more_than_questions, tenants
from tenure.engine.audit.errors import cause_of
from tenure.engine.audit.records.actions import ModelIdentity
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.records.identity import PREFIX, Identity
from tenure.engine.audit.times.clock import monotonic_ms, now_ms
from tenure.engine.audit.writing import Database, read_head
from tenure.gateway.tenancy.accounts import UserCaches
from tenure.gateway.tenancy.adapters.catalog import AdapterCatalog
from tenure.gateway.tenancy.adapters.store import AdapterStore
from tenure.gateway.tenancy.keys import NOT_ENDED, Role, api_keys, key_digest
from tenure.gateway.tenancy.limits import LimitBook, TenantLimits
from tenure.gateway.threads import on_own_thread

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.4
_SHORTEST_GAP_SECONDS = 0.05  # between reloads, so that a flood of unknown keys cannot overload the database
_NO_LIMITS = TenantLimits()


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


@dataclass(slots=True)
class _Key:
    """A key expires for good once the wall or monotonic clock says so. Setting the clock back cannot revive it."""

    owner: Caller | Admin
    expires: int | None = None
    deadline: int | None = None  # the same moment, by the monotonic clock
    expired: bool = False

    @classmethod
    def of(cls, row: Row[Any], before: "_Key | None") -> "_Key":
        if before and (before.expired or before.expires == row.expires):
            return before
        owner = Caller(row.key_id, row.tenant) if row.tenant else Admin(row.key_id, row.admin, Role(row.role))
        return cls(owner, row.expires, row.expires and monotonic_ms() + row.expires - now_ms())

    def has_expired(self) -> bool:
        if self.expires is not None and self.deadline is not None:
            self.expired = self.expired or now_ms() >= self.expires or monotonic_ms() >= self.deadline
        return self.expired


class KillSwitch:
    """The state of one model's kill switch, as last read from the control chain."""

    def __init__(self, model: ModelIdentity) -> None:
        self._model = model
        self.disablings: list[switch.Disabling] = []  # empty while the model may be served

    @property
    def reason(self) -> str | None:
        return self.disablings[0].reason if self.disablings else None

    def read(self, connection: Connection) -> list[switch.Disabling]:
        return switch.disablings_of(connection, self._model)

    def load(self, connection: Connection) -> None:
        found = self.read(connection)
        if found and not self.disablings:
            log.error("The model %s is disabled (%r), until `tenure models enable`.", self._model.name, found[0].reason)
        elif self.disablings and not found:
            log.warning("The model %s is enabled again.", self._model.name)
        self.disablings = found


class Controls:
    def __init__(
        self, database: Database, switches: Sequence[KillSwitch] = (), adapters: AdapterStore | None = None
    ) -> None:
        self._database = database
        self._switches = switches
        self._adapters = adapters
        self._loaded: Head | None = None
        self._keys: dict[str, _Key] = {}  # by digest
        self._temporary_admins: dict[str, Admin] = {}
        self._limits: dict[str, TenantLimits] = {}
        self._reload_wanted = asyncio.Event()
        self._next_reload = asyncio.Event()
        self._has_just_reloaded = False
        self._identities: dict[str, Identity] = {}  # with those of erased tenants, whose requests may still be ending
        self.reused_names: list[str] = []  # those that have passed to a new tenant, until that is enforced
        self.readable = True
        self.suspended = frozenset[str]()
        self.user_caches: dict[str, UserCaches] = {}
        self.allowed_models: dict[str, frozenset[str]] = {}  # their names, for each tenant that may not use all
        self.policies: dict[str, TenantPolicy] = {}
        self.catalog = AdapterCatalog()

    def limits(self, tenant: str) -> TenantLimits:
        return self._limits.get(tenant, _NO_LIMITS)  # the canary tenants have no entry, and so no limits

    def identity(self, tenant: str) -> Identity:
        """The canary tenants have no account, and are logged under their own names."""
        return self._identities.get(tenant) or Identity(tenant, tenant)

    def may_name(self, tenant: str) -> bool:
        """Whether metrics and status may show the name. Each tenant that is not erased has a policy, but no canary."""
        return tenant in self.policies or (tenant.startswith("_") and not tenant.startswith(PREFIX))

    def invite(self, name: str, role: Role) -> str:
        """Returns a temporary admin key, which is kept only in memory and stops working when this process exits."""
        key = f"tnr_admin_{secrets.token_hex(32)}"
        self._temporary_admins[key_digest(key)] = Admin("console", name, role)
        return key

    async def find(self, api_key: str) -> Caller | Admin | None:
        digest = key_digest(api_key)
        if digest in self._temporary_admins:
            return self._temporary_admins[digest]
        if digest not in self._keys:  # the key may have been created since the last reload
            await self.reloaded()
        key = self._keys.get(digest)
        return key.owner if key and not key.has_expired() else None

    def expired_keys(self) -> list[str]:
        """Returns the ids of keys that have expired but are not yet marked as expired in the database."""
        return [key.owner.key_id for key in self._keys.values() if key.expires is not None and key.has_expired()]

    def vouches_for(self, owner: Caller | Admin | None) -> bool:
        """While the database is unreadable only temporary keys are trusted, as a stored key may have been revoked."""
        return self.readable or owner in self._temporary_admins.values()

    async def reloaded(self) -> None:
        self._reload_wanted.set()
        await self._next_reload.wait()

    async def refreshed(self) -> None:
        """Like `reloaded`, but a reload that has only just ended will do, and a slow database is not waited for."""
        if not self._has_just_reloaded:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.reloaded(), _POLL_SECONDS)

    async def run(self, enforce: Callable[[], None], moved: Callable[[], None] = lambda: None) -> None:
        """Polls the database. Calls `enforce` after every poll, and `moved` whenever the control chain has grown."""
        while True:
            before = self._loaded
            self._reload_wanted.clear()
            reloaded, self._next_reload = self._next_reload, asyncio.Event()
            try:
                await on_own_thread(self._reload)
                self.readable = True
            except SQLAlchemyError as error:
                if self.readable:
                    log.error("Cannot read keys from %s: %s", self._database, cause_of(error))
                self.readable = False
            enforce()
            if self._loaded != before:
                moved()
            reloaded.set()
            self._has_just_reloaded = True
            await asyncio.sleep(_SHORTEST_GAP_SECONDS)
            self._has_just_reloaded = False
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._reload_wanted.wait()

    def _reload(self) -> None:
        """Every change appends to the control chain, so an unchanged head means that there is nothing to load."""
        with self._database.read() as connection:
            head = read_head(connection, CONTROL_CHAIN)
            if head != self._loaded and self._has_changes(connection, head):
                self._load_tenants(connection)  # before the keys, so that no key works before its limits apply
                rows = connection.execute(select(api_keys).where(NOT_ENDED))
                self._keys = {row.digest: _Key.of(row, self._keys.get(row.digest)) for row in rows}
                if self._adapters:  # after the keys, so that an erased tenant's key never sees its successor's
                    self.catalog = AdapterCatalog(self._adapters.offered(connection))
                for kill_switch in self._switches:
                    kill_switch.load(connection)
            self._loaded = head

    def _has_changes(self, connection: Connection, head: Head) -> bool:
        if not self._loaded or head.seq <= self._loaded.seq:
            return True
        # Forensic queries are the only frequent records in the control chain, and they change nothing that is cached.
        return has_more_than_questions(connection, after=self._loaded.seq)

    def _load_tenants(self, connection: Connection) -> None:
        rows, book = connection.execute(select(tenants)).all(), LimitBook(connection)
        self._limits = limits = {row.name: book.of(row.name) for row in rows}
        identities = {row.name: Identity(row.salt, row.pseudonym) for row in rows}
        self.reused_names += [name for name, new in identities.items() if self._identities.get(name, new) != new]
        self._identities = self._identities | identities
        self.suspended = frozenset(self._identities.keys() - {row.name for row in rows if not row.suspended})
        self.user_caches = {row.name: UserCaches.stored_as(row.user_caches) for row in rows}
        self.allowed_models = {row.name: frozenset(json.loads(row.models)) for row in rows if row.models is not None}
        cached = {row.name for row in rows if row.prefix_cache and not row.suspended}
        speculating = {row.name for row in rows if row.speculation}
        policies = {
            name: TenantPolicy(
                own.weight,
                own.kv_tokens if name in cached else 0,
                own.kv_tokens,
                name in speculating,
                name in self.suspended,
            )
            for name, own in limits.items()
        }
        if policies != self.policies:  # keep the same object otherwise, because Enforcement detects a change with `is`
            self.policies = policies
