"""Translates between the names of tenants and the pseudonyms under which they are logged."""

from sqlalchemy import Connection, select

from tenure.engine.audit.log.tables import tenants

_UNKNOWN = "_unknown"


def logged_name(connection: Connection, name: str) -> str:
    """What to log for `name`. A name that no tenant has is not logged, since it may be that of an erased tenant."""
    if name.startswith("_"):  # a canary, or a pseudonym already
        return name
    found = name.isprintable() and connection.scalar(select(tenants.c.pseudonym).where(tenants.c.name == name))
    return found or _UNKNOWN


def known_name(connection: Connection, logged: str) -> str:
    """The name behind what was logged. An erased tenant is known only by its pseudonym."""
    return connection.scalar(select(tenants.c.name).where(tenants.c.pseudonym == logged)) or logged
