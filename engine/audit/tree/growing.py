"""Adds entries and leaves to the tree.

Each change is worked out in a read, and stored in a brief write, so that no token waits for it. The gateways of a
cluster all try, and a change is dropped if another was stored in between.
"""

import hashlib
import json
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from sqlalchemy import Connection, TableClause, Text, cast, delete, exists, func, insert, select, update

from tenure.engine.audit.log.control import EVERY_CHAIN
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.store import insert_rows
from tenure.engine.audit.log.tables import as_integer, links, tenants
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.tree import tables
from tenure.engine.audit.tree.directory import (
    SEED_BYTES,
    Blinds,
    Directory,
    Member,
    flipped_bits,
    members_at,
    name_salt,
)
from tenure.engine.audit.tree.entry_tree import AnyEntry, EntryTree, row_of
from tenure.engine.audit.tree.log_tree import LogTree, StoredLeaf
from tenure.engine.audit.tree.tables import LEAST_STORED, chains, members, roots, state
from tenure.verify.entries import NO_ENTRIES, AdapterEntry, Entry, Subtree
from tenure.verify.leaves import LEAF_SECONDS, Leaf, name_hash

LEAF_MS = 1000 * LEAF_SECONDS
_ATTEMPTS = 3

_EVERY_CHAIN = EVERY_CHAIN.subquery()
_earlier = links.alias("earlier")
_LAST_LINK = select(func.max(_earlier.c.first_seq)).where(_earlier.c.chain == _EVERY_CHAIN.c.chain)
HEADS = (  # each chain's last link, with its row of `chains`
    select(links.c.chain, as_integer(links.c.last_seq), cast(links.c.hash, Text))
    .select_from(_EVERY_CHAIN)
    .join(links, (links.c.chain == _EVERY_CHAIN.c.chain) & (links.c.first_seq == _LAST_LINK.scalar_subquery()))
    .outerjoin(chains, chains.c.chain == links.c.chain)
)
_MOVED_HEADS = HEADS.where(as_integer(links.c.last_seq) > func.coalesce(chains.c.committed, 0)).order_by(links.c.chain)
_NEWCOMERS = (
    select(tenants.c.name, tenants.c.salt, tenants.c.pseudonym)
    .where(~exists().where(members.c.pseudonym == tenants.c.pseudonym))
    .order_by(tenants.c.pseudonym)
)


class Growth:
    """One change to the tree. It also takes any new tenants into the directory."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._revision = connection.execute(select(state.c.revision)).scalar_one()
        self._rows = defaultdict[TableClause, list[tuple[object, ...]]](list)
        self.tree = LogTree(connection)
        self.newcomers: list[Member] = []
        self._numbers: dict[str, int] = {}
        count = connection.execute(select(func.coalesce(func.max(members.c.tenant) + 1, 0))).scalar_one()
        for number, (name, salt, pseudonym) in enumerate(connection.execute(_NEWCOMERS), count):
            self.newcomers.append(Member(name_hash(name, name_salt(salt)), NO_ENTRIES))
            self._numbers[pseudonym] = number
            self._rows[members].append((number, pseudonym, self.newcomers[-1].name, self.tree.size))

    def enter(self, pseudonym: str, entries: Mapping[int, Entry], adapters: Iterable[AdapterEntry] = ()) -> None:
        """Adds entries, by their requests' keys, for a tenant that exists. Call it once for each tenant."""
        named = select(members.c.tenant).where(members.c.pseudonym == pseudonym)
        tenant = self._numbers[pseudonym] if pseudonym in self._numbers else self._connection.scalars(named).one()
        frontier = EntryTree(self._connection, tenant).frontier()
        new: list[tuple[int | None, AnyEntry]] = [*entries.items(), *((None, each) for each in adapters)]
        for number, (request, entry) in enumerate(new, frontier.root.size):
            self._rows[tables.entries].append(row_of(entry, tenant=tenant, number=number, request=request))
            for full in frontier.append(entry.subtree):
                if full.size >= LEAST_STORED:
                    self._rows[tables.subtrees].append((tenant, full.size, number + 1 - full.size, *_bounds(full)))
        self._rows[roots].append((tenant, self.tree.size, frontier.root.size, *_bounds(frontier.root)))

    @contextmanager
    def stored(self, database: Database) -> Iterator[Connection | None]:
        """Yields the transaction that stores it, or None if another change came first."""
        with database.write() as connection:
            is_next = update(state).where(state.c.revision == self._revision).values(revision=self._revision + 1)
            if not connection.execute(is_next).rowcount:
                yield None
                return
            if changed := [row[0] for row in self._rows.get(roots, ())]:  # no leaf has used these roots yet
                connection.execute(delete(roots).where(roots.c.leaf == self.tree.size, roots.c.tenant.in_(changed)))
            for table, rows in self._rows.items():
                insert_rows(connection, table, rows)
            yield connection


def add_leaf(database: Database, now: int, *, even_if_early: bool = False, size_before: int | None = None) -> int:
    """Adds the leaf for the present few seconds, unless it is there, and returns the tree's size.

    The leaf's time is rounded, since a delay shows load. If the last leaf's time is later, another gateway's clock is
    ahead, or the clock was set back. It is the second if the tree still has the `size_before` of a few seconds ago.
    """
    time = now - now % LEAF_MS
    for _ in range(_ATTEMPTS):
        with database.read() as connection:
            growth = Growth(connection)
            size = growth.tree.size
            last = growth.tree.leaf(size - 1).time if size else 0
            if not even_if_early and (last == time or (last > time and size != size_before)):
                return size
            moved, seed = [Head(*row) for row in connection.execute(_MOVED_HEADS)], secrets.token_bytes(SEED_BYTES)
            tenants = members_at(connection, size) + growth.newcomers
            directory, blocks = Directory(Blinds(seed), flipped_bits(connection)).hashed(tenants)
        heads = json.dumps(moved, separators=(",", ":"))
        leaf = Leaf(time, chains_hash(Blinds(seed), heads), directory)
        with growth.stored(database) as writing:
            if writing:
                LogTree(writing).append(StoredLeaf(leaf, seed, heads, blocks))
                for head in moved:
                    note_progress(writing, head.chain, committed=head.seq)
                return size + 1
    return size


def chains_hash(blinds: Blinds, heads: str) -> bytes:
    return hashlib.sha256(blinds.of(b"chains") + heads.encode()).digest()


def note_progress(connection: Connection, chain: int, **seqs: int) -> None:
    """Sets the chain's `committed` or its `seen`."""
    if not connection.execute(update(chains).where(chains.c.chain == chain).values(seqs)).rowcount:
        connection.execute(insert(chains).values({"chain": chain, "committed": 0, "seen": 0} | seqs))


def _bounds(subtree: Subtree) -> tuple[int, int, bytes]:
    return subtree.earliest, subtree.latest, subtree.hash
