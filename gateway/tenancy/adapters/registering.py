"""Adds, lists and removes adapters. A name changes in the same transaction as the control chain."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from sqlalchemy import Connection

from tenure.engine.adapters.stored import AdapterError, StoredAdapter
from tenure.engine.audit.control import Change, logged_name, registrations
from tenure.engine.audit.records.actions import AdapterAdded, AdapterBound, AdapterRemoved, ModelIdentity
from tenure.engine.audit.records.lookalikes import lookalike
from tenure.engine.audit.times.clock import iso, now_ms
from tenure.gateway.tenancy.accounts import check_name, require_open, require_tenant
from tenure.gateway.tenancy.adapters.bases import choose_base, read_bases
from tenure.gateway.tenancy.adapters.store import (
    EVERYONE,
    AdapterDescription,
    AdapterStore,
    Registered,
    adapters,
    retire,
    sweep,
)
from tenure.gateway.tenancy.keys import AccountError, NoSuchAccount

log = logging.getLogger(__name__)

_NOTICE_SECONDS = 0.6  # by then, every running gateway has polled the database

Shown = dict[str, Any]


@dataclass(frozen=True)
class Registry:
    store: AdapterStore
    change: Callable[[], AbstractContextManager[Change]]

    def add(self, *, tenant: str, name: str, stored: StoredAdapter, model: str | None = None) -> Shown:
        """Replaces the tenant's adapter of that name. Adding the same one again changes nothing."""
        check_name(name)
        with self.store.database.read() as connection:
            pseudonym = logged_name(connection, tenant)
            base, old = self._vet(connection, tenant=tenant, name=name, stored=stored, model=model)
        if old and base and old.description.base == base and self._holds(old, stored):
            return _shown(old, [base])

        adapter_id = self.store.copy_in(pseudonym=pseudonym, digest=stored.digest, content=stored.data)
        try:
            with self.change() as change:  # anything may have changed during the copying
                base, old = self._vet(change.connection, tenant=tenant, name=name, stored=stored, model=model)
                description = AdapterDescription(
                    name=name,
                    digest=stored.digest,
                    rank=stored.rank,
                    size=len(stored.data),
                    added=now_ms(),
                    base=base,
                    wanted_model=model,
                )
                if old:
                    _withdraw(change, old)
                self.store.describe(change.connection, adapter_id, description)
                weights = base.weights if base else None
                change.record(AdapterAdded(tenant=tenant, adapter_id=adapter_id, digest=stored.digest, weights=weights))
        except (AccountError, AdapterError):
            sweep(self.store.database, adapters.c.adapter_id == adapter_id)
            raise
        # A running server deletes the old bytes later, since a waiting or preempted request may still need them.
        if old and not self._wait_for_servers():
            sweep(self.store.database, adapters.c.adapter_id == old.adapter_id)
        return _shown(
            Registered(adapter_id, tenant=tenant, pseudonym=pseudonym, description=description), [base] if base else []
        )

    def remove(self, *, tenant: str, name: str) -> Shown:
        with self.change() as change:
            own = self._of(change.connection, tenant)
            if not (old := next((each for each in own if each.name == name), None)):
                raise NoSuchAccount(
                    f"{tenant!r} has no adapter {name[:200]!r}. `tenure adapters list` shows them.", "name"
                )
            _withdraw(change, old)
            served = _served(change.connection)
        self._wait_for_servers()
        sweep(self.store.database, adapters.c.adapter_id == old.adapter_id)
        return _shown(old, served) | {"removed": True}

    def listed(self, tenant: str | None = None) -> list[Shown]:
        with self.store.database.read() as connection:
            found = self.store.offered(connection) if tenant is None else self._of(connection, tenant)
            served = _served(connection)
        return [_shown(each, served) for each in sorted(found, key=lambda each: (each.tenant, each.name))]

    def bind_waiting(self) -> None:
        """A server that starts gives a base model to each adapter that was added before there was any."""
        with self.store.database.read() as connection:
            offered = self.store.offered(connection)
            bases = read_bases(connection) if offered else []
        served = [base.identity for base in bases]
        if stranded := sum(bool(each.description.base) and not each.base_among(served) for each in offered):
            log.warning(
                "%d of the adapters were added for other weights, and are not served. See `tenure adapters list`.",
                stranded,
            )
        for each in (each for each in offered if not each.description.base):
            try:
                base = choose_base(bases, self.store.load(each.adapter), each.description.wanted_model)
            except (AccountError, AdapterError, LookupError) as error:
                # No erasure reaches the process's log, so it gets neither the adapter's name nor its tenant's.
                log.error("%s is not served. %s `tenure adapters list` gives its name.", each.adapter_id, error)
                continue
            with self.change() as change:
                if each in self.store.offered(change.connection):
                    self.store.describe(change.connection, each.adapter_id, replace(each.description, base=base))
                    change.record(AdapterBound(each.tenant, each.adapter_id, each.description.digest, base.weights))

    def _vet(
        self, connection: Connection, *, tenant: str, name: str, stored: StoredAdapter, model: str | None
    ) -> tuple[ModelIdentity | None, Registered | None]:
        """Returns the base model, unless no server has started yet, and the adapter that is to be replaced."""
        if tenant != EVERYONE:
            require_open(connection, tenant)
        # No tenant may see one name twice, so an adapter for everyone can clash with any tenant's.
        rivals = [
            each for each in self.store.offered(connection) if tenant == EVERYONE or each.tenant in (tenant, EVERYONE)
        ]
        old = next((each for each in rivals if (each.tenant, each.name) == (tenant, name)), None)
        bases = read_bases(connection)
        if not old:
            _require_free(name, rivals, [taken for base in bases for taken in base.identity.names])
        return choose_base(bases, stored.data, model) if bases else None, old

    def _of(self, connection: Connection, tenant: str) -> list[Registered]:
        if tenant != EVERYONE:
            require_tenant(connection, tenant)
        return [each for each in self.store.offered(connection) if each.tenant == tenant]

    def _holds(self, registered: Registered, stored: StoredAdapter) -> bool:
        try:
            return registered.description.digest == stored.digest and self.store.load(registered.adapter) == stored.data
        except LookupError:
            return False

    def _wait_for_servers(self) -> bool:
        """Returns whether any is running. None of them gives a new request the old adapter afterwards."""
        with self.store.database.read() as connection:
            is_serving = any(boot.serves and not boot.end for boot in registrations(connection))
        if is_serving:
            time.sleep(_NOTICE_SECONDS)
        return is_serving


def _require_free(name: str, rivals: Sequence[Registered], models: Sequence[str]) -> None:
    holders = {each.name: f"an adapter of {each.tenant!r}" for each in rivals} | dict.fromkeys(models, "a model")
    if taken := lookalike(name, holders):
        relation = "is" if taken == name else f"looks like {taken!r}, which is"
        raise AccountError(f"{name!r} {relation} the name of {holders[taken]}. Choose another name.", "name")


def _withdraw(change: Change, old: Registered) -> None:
    retire(change.connection, old.adapter_id)
    change.record(AdapterRemoved(tenant=old.tenant, adapter_id=old.adapter_id, digest=old.description.digest))


def _served(connection: Connection) -> list[ModelIdentity]:
    return [base.identity for base in read_bases(connection)]


def _shown(registered: Registered, served: Sequence[ModelIdentity]) -> Shown:
    """`model` is None while its base model is not served."""
    description, base = registered.description, registered.base_among(served)
    return {
        "tenant": registered.tenant,
        "name": description.name,
        "digest": description.digest,
        "model": base.name if base else None,
        "rank": description.rank,
        "bytes": description.size,
        "added_at": iso(description.added),
        "adapter_id": registered.adapter_id,
    }
