"""Any read-only SQL, with limits on its time and on the size of its result."""

import math
import os
import re
import sqlite3
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from tenure.engine.audit.archive.formats import EVENT_COLUMNS, EVENT_TEXTS, rows_of
from tenure.engine.audit.errors import BadQuestion, TooSlow
from tenure.engine.audit.queries import responses
from tenure.engine.audit.queries.inquiry import Answer, Evidence, Inquiry
from tenure.engine.audit.times.period import Period

_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_DESCRIBING = {"table_info", "table_xinfo", "table_list", "index_list", "index_info"}
_LONGEST_VALUE = 16 << 20
_MOST_CHARACTERS = 256 << 20  # in a whole result, counting a number as eight

_COLUMNS = ", ".join(f"{name} {'TEXT' if name in EVENT_TEXTS else 'BIGINT'}" for name in EVENT_COLUMNS)
_VIEW = "CREATE TEMP VIEW page_events AS SELECT * FROM archived_events UNION ALL SELECT * FROM {}.page_events"
_ARCHIVED = "SELECT count(*) FROM audit_archived"
_ONE_REQUEST = r"\bfrom\s+page_events\s+where\s+request_id\s*=\s*'(\w+)'\s*(?:(?:and|group|order|limit)\b|[);]|\Z)"

Table = tuple[list[str], list[Any], bool]  # the columns, the rows, and whether there were more


def run_sql(inquiry: Inquiry, query: str, seconds: float = 30, limit: int = 100_000) -> Answer:
    if not query.strip(" \t\r\n;") or not query.replace("\n", "").replace("\r", "").replace("\t", "").isprintable():
        raise BadQuestion("The query is empty, or has a control character in it.")
    with inquiry.about("sql", Period(), query=_masked(query)) as evidence:
        archived = ArchivedRows(evidence, query, seconds)
        if inquiry.database.file:
            columns, rows, truncated = _on_sqlite(inquiry.database.file, archived, query, seconds, limit)
        elif archived.are_needed:
            with inquiry.database.write() as connection:
                archived.load_into_postgresql(connection)
                columns, rows, truncated = _on_postgresql(connection, query, seconds, limit)
        else:
            columns, rows, truncated = _on_postgresql(evidence.connection, query, seconds, limit)
        names = [name if name not in columns[:i] else f"{name}_{i + 1}" for i, name in enumerate(columns)]
        records = [dict(zip(names, map(_plain, row), strict=True)) for row in rows]
        # Any result can read as an all-clear, such as one row with a count of 0.
        return evidence.answer(clears=True, columns=names, rows=records, truncated=truncated)


class ArchivedRows:
    """The archived page events that a query may need. They go in a temporary table, whose view hides the real one."""

    def __init__(self, evidence: Evidence, query: str, seconds: float) -> None:
        self._evidence = evidence
        self._query = query
        self._deadline = time.monotonic() + seconds
        self._archived = evidence.connection.exec_driver_sql(_ARCHIVED).scalar()
        self.are_needed = bool(evidence.archived.segments) and "page_events" in query.lower()

    def load_into_sqlite(self, connection: sqlite3.Connection) -> None:
        connection.execute("BEGIN")
        self._require_same_view(connection.execute(_ARCHIVED).fetchone()[0])
        if self.are_needed:
            connection.execute(f"CREATE TEMP TABLE archived_events ({_COLUMNS})")
            marks = ",".join("?" * len(EVENT_COLUMNS))
            connection.executemany(f"INSERT INTO archived_events VALUES ({marks})", self._rows())
            connection.execute(_VIEW.format("main"))

    def load_into_postgresql(self, connection: Connection) -> None:
        """Takes a transaction that has just begun, and leaves it read-only."""
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        self._require_same_view(connection.exec_driver_sql(_ARCHIVED).scalar())
        home = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = 'page_events'::regclass"
        view = _VIEW.format(connection.exec_driver_sql(home).scalar())
        connection.exec_driver_sql(f"CREATE TEMP TABLE archived_events ({_COLUMNS}) ON COMMIT DROP")
        driver: Any = connection.connection.driver_connection
        with driver.cursor() as cursor, cursor.copy("COPY archived_events FROM STDIN") as copy:
            for row in self._rows():
                copy.write_row(row)
        connection.exec_driver_sql(view)
        connection.exec_driver_sql("SET TRANSACTION READ ONLY")

    def _require_same_view(self, archived: object) -> None:
        if archived != self._archived and "page_events" in self._query.lower():
            raise TooSlow("A segment was archived just as the query began. Ask again.")

    def _rows(self) -> Iterator[tuple[Any, ...]]:
        archived, query = self._evidence.archived, self._query
        # In this shape of query, no row of another request can change the result.
        one = re.search(_ONE_REQUEST, query, re.IGNORECASE)
        if one and query.lower().count("page_events") == 1 and not re.search(r"\bor\b", query, re.IGNORECASE):
            if response := responses.response_named(self._evidence.connection, one[1]):
                yield from archived.of_request(response.request, response.request_id)
            return
        for table in archived.tables():
            for start in range(0, len(table), 20_000):
                if time.monotonic() > self._deadline:
                    raise TooSlow(
                        "The query reached its time limit while the archived page events were being loaded. Raise the "
                        "limit, begin its WHERE with one request_id, or query the archive's Parquet files with DuckDB."
                    )
                yield from rows_of(table.slice(start, 20_000))


