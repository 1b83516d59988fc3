"""Commits on PostgreSQL that return only once the server's synchronous standbys have them too.

PostgreSQL commits locally and then waits for its standbys. If that wait is cancelled, the backend is terminated or the
server restarts, the rows become visible although no standby may have them. A standby takes the write-ahead log in
order, so any later commit that it confirms vouches for those rows as well.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection

# None of these takes a snapshot, so the caller can still choose an isolation level. The warning of a cancelled wait
# must reach this client, and a broken connection must not leave its locks held.
_BEGIN = """
SHOW synchronous_standby_names;
SET LOCAL synchronous_commit = on;
SET LOCAL client_min_messages = warning;
SET LOCAL idle_in_transaction_session_timeout = '20s'
"""
# `remote_apply` is the one level above `on`, and differs from it only if there are standbys.
_BEFORE_COMMIT = """
SELECT pg_current_xact_id_if_assigned() IS NOT NULL;
SET LOCAL synchronous_commit TO DEFAULT;
SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') <> 'remote_apply'
"""
# A commit waits for standbys only if its transaction wrote to the write-ahead log. This does so and changes no table.
_WRITE_NOTHING = "SELECT pg_logical_emit_message(true, 'tenure', '')"


@contextmanager
def durable_transaction(connection: Connection) -> Iterator[None]:
    """Once the block has ended without an error, all that it wrote and all that it read is durable."""
    standbys = connection.exec_driver_sql(_BEGIN).scalar_one()
    yield
    if standbys:
        _demand_standbys(connection)
    while not _commit_is_confirmed(connection):
        connection.exec_driver_sql(_BEGIN)
        _demand_standbys(connection)


def _demand_standbys(connection: Connection) -> None:
    """A retry that finds its work already done writes nothing, but its caller is about to rely on what it found."""
    has_written = connection.exec_driver_sql(_BEFORE_COMMIT).scalar_one()
    if not has_written:
        connection.exec_driver_sql(_WRITE_NOTHING)


def _commit_is_confirmed(connection: Connection) -> bool:
    """A commit whose wait is cancelled succeeds, with only a warning. That has no code, and its text is translated."""
    driver: Any = connection.connection.driver_connection
    severities: list[str | None] = []

    def heed(notice: Any) -> None:
        severities.append(notice.severity_nonlocalized)

    driver.add_notice_handler(heed)
    try:
        connection.commit()
    finally:
        driver.remove_notice_handler(heed)
    return "WARNING" not in severities
