"""Lets SQL see archived page events: they are loaded into a temporary table, behind a view that hides the real one."""

import re
import sqlite3
import time
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import Connection

from tenure.engine.audit.archive.formats import EVENT_COLUMNS, EVENT_TEXTS, rows_of
from tenure.engine.audit.errors import TooSlow
from tenure.engine.audit.queries import responses
from tenure.engine.audit.queries.inquiry import Evidence

_COLUMNS = ", ".join(f"{name} {'TEXT' if name in EVENT_TEXTS else 'BIGINT'}" for name in EVENT_COLUMNS)
_VIEW = "CREATE TEMP VIEW page_events AS SELECT * FROM archived_events UNION ALL SELECT * FROM {}.page_events"
_ARCHIVED = "SELECT count(*) FROM audit_archived"
_ONE_REQUEST = r"\bfrom\s+page_events\s+where\s+request_id\s*=\s*'(\w+)'\s*(?:(?:and|group|order|limit)\b|[);]|\Z)"

Batches = Iterator[Iterable[tuple[Any, ...]]]


class ArchivedRows:
    """The archived page events that one query may need."""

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
            for rows in self._batches():
                connection.executemany(
                    f"INSERT INTO archived_events VALUES ({','.join('?' * len(EVENT_COLUMNS))})", rows
                )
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
            for rows in self._batches():
                for row in rows:
                    copy.write_row(row)
        connection.exec_driver_sql(view)
        connection.exec_driver_sql("SET TRANSACTION READ ONLY")

    def _require_same_view(self, archived: object) -> None:
        if archived != self._archived and "page_events" in self._query.lower():
            raise TooSlow("A segment was archived just as the query began. Ask again.")

    def _batches(self) -> Batches:
        archived, query = self._evidence.archived, self._query
        # In this shape of query, no row of another request can change the result.
        one = re.search(_ONE_REQUEST, query, re.IGNORECASE)
        if one and query.lower().count("page_events") == 1 and not re.search(r"\bor\b", query, re.IGNORECASE):
            if response := responses.response_named(self._evidence.connection, one[1]):
                yield archived.of_request(response.request, response.request_id)
            return
        for table in archived.tables():
            for start in range(0, len(table), 20_000):
                if time.monotonic() > self._deadline:
                    raise TooSlow(
                        "The query reached its time limit while the archived page events were being loaded. Raise the "
                        "limit, begin its WHERE with one request_id, or query the archive's Parquet files with DuckDB."
                    )
                yield rows_of(table.slice(start, 20_000))