def _masked(query: str) -> str:
    """Masks strings and comments, except ids: a query may quote a customer's text, which must not be logged (A5)."""
    strings = r"""'(?:[^']|'')*'?|"[^"]*"?|--.*|/\*[\s\S]*?(?:\*/|$)|\$(\w*)\$[\s\S]*?\$\1\$"""
    return re.sub(strings, lambda text: text[0] if re.fullmatch(r"'(req|key)_[0-9a-f]+'", text[0]) else "?", query)


def _on_sqlite(file: Path, archived: ArchivedRows, query: str, seconds: float, limit: int) -> Table:
    def authorise(action: int, subject: str | None, *_: object) -> int:
        allowed = action in _READING or (action == sqlite3.SQLITE_PRAGMA and subject in _DESCRIBING)
        # SQLite reports a table-valued function, such as json_each, as this update. The connection is still read-only.
        allowed |= action == sqlite3.SQLITE_UPDATE and subject == "sqlite_master"
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

    def fetch() -> Table:
        cursor = connection.execute(query)
        return [column[0] for column in cursor.description or ()], *_first_rows(cursor, limit)

    connection = sqlite3.connect(
        f"{file.absolute().as_uri()}?mode=ro", uri=True, check_same_thread=False, isolation_level=None
    )
    with closing(connection), ThreadPoolExecutor(1, initializer=_lower_priority) as thread:
        archived.load_into_sqlite(connection)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LONGEST_VALUE)
        connection.set_authorizer(authorise)
        table = thread.submit(fetch)
        try:
            return table.result(seconds)
        except TimeoutError as error:
            raise _too_slow(seconds) from error
        except sqlite3.Error as error:
            why = "Only a query that reads is allowed." if "authoriz" in str(error) else f"The query failed: {error}"
            raise BadQuestion(why) from error
        finally:
            while not table.done():  # an interrupt is lost if it comes before the query has begun
                connection.interrupt()
                wait([table], 0.01)


def _lower_priority() -> None:
    """SQLite runs the query in the server's process, where requests come first. Only Linux has per-thread priority."""
    if sys.platform == "linux":
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


def _first_rows(cursor: Iterable[Any], limit: int) -> tuple[list[Any], bool]:
    rows: list[Any] = []
    characters = 0
    for row in cursor:
        if len(rows) == limit or characters > _MOST_CHARACTERS:
            return rows, True
        rows.append(row)
        characters += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
    return rows, False


def _on_postgresql(connection: Connection, query: str, seconds: float, limit: int) -> Table:
    import psycopg

    connection.exec_driver_sql(f"SET LOCAL statement_timeout = {math.ceil(seconds * 1000)}")
    driver: Any = connection.connection.driver_connection
    try:
        # A named cursor takes one statement, and only a query, so nothing can end the read-only transaction.
        with driver.cursor("question") as cursor:
            cursor.execute(query.rstrip(" \t\r\n;"))
            return [column.name for column in cursor.description], *_first_rows(cursor.fetchmany(limit + 1), limit)
    except psycopg.errors.QueryCanceled as error:
        raise _too_slow(seconds) from error
    except psycopg.Error as error:
        raise BadQuestion(f"The query failed, or does not only read: {str(error).splitlines()[0]}") from error


def _too_slow(seconds: float) -> TooSlow:
    return TooSlow(f"The query was stopped at its time limit of {seconds:g} s. Narrow it, or raise the limit.")


def _plain(value: object) -> object:
    if isinstance(value, Decimal):
        value = int(value) if value.is_finite() and value == int(value) else float(value)
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return value.hex() if isinstance(value, bytes) else str(value)
