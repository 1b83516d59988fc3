"""The log names a tenant only by a pseudonym, so that the tenant can be erased while the log stays as it was.

A pseudonym is a hash of the tenant's name and a random salt. Both are kept in the tenants table, and nowhere in the
log. While they exist, anyone can check whom the pseudonym stands for. Once they are deleted, nobody can.
"""

import hashlib
import secrets
from typing import NamedTuple

PREFIX = "_tenant-"  # no tenant's name may begin with an underscore


class Identity(NamedTuple):
    salt: str
    pseudonym: str

    @classmethod
    def new(cls, name: str) -> "Identity":
        return cls(salt := secrets.token_hex(16), pseudonym_of(name, salt))


def pseudonym_of(name: str, salt: str) -> str:
    return PREFIX + hashlib.sha256(f"{salt}\0{name}".encode()).hexdigest()[:32]
