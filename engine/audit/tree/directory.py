"""One leaf's directory of tenants. It is not stored, since the seed and the tenants' roots give it again."""

import hashlib
import struct
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select

from tenure.engine.audit.tree.tables import members, roots, state
from tenure.verify.entries import NO_ENTRIES, Subtree
from tenure.verify.leaves import DIRECTORY_SIZE, Listing, listing_hash
from tenure.verify.merkle import node_hash

_earlier = roots.alias("earlier")
_LATEST = select(func.max(_earlier.c.leaf)).where(
    _earlier.c.tenant == members.c.tenant, _earlier.c.leaf <= bindparam("leaf")
)
_MEMBERS = (
    select(members.c.name, *(roots.c[name] for name in Subtree.__struct_fields__))
    .select_from(
        members.outerjoin(
            roots, (roots.c.tenant == members.c.tenant) & (roots.c.leaf == _LATEST.correlate(members).scalar_subquery())
        )
    )
    .where(members.c.first_leaf <= bindparam("leaf"))
    .order_by(members.c.tenant)
)


class Blinds:
    """Numbers that look random to tenants. They hide nothing from those who can read the database."""

    def __init__(self, connection: Connection) -> None:
        self._keyed = hashlib.blake2s(key=connection.execute(select(state.c.seed)).scalar_one())
        # A tenant's number in the directory is its count with these bits flipped, which hides how many came before.
        self.flipped = int.from_bytes(self.of(b"flipped")) % DIRECTORY_SIZE

    def of(self, purpose: bytes, *numbers: int) -> bytes:
        digest = self._keyed.copy()
        digest.update(purpose + struct.pack(f">{len(numbers)}Q", *numbers))
        return digest.digest()


class Member(NamedTuple):
    name: bytes  # from `name_hash`
    root: Subtree


def members_of(connection: Connection, leaf: int) -> list[Member]:
    rows = connection.execute(_MEMBERS, {"leaf": leaf})
    return [Member(name, Subtree(*root) if root[0] else NO_ENTRIES) for name, *root in rows]


class Directory:
    def __init__(self, blinds: Blinds, leaf: int, tenants: list[Member]) -> None:
        self._blinds, self._leaf, self._tenants = blinds, leaf, tenants
        level = [listing_hash(blind=self._blind(n), name=name, root=root) for n, (name, root) in enumerate(tenants)]
        self._levels: list[list[bytes]] = []
        for height in range(DIRECTORY_SIZE.bit_length() - 1):
            while len(level) % 2 or not level:
                level.append(blinds.of(b"unused", leaf, height, len(level)))
            self._levels.append(level)
            left = blinds.flipped >> height & 1
            level = list(map(node_hash, level[left::2], level[1 - left :: 2]))
        [self.root] = level

    def listing(self, tenant: int) -> Listing:
        path = [level[tenant >> height ^ 1] for height, level in enumerate(self._levels)]
        return Listing(self._tenants[tenant].root.size, self._blind(tenant), path)

    def _blind(self, tenant: int) -> bytes:
        return self._blinds.of(b"listing", self._leaf, tenant)


def name_salt(tenant_salt: str) -> bytes:
    """The tenant is given this. Its own salt also keys its bindings, and stays with the server."""
    return hashlib.sha256(b"name in the directory\0" + tenant_salt.encode()).digest()
