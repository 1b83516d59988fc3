"""Tells whether a tenant's settings, or the defaults, are still as someone last saw them."""

import hashlib
import json
from collections.abc import Sequence

from sqlalchemy import Connection, select

from tenure.engine.audit.control import Entry, entries, logged_name, tenants
from tenure.engine.audit.records.actions import Action, DefaultsUpdated, TenantUpdated
from tenure.engine.audit.times.clock import iso
from tenure.gateway.tenancy.accounts import DEFAULT_ACCESS, require_tenant
from tenure.gateway.tenancy.limits import DEFAULTS, LimitBook


def revision_of(connection: Connection, tenant: str) -> str:
    """A digest of all that an edit can change. `tenant` may be DEFAULTS."""
    if tenant != DEFAULTS:
        require_tenant(connection, tenant)
    named = select(tenants.c.name).where(tenants.c.name == tenant)
    row = connection.execute(named.add_columns(*(tenants.c[name] for name in ("pseudonym", *DEFAULT_ACCESS))))
    settings = LimitBook(connection, named).as_set(tenant), list(row.first() or ())
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]


def last_edit(connection: Connection, tenant: str) -> str | None:
    """Says who last changed the settings and when, or returns None if nobody has."""
    if tenant == DEFAULTS:
        edits: Sequence[Entry[Action]] = entries(connection, DefaultsUpdated)
    else:
        edits = entries(connection, TenantUpdated, mentioning=logged_name(connection, tenant))
    return f"The last change was by {edits[-1].actor}, at {iso(edits[-1].time)}." if edits else None
