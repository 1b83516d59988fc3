"""Checks the stored tree against itself, and the heads that it commits to against the chains.

An operator with every key can make all of this fit again, but only by changing leaves, which witnesses then refuse.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, Select, func, select

from tenure.engine.audit.errors import DamagedTree, hashing_stored_rows
from tenure.engine.audit.log.tables import tenants
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.times.period import Period
from tenure.engine.audit.tree.directory import Blinds, Directory, flipped_bits, members_at, name_salt
from tenure.engine.audit.tree.entry_tree import entry_of
from tenure.engine.audit.tree.growing import LEAF_MS, chains_hash
from tenure.engine.audit.tree.log_tree import LogTree
from tenure.engine.audit.tree.tables import LEAST_STORED, chains, entries, leaves, members, nodes, roots, subtrees
from tenure.verify.entries import Frontier, Subtree
from tenure.verify.excerpts import sampled
from tenure.verify.leaves import Leaf, name_hash
from tenure.verify.merkle import node_hash

_ROWS_AT_ONCE = 10_000
_NO_HEADS = "[]"
_HEADS = msgspec.json.Decoder(list[Head])


def contradicted_chains(
    connection: Connection, has_head: Callable[[Head], bool], lost: Sequence[Period]
) -> dict[int, str]:
    """The chains that no longer pass through a head that a leaf committed to, each with its problem.

    The log admits that it has lost the periods in `lost`, and clears nobody for them, so their leaves are left out.
    """
    found: dict[int, str] = {}
    query = select(leaves.c.number, leaves.c.heads).where(leaves.c.heads != _NO_HEADS)
    for since, until in lost:  # a leaf's time is rounded down
        query = query.where(~leaves.c.time.between((since or 0) - LEAF_MS, until))
    rows = _in_order(connection, query)
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        # In the order of the chains, so that each file of the archive is read once.
        for head, leaf in sorted((head, row.number) for row in batch for head in _readable_heads(row.heads)):
            if head.chain not in found and not has_head(head):
                found[head.chain] = (
                    f"Chain {head.chain} was cut or rewritten: it does not pass through its record {head.seq} as leaf "
                    f"{leaf} of the log's Merkle tree has it."
                )
    return found


def tree_problems(connection: Connection) -> Iterator[str]:
    """The first damage in each part of the tree."""
    for check in (_check_leaves, _check_entries, _check_directories):
        try:
            with hashing_stored_rows():
                check(connection)
        except DamagedTree as damage:
            yield str(damage)


def _check_leaves(connection: Connection) -> None:
    stored = _Levels(connection, select(nodes.c.first, nodes.c.hash))
    committed, frontier, size = dict[int, int](), list[bytes](), 0
    for number, time, chains_part, directory, seed, heads, _ in _in_order(connection, select(leaves)):
        if number != size:
            raise DamagedTree(f"leaf {size} is missing")
        if chains_hash(Blinds(seed), heads) != chains_part:
            raise DamagedTree(f"the heads in leaf {number} were altered")
        committed.update(head[:2] for head in _HEADS.decode(heads))
        size, full, top = size + 1, 2, Leaf(time, chains_part, directory).hash
        while size % full == 0:
            top = node_hash(frontier.pop(), top)
            if full >= LEAST_STORED and stored.next(full) != (size - full, top):
                raise DamagedTree(f"the {full} leaves from {size - full} on do not give their stored hash")
            full *= 2
        frontier.append(top)

    noted = connection.execute(select(chains.c.chain, chains.c.committed).where(chains.c.committed != 0))
    is_ahead = (connection.scalar(select(func.max(roots.c.leaf))) or 0) > size
    if is_ahead or {chain: seq for chain, seq in noted} != committed:
        raise DamagedTree(f"it ends after {size} leaves, and its other tables do not")


def _check_entries(connection: Connection) -> None:
    listed = members.outerjoin(tenants, tenants.c.pseudonym == members.c.pseudonym)
    named = select(members.c.tenant, members.c.name, tenants.c.name, tenants.c.salt).select_from(listed)
    for expected, (tenant, hashed, name, salt) in enumerate(_in_order(connection, named)):
        if tenant != expected or (name and name_hash(name, name_salt(salt)) != hashed):
            raise DamagedTree(f"tenant {expected} of its directory was removed or renamed")
        if not _entries_rehash(connection, tenant):
            whose = f"the tenant {name!r}" if name else "an erased tenant"
            raise DamagedTree(f"the entries of {whose} do not give their stored hashes")


def _entries_rehash(connection: Connection, tenant: int) -> bool:
    fields, frontier, size = Subtree.__struct_fields__, Frontier(), 0
    stored = _Levels(connection, select(subtrees.c.first, *subtrees.c[fields]).where(subtrees.c.tenant == tenant))
    own = _in_order(connection, select(entries).where(entries.c.tenant == tenant), by="number")
    for _, *root in _in_order(connection, select(roots.c.leaf, *roots.c[fields]).where(roots.c.tenant == tenant)):
        for row in itertools.islice(own, max(0, root[0] - size)):
            if row.number != size:
                return False
            size += 1
            for full in frontier.append(entry_of(row).subtree):
                place = size - full.size, *msgspec.structs.astuple(full)
                if full.size >= LEAST_STORED and stored.next(full.size) != place:
                    return False
        if frontier.root != Subtree(*root):
            return False
    return next(own, None) is None


def _check_directories(connection: Connection) -> None:
    """Those of the leaves that a statement opens. Each root of a tenant is known to be the start of its later ones."""
    tree, flipped = LogTree(connection), flipped_bits(connection)
    for number in sampled(tree.size) if tree.size else ():
        stored = tree.stored(number)
        hashed = Directory(Blinds(stored.seed), flipped).hashed(members_at(connection, number))
        if hashed != (stored.leaf.directory, stored.blocks):
            raise DamagedTree(f"the tenants' entries are not those that leaf {number} committed to")


class _Levels:
    """Reads the stored subtrees of each size from left to right, as hashing completes them."""

    def __init__(self, connection: Connection, query: Select[Any]) -> None:
        self._connection = connection
        self._query = query
        self._rows: dict[int, Iterator[Row[Any]]] = {}

    def next(self, size: int) -> tuple[object, ...]:
        if size not in self._rows:
            table = self._query.selected_columns[0].table
            self._rows[size] = _in_order(self._connection, self._query.where(table.c.size == size))
        return tuple(next(self._rows[size], ()))


def _in_order(connection: Connection, query: Select[Any], by: str | int = 0) -> Iterator[Any]:
    """Reads a page at a time, in the order of a column that is unique among the rows. No cursor stays open."""
    key = query.selected_columns[by]
    page = query = query.order_by(key).limit(_ROWS_AT_ONCE)
    while True:
        yield from (rows := connection.execute(page).all())
        if len(rows) < _ROWS_AT_ONCE:
            return
        page = query.where(key > rows[-1]._mapping[key])


def _readable_heads(text: str) -> list[Head]:
    """`tree_problems` names a leaf whose heads were altered."""
    try:
        return _HEADS.decode(text)
    except (TypeError, ValueError):
        return []
