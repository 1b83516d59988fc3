"""A tree of ten million responses and a year of leaves, of which only as much is written as its proofs need.

Every row that a chosen response's proof reads is there, so the proof has its full length, and verifies. A subtree with
no such response in it gets a random hash. Around those rows, each table has a tenth of its others. So its B-trees are
at most one level lower than the whole log's would be.
"""

import bisect
import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, TableClause, insert

from tenure.engine.audit.log.store import insert_rows
from tenure.engine.audit.log.tables import outcomes, stored_requests, tenants
from tenure.engine.audit.records.identity import Identity
from tenure.engine.audit.replay.results import verdicts
from tenure.engine.audit.tree import tables
from tenure.engine.audit.tree.entry_tree import full_subtrees, row_of
from tenure.engine.audit.tree.growing import LEAF_MS, Growth
from tenure.engine.audit.tree.tables import LEAST_STORED
from tenure.engine.audit.writing import Database
from tenure.verify.entries import Entry, Frontier, Subtree, joined

_START = 1_700_000_000_000
_THINNING = 10


class MadeUpTenant(NamedTuple):
    name: str
    pseudonym: str


def entry_at(number: int) -> Entry:
    digest = hashlib.sha256(number.to_bytes(8, signed=True)).digest()
    return Entry(
        request_id=f"req_{digest[:16].hex()}",
        started=_START + number * LEAF_MS,
        outcome="completed",
        delivered_tokens=64,
        verdict="clean",
        differed=False,
        disclosed=False,
        receipt=digest,
    )


def add_tenants(database: Database, count: int) -> list[MadeUpTenant]:
    """Returns them in the directory's order. All but the first have an entry."""
    alike = {"created": _START, "prefix_cache": 1, "speculation": 1, "user_caches": 0}
    rows = [{"name": f"t{n}", **alike, **Identity.new(f"t{n}")._asdict()} for n in range(count)]
    made = [MadeUpTenant(row["name"], row["pseudonym"]) for row in sorted(rows, key=lambda row: row["pseudonym"])]
    with database.write() as connection:
        connection.execute(insert(tenants), rows)
    with database.read() as connection:
        growth = Growth(connection)
        for number, tenant in enumerate(made[1:], 1):
            growth.enter(tenant.pseudonym, {-number: entry_at(-number)})
    with growth.stored(database):
        return made


def add_entries(database: Database, tenant: MadeUpTenant, numbers: range) -> None:
    with database.read() as connection:
        growth = Growth(connection)
        growth.enter(tenant.pseudonym, {number: entry_at(number) for number in numbers})
    with growth.stored(database):
        pass


def write_thin_tree(
    database: Database, tenant: MadeUpTenant, *, responses: int, leaves: int, provable: Sequence[int]
) -> None:
    """The tenant is the directory's first. Both sizes are multiples of the smallest subtree that is stored."""
    with database.write() as connection:
        for (trigger,) in connection.exec_driver_sql("SELECT name FROM sqlite_master WHERE type = 'trigger'").all():
            connection.exec_driver_sql(f"DROP TRIGGER {trigger}")
        connection.exec_driver_sql("PRAGMA cache_size = -200000")
        frontier, chosen = Frontier(), sorted(provable)
        frontier.subtrees = [_write_subtree(connection, *each, chosen) for each in full_subtrees(responses)]
        insert_rows(connection, tables.roots, [(0, leaves - 1, *msgspec.structs.astuple(frontier.root))])
        insert_rows(connection, tables.nodes, [(size, first, os.urandom(32)) for first, size in full_subtrees(leaves)])

        ids = "CASE n " + " ".join(f"WHEN {n} THEN '{entry_at(n).request_id}'" for n in chosen) + " END"
        _write_responses(connection, tenant, f"numbers(n) AS (VALUES {', '.join(f'({n})' for n in chosen)})", ids)
        _write_responses(connection, tenant, _every(_THINNING, responses), "'req_' || lower(hex(randomblob(16)))")
        started, digest = f"{_START} + n * {LEAF_MS}", "randomblob(32)"
        entry = f"0, n, n, 1, printf('req_%032x', n), {started}, 'completed', 64, 'clean', 0, 0, {digest}, NULL"
        _fill(connection, tables.entries, _every(_THINNING, responses), entry)
        _fill(connection, tables.roots, _every(_THINNING, leaves), f"0, n, n, 0, 0, {digest}")
        leaf = f"n, {started}, {digest}, {digest}, randomblob(16), '[]', x''"
        _fill(connection, tables.leaves, _every(_THINNING, leaves), leaf)
        _fill(connection, tables.leaves, f"numbers(n) AS (VALUES ({leaves - 1}))", leaf)
        for size in (1 << height for height in range(LEAST_STORED.bit_length() - 1, leaves.bit_length())):
            _fill(connection, tables.nodes, _every(_THINNING * size, leaves - size), f"{size}, n, {digest}")
            _fill(connection, tables.subtrees, _every(_THINNING * size, responses), f"0, {size}, n, 0, 0, {digest}")
    database.fold()
    database.close()  # so that the proofs begin with none of it in SQLite's cache


def _write_subtree(connection: Connection, first: int, size: int, chosen: list[int]) -> Subtree:
    if size == 1:
        insert_rows(connection, tables.entries, [row_of(entry_at(first), tenant=0, number=first, request=first)])
        return entry_at(first).subtree
    if size < LEAST_STORED or bisect.bisect_left(chosen, first) < bisect.bisect_left(chosen, first + size):
        halves = (_write_subtree(connection, start, size // 2, chosen) for start in (first, first + size // 2))
        subtree = joined(*halves)
    else:
        subtree = Subtree(size, entry_at(first).started, entry_at(first + size - 1).started, os.urandom(32))
    if size >= LEAST_STORED:
        insert_rows(connection, tables.subtrees, [(0, size, first, subtree.earliest, subtree.latest, subtree.hash)])
    return subtree


def _write_responses(connection: Connection, tenant: MadeUpTenant, numbers: str, request_id: str) -> None:
    asked = f"{request_id}, {_START} + n * {LEAF_MS}, '{tenant.pseudonym}', 'key', NULL, NULL, 'model', 128, NULL, 192"
    _fill(connection, stored_requests, numbers, f"1, 2 * n + 1, 0, n, {asked}")
    _fill(connection, outcomes, numbers, "1, 2 * n + 2, 0, n, 'completed', NULL, 64, 64, 128, 0")
    _fill(connection, verdicts, numbers, "n, 1, 'clean', NULL, 0")


def _every(step: int, stop: int) -> str:
    return f"RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + {step} FROM numbers WHERE n + {step} < {stop})"


def _fill(connection: Connection, table: TableClause, numbers: str, row: str) -> None:
    """Adds a row for each of the `numbers`, unless it is there already."""
    columns = ", ".join(table.c.keys())
    connection.exec_driver_sql(
        f"WITH {numbers} INSERT OR IGNORE INTO {table.name} ({columns}) SELECT {row} FROM numbers"
    )
