"""Who has held a tenant's name. A name only points to an identity, and an erasure frees it for another (A10)."""

import itertools
from typing import NamedTuple

from sqlalchemy import Connection, insert, select

from tenure.engine.audit.log.control import Entry, entries
from tenure.engine.audit.log.pseudonyms import known_name
from tenure.engine.audit.log.tables import former_names, tenants
from tenure.engine.audit.records.actions import TenantCreated, TenantErased
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.identity import PREFIX
from tenure.engine.audit.records.lookalikes import folded

_WAYS = 2  # in which a name is folded, and so how many digests each erasure leaves


class NameHistory(NamedTuple):
    since: int | None = None  # when the present holder was created, if anyone may have had the name before
    had_earlier_holder: bool | None = False  # None if an earlier erasure left nothing to compare the name with
    is_split: bool = False  # an erasure has cut the link between format 1's records of the tenant and its later ones


def history_of(connection: Connection, digests: Digests | None, name: str) -> NameHistory:
    if not (pseudonym := connection.scalar(select(tenants.c.pseudonym).where(tenants.c.name == name))):
        is_whole = _creation(connection, name) is not None if name.startswith(PREFIX) else name.startswith("_")
        return NameHistory(is_split=not is_whole)
    erasures = entries(connection, TenantErased)
    created = _creation(connection, pseudonym) if erasures else None
    if not created or erasures[0].seq > created.seq:
        return NameHistory()
    if digests:
        known = _former_names(connection, digests)
        if not known.isdisjoint(_marks(digests, name, 0)):
            return NameHistory(created.time, True)
        if len(known) >= _WAYS * len(erasures):
            return NameHistory()
    return NameHistory(created.time, None)


def remember_name(connection: Connection, digests: Digests, name: str) -> None:
    """Keeps keyed digests of an erased tenant's name, so that a later holder's notice can mention it."""
    known = _former_names(connection, digests)
    for way in range(_WAYS):
        marks = (_marks(digests, name, holder)[way] for holder in itertools.count())
        connection.execute(insert(former_names).values(digest=next(mark for mark in marks if mark not in known)))


def is_logged_by_name(connection: Connection, name: str) -> bool:
    """Whether a tenant of this name was created under format 1, which logged names as they are."""
    return _creation(connection, name) is not None


def creation_under_format_1(connection: Connection, pseudonym: str) -> int | None:
    """The seq of the record that created the tenant, if that holds its name."""
    created = _creation(connection, name) if (name := known_name(connection, pseudonym)) != pseudonym else None
    return created.seq if created else None


def _creation(connection: Connection, logged: str) -> Entry[TenantCreated] | None:
    created = entries(connection, TenantCreated, mentioning=logged)
    return next((entry for entry in created if entry.detail.tenant == logged), None)


def _marks(digests: Digests, name: str, holder: int) -> list[str]:
    """One for each way to fold the name. Each begins with the key's own name, since another key could not match it."""
    return [digests.instance() + digests.former_name(f"{way} {form}", holder) for way, form in enumerate(folded(name))]


def _former_names(connection: Connection, digests: Digests) -> set[str]:
    return set(connection.scalars(select(former_names).where(former_names.c.digest.startswith(digests.instance()))))
