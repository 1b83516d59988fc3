"""Brings the stored verdicts up to date. Any number of processes may do so at once."""

import functools

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import Connection

from tenure.engine.audit.chain import Head
from tenure.engine.audit.database import Database
from tenure.engine.audit.replay import results
from tenure.engine.audit.replay.follower import Follower
from tenure.engine.audit.replay.results import Cursor
from tenure.engine.audit.replay.state import ChainState
from tenure.engine.audit.store import has_head, read_head

RULES_VERSION = 1  # raise it when the rules or the state change, and every stored verdict is made again


def basis(connection: Connection, doubted_after: int | None) -> str:
    return f"{RULES_VERSION}/{schema_stamp(connection)}/{doubted_after}"


def doubt_of(cursor: Cursor | None) -> int | None:
    doubt = cursor.basis.rpartition("/")[2] if cursor else ""
    return int(doubt) if doubt.isdigit() else None


def schema_stamp(connection: Connection) -> str:
    """Changes whenever a trigger is dropped or disabled, which is how SQL gets to alter the log.

    It is a tripwire that costs nothing, and no proof. `verify` is the proof.
    """
    if connection.dialect.name == "sqlite":
        return str(connection.exec_driver_sql("PRAGMA schema_version").scalar())
    triggers = (
        "SELECT md5(string_agg(xmin::text, ' ' ORDER BY oid)) FROM pg_trigger WHERE starts_with(tgname, 'audit_')"
    )
    return str(connection.exec_driver_sql(triggers).scalar())


def catch_up(database: Database, chain: int, doubted_after: int | None, *, rebuild: bool = False) -> None:
    """Judges everything that was in the chain at the time of the call."""
    with database.read() as connection:
        goal = read_head(connection, chain).seq
    while not _try_to_reach(database, chain, goal, doubted_after, rebuild):
        rebuild = False  # someone else got further, so go on from there


def _try_to_reach(database: Database, chain: int, goal: int, doubted_after: int | None, rebuild: bool) -> bool:
    with database.read() as connection:
        stored, wanted_basis = results.read_cursors(connection, chain).get(chain), basis(connection, doubted_after)
        follower = Follower(Head(chain), ChainState(), [], doubted_after)
        if stored and not rebuild and stored.basis == wanted_basis and has_head(connection, stored.head):
            if stored.head.seq >= goal:
                return True
            follower = _resume(connection, stored, doubted_after) or follower

    if not follower.head.seq:
        with database.exclusive() as connection:
            results.forget(connection, chain)
        stored = None

    while True:
        with database.read() as connection:
            findings = follower.advance(connection, goal)
        if findings is None:
            return True
        state = _states().dump_json(follower.state).decode()
        with database.exclusive() as connection:  # brief, because a server's log waits for it
            if results.read_cursors(connection, chain).get(chain) != stored:
                return False
            follower.problems = follower.problems + results.alterations(connection, stored)
            results.save_findings(connection, chain, findings)
            stored = Cursor(
                follower.head, wanted_basis, results.tally(connection, chain), follower.problems, follower.state.clean
            )
            results.save_cursor(connection, stored, state)


def _resume(connection: Connection, cursor: Cursor, doubted_after: int | None) -> Follower | None:
    try:
        state = _states().validate_json(results.read_state(connection, cursor.head.chain))
    except ValidationError:
        return None
    return Follower(cursor.head, state, cursor.problems, doubted_after)


@functools.cache
def _states() -> TypeAdapter[ChainState]:
    return TypeAdapter(ChainState)
