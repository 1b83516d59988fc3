"""One leaf's directory of tenants. Little of it is stored, since the leaf's seed and the tenants' roots give it again.

It is hashed in *blocks* of neighbouring tenants. A leaf keeps their hashes, so a proof reads only its tenant's block.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select

from tenure.engine.audit.errors import DamagedTree
from tenure.engine.audit.tree.tables import members, roots, state
from tenure.verify.entries import NO_ENTRIES, Subtree
from tenure.verify.leaves import DIRECTORY_SIZE, Listing, listing_hash
from tenure.verify.merkle import HASH_BYTES, node_hash

SEED_BYTES = 16

_IN_A_BLOCK = range(8)  # the heights of the nodes
_ABOVE_BLOCKS = range(_IN_A_BLOCK.stop, DIRECTORY_SIZE.bit_length() - 1)
_BLOCK_SIZE = 1 << len(_IN_A_BLOCK)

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
    .where(members.c.first_leaf <= bindparam("leaf"), members.c.tenant.between(bindparam("first"), bindparam("last")))
    .order_by(members.c.tenant)
)


class Member(NamedTuple):
    name: bytes  # from `name_hash`
    root: Subtree


def members_at(connection: Connection, leaf: int, tenants: range = range(DIRECTORY_SIZE)) -> list[Member]:
    rows = connection.execute(_MEMBERS, {"leaf": leaf, "first": tenants[0], "last": tenants[-1]}).all()
    return [Member(row[0], Subtree(*row[1:]) if row[1] else NO_ENTRIES) for row in rows]


def block_of(tenant: int) -> range:
    first = tenant - tenant % _BLOCK_SIZE
    return range(first, first + _BLOCK_SIZE)


def flipped_bits(connection: Connection) -> int:
    """A tenant's number in the directory is its count with these bits flipped, which hides how many came before it."""
    if not isinstance(flipped := connection.scalar(select(state.c.flipped)), int):
        raise DamagedTree(f"the row of {state.name} is missing or was altered")
    return flipped


class Blinds:
    """One leaf's numbers that look random to tenants. They hide nothing from those who can read the database.

    Each leaf has a seed of its own, so that two copies of a log share none, and an old snapshot opens no later leaf.
    """

    def __init__(self, seed: bytes) -> None:
        self._keyed = hashlib.blake2s(key=seed)

    def of(self, purpose: bytes, *numbers: int) -> bytes:
        digest = self._keyed.copy()
        digest.update(purpose + struct.pack(f">{len(numbers)}Q", *numbers))
        return digest.digest()


class Directory:
    def __init__(self, blinds: Blinds, flipped: int) -> None:
        self._blinds = blinds
        self._flipped = flipped

    def hashed(self, tenants: Sequence[Member]) -> tuple[bytes, bytes]:
        """The directory's root, and the hashes of its blocks as the leaf stores them: none if there is only one."""
        firsts = range(0, len(tenants), _BLOCK_SIZE)
        blocks = [self._block(first, tenants[first : first + _BLOCK_SIZE])[-1][0] for first in firsts]
        return self._levels(blocks, _ABOVE_BLOCKS, first=0)[-1][0], b"".join(blocks) if len(blocks) > 1 else b""

    def listing(self, tenant: int, neighbours: Sequence[Member], blocks: bytes) -> Listing:
        """`neighbours` are the tenants of its block, itself included."""
        place = tenant % _BLOCK_SIZE
        *lower, own = self._block(tenant - place, neighbours)
        stored = [blocks[start : start + HASH_BYTES] for start in range(0, len(blocks), HASH_BYTES)]
        *upper, _ = self._levels(stored or own, _ABOVE_BLOCKS, first=0)
        path = [level[place >> height ^ 1] for height, level in zip(_IN_A_BLOCK, lower, strict=True)]
        path += [level[tenant >> height ^ 1] for height, level in zip(_ABOVE_BLOCKS, upper, strict=True)]
        return Listing(neighbours[place].root.size, self._blinds.of(b"listing", tenant), path)

    def _block(self, first: int, tenants: Sequence[Member]) -> list[list[bytes]]:
        listings = [
            listing_hash(blind=self._blinds.of(b"listing", tenant), name=name, root=root)
            for tenant, (name, root) in enumerate(tenants, first)
        ]
        return self._levels(listings, _IN_A_BLOCK, first=first)

    def _levels(self, lowest: list[bytes], heights: range, *, first: int) -> list[list[bytes]]:
        """The nodes of each of those heights, from above the tenant `first` on, and then the one above them all."""
        levels = [list(lowest)]
        for height in heights:
            level, left = levels[-1], self._flipped >> height & 1
            while len(level) % 2 or not level:
                level.append(self._blinds.of(b"unused", height, (first >> height) + len(level)))
            levels.append(list(map(node_hash, level[left::2], level[1 - left :: 2])))
        return levels


def name_salt(tenant_salt: str) -> bytes:
    """The tenant is given this. Its own salt also keys its bindings, and stays with the server."""
    return hashlib.sha256(b"name in the directory\0" + tenant_salt.encode()).digest()
