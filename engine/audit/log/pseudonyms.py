"""The log names a tenant only by a pseudonym, so that the tenant can be erased while the log stays as it was.

A pseudonym is a hash of the tenant's name and a random salt. Both are kept in the tenants table, and nowhere in the
log. While they exist, anyone can check whom the pseudonym stands for. Once they are deleted, nobody can.
"""

import hashlib
import secrets
from typing import NamedTuple

from sqlalchemy import Connection, select

from tenure.engine.audit.log.tables import tenants

PREFIX = "_tenant-"  # no tenant's name may begin with an underscore
_UNKNOWN = "_unknown"


class Identity(NamedTuple):
    salt: str
    pseudonym: str

    @classmethod
    def new(cls, name: str) -> "Identity":
        return cls(salt := secrets.token_hex(16), pseudonym_of(name, salt))


def pseudonym_of(name: str, salt: str) -> str:
    return PREFIX + hashlib.sha256(f"{salt}\0{name}".encode()).hexdigest()[:32]


def logged_name(connection: Connection, name: str) -> str:
    """What to log for `name`. A name that no tenant has is not logged, since it may be that of an erased tenant."""
    if name.startswith("_"):  # a canary, or a pseudonym already
        return name
    found = name.isprintable() and connection.scalar(select(tenants.c.pseudonym).where(tenants.c.name == name))
    return found or _UNKNOWN


def known_name(connection: Connection, logged: str) -> str:
    """The name behind what was logged. An erased tenant is known only by its pseudonym."""
    return connection.scalar(select(tenants.c.name).where(tenants.c.pseudonym == logged)) or logged
