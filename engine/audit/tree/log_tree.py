"""The tree that witnesses see: its leaves, its roots, and the two kinds of proof of RFC 6962."""

import functools
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, bindparam, func, select

from tenure.engine.audit.errors import DamagedTree
from tenure.engine.audit.log.store import insert_rows
from tenure.engine.audit.tree.tables import LEAST_STORED, leaves, nodes
from tenure.verify.leaves import Leaf
from tenure.verify.merkle import EMPTY_ROOT, left_size, node_hash

_SIZE = select(func.coalesce(func.max(leaves.c.number) + 1, 0))
_NODE = select(nodes.c.hash).where(nodes.c.size == bindparam("size"), nodes.c.first == bindparam("first"))
_LEAVES = select(leaves).where(leaves.c.number >= bindparam("first"), leaves.c.number < bindparam("stop"))


class StoredLeaf(NamedTuple):
    """A leaf, with what is needed to open it."""

    leaf: Leaf
    seed: bytes  # of its blinds
    heads: str  # those that have moved since the leaf before, as JSON
    blocks: bytes  # of its directory


class LogTree:
    """It remembers what it has read, so it serves one transaction."""

    def __init__(self, connection: Connection) -> None:
        self.size: int = connection.execute(_SIZE).scalar_one()
        self._connection = connection
        self._leaves: dict[int, StoredLeaf] = {}
        self._hash = functools.cache(self._hash_of)

    def leaf(self, number: int) -> Leaf:
        return self.stored(number).leaf

    def stored(self, number: int) -> StoredLeaf:
        if number not in self._leaves:
            first = number - number % LEAST_STORED
            rows = self._connection.execute(_LEAVES, {"first": first, "stop": first + LEAST_STORED})
            self._leaves |= {row[0]: StoredLeaf(Leaf(*row[1:4]), *row[4:]) for row in rows}
        if number not in self._leaves:
            raise DamagedTree(f"leaf {number} is missing")
        return self._leaves[number]

    def root(self, size: int) -> bytes:
        return self._hash(0, size) if size else EMPTY_ROOT

    def inclusion(self, number: int, *, size: int) -> list[bytes]:
        path, first = list[bytes](), 0
        while size > 1:
            split = left_size(size)
            if number < first + split:
                path.append(self._hash(first + split, size - split))
                size = split
            else:
                path.append(self._hash(first, split))
                first, size = first + split, size - split
        return path[::-1]

    def consistency(self, *, old_size: int, size: int) -> list[bytes]:
        proof, first = list[bytes](), 0
        while 0 < old_size < first + size:
            split = left_size(size)
            if old_size <= first + split:
                proof.append(self._hash(first + split, size - split))
                size = split
            else:
                proof.append(self._hash(first, split))
                first, size = first + split, size - split
        if first:  # otherwise the old tree is a whole subtree of the new one, and the verifier has its root
            proof.append(self._hash(first, size))
        return proof[::-1]

    def append(self, stored: StoredLeaf) -> None:
        insert_rows(self._connection, leaves, [(self.size, *msgspec.structs.astuple(stored.leaf), *stored[1:])])
        self._leaves[self.size] = stored
        self.size, size = self.size + 1, LEAST_STORED
        while self.size % size == 0:
            first = self.size - size
            insert_rows(self._connection, nodes, [(size, first, self._joined(first, size))])
            size *= 2

    def _hash_of(self, first: int, size: int) -> bytes:
        if size == 1:
            return self.leaf(first).hash
        if size < LEAST_STORED or size.bit_count() > 1:
            return self._joined(first, size)
        if not (stored := self._connection.scalar(_NODE, {"size": size, "first": first})):
            raise DamagedTree(f"the hash of {size} leaves from {first} on is missing")
        return bytes(stored)

    def _joined(self, first: int, size: int) -> bytes:
        split = left_size(size)
        return node_hash(self._hash(first, split), self._hash(first + split, size - split))
