"""Gives the space of deleted rows back to the disk, without stopping a server that is using the database."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sqlalchemy import Connection, TableClause
from sqlalchemy.exc import OperationalError

from tenure.engine.audit.errors import cause_of
from tenure.engine.audit.log.control import registrations
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.sqlite_file import FileWatch
from tenure.engine.audit.log.tables import ARCHIVED_TABLES
from tenure.engine.audit.replay.catch_up import restamp, schema_stamp

_BRIEF_REWRITE_BYTES = 64 << 20  # this much is rewritten in about a second, which a running server can wait for
_PAGES_AT_ONCE = 2_000
_FOLD_ATTEMPTS = 5
_INCREMENTAL = 2  # SQLite's auto_vacuum mode
_REUSED = "The freed space will be reused, but is not back on the disk"
_SERVING = f"{_REUSED}: that would hold up the running server. Run this again while it is stopped."
_IN_WAL = "A long query is reading them. They will be overwritten once it ends."


@contextmanager
def in_turn() -> Iterator[None]:
    """Wraps one of many short writes. A pause follows, in which a writer that polls for SQLite's lock can take it."""
    yield
    time.sleep(0.005)


def give_back(database: Database, erased_from: Sequence[TableClause] = ()) -> str | None:
    """Returns None, or why the space of the rows that were archived could not be given back.

    With `erased_from`, it is about the rows deleted from those tables, of which no copy may stay in the files.
    """
    tables, erasing = [table.name for table in erased_from or ARCHIVED_TABLES], bool(erased_from)
    with database.read() as connection:
        is_serving = any(not boot.end for boot in registrations(connection))
    try:
        if not database.file:
            return _on_postgresql(database, tables, is_serving, erasing)
        reason = None if erasing else _shrink_sqlite(database, is_serving)  # SQLite overwrites a row as it deletes it
        is_folded = _fold_sqlite(database)
        return reason if is_folded or not erasing else _IN_WAL
    except OperationalError as error:  # there is no room for the rewrite, or a long query holds the table
        return f"{_REUSED}: {cause_of(error)}."


def _shrink_sqlite(database: Database, is_serving: bool) -> str | None:
    with database.read() as connection:
        mode, free, pages, size = (
            _pragma(connection, name) for name in ("auto_vacuum", "freelist_count", "page_count", "page_size")
        )
    if mode == _INCREMENTAL:
        for _ in range(0, free, _PAGES_AT_ONCE):
            with in_turn(), database.maintenance() as connection:
                shrink = f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})"
                _run_script(connection, f"BEGIN IMMEDIATE; {FileWatch.shrinking(connection)}; {shrink}; COMMIT")
    elif free:  # a file of format 1 cannot shrink until it has been rewritten once
        if is_serving and (pages - free) * size > _BRIEF_REWRITE_BYTES:
            return _SERVING
        with database.maintenance() as connection:
            stamp = schema_stamp(connection)
            # The file must not be checkpointed between these, or a server would see the notice too early.
            connection.exec_driver_sql("PRAGMA wal_autocheckpoint = 0")
            _run_script(connection, f"{FileWatch.shrinking(connection)}; PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
            restamp(connection, stamp)  # VACUUM counts as a change of schema, though it alters no trigger
            connection.commit()
            connection.invalidate()
    return None


def _fold_sqlite(database: Database) -> bool:
    """Empties the write-ahead file into the database file, which is when that shrinks. Returns whether it could."""
    for _ in range(_FOLD_ATTEMPTS):
        with in_turn(), database.maintenance() as connection:
            connection.exec_driver_sql("PRAGMA busy_timeout = 300")  # every writer waits while this waits for a reader
            is_blocked = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]
            connection.invalidate()
        if not is_blocked:
            return True
        time.sleep(0.3)
    return False


def _pragma(connection: Connection, name: str) -> int:
    return int(connection.exec_driver_sql(f"PRAGMA {name}").scalar_one())


def _run_script(connection: Connection, script: str) -> None:
    """The driver runs only the first step of `incremental_vacuum`, unless it is part of a script."""
    try:
        connection.connection.driver_connection.executescript(script)  # type: ignore[union-attr]
    except connection.dialect.loaded_dbapi.Error as error:
        connection.invalidate()
        raise OperationalError(script, None, error) from error


def _on_postgresql(database: Database, tables: Sequence[str], is_serving: bool, erasing: bool) -> str | None:
    """A plain VACUUM frees only the end of a table. VACUUM FULL frees all, but locks the table while it is copied."""
    reason = None
    with database.maintenance() as connection:
        connection.exec_driver_sql("SET lock_timeout = '1s'")
        try:
            for table in tables:
                owned = f"SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = '{table}'::regclass"
                if not connection.exec_driver_sql(owned).scalar():
                    return f"{_REUSED}: only the tables' owner can do that."
                connection.exec_driver_sql(f"VACUUM (ANALYZE) {table}")
                live, whole = connection.exec_driver_sql(_SIZES.format(table)).one()
                if erasing:
                    connection.exec_driver_sql(f"VACUUM FULL {table}")
                elif is_serving and live > _BRIEF_REWRITE_BYTES:
                    reason = _SERVING if whole > 3 * live else reason
                elif whole > 2 * live:
                    connection.exec_driver_sql(f"VACUUM FULL {table}")
        finally:
            connection.invalidate()
    return reason


# An estimate of what a table's rows take, at 32 bytes of overhead each, and the size of its file.
_SIZES = """
    SELECT greatest(reltuples, 0) * (32 + (
               SELECT coalesce(sum(avg_width * (1 - null_frac)), 0) FROM pg_stats
               WHERE schemaname = relnamespace::regnamespace::text AND tablename = relname)),
           greatest(pg_relation_size(oid), pg_indexes_size(oid))
    FROM pg_class WHERE oid = '{}'::regclass
"""
