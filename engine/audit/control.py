"""The control chain: admin actions, and the register of every other chain."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from tenure.engine.audit.chain import CONTROL_CHAIN, Head
from tenure.engine.audit.database import Database
from tenure.engine.audit.facts import note
from tenure.engine.audit.store import append_facts
from tenure.engine.audit.tables import notes

CHAIN_OPENED = "chain_opened"
CHAIN_CLOSED = "chain_closed"


class Change(NamedTuple):
    """A transaction in which a change and its record commit together, or not at all."""

    connection: Connection
    actor: str

    def record(self, kind: str, request: int | None = None, /, **detail: object) -> int:
        fact = note(kind, actor=self.actor, request=request, **detail)
        return append_facts(self.connection, CONTROL_CHAIN, [fact]).seq


@contextmanager
def change(database: Database, actor: str) -> Iterator[Change]:
    with database.exclusive() as connection:
        yield Change(connection, actor)


class Registration(NamedTuple):
    chain: int
    opened: int
    detail: dict[str, Any]
    end: Head | None = None  # None while the chain is open
    closed: int | None = None
    fenced: bool = False


def open_chain(change: Change, /, **detail: object) -> Head:
    """A chain's number is that of the control record that registers it."""
    return Head(change.record(CHAIN_OPENED, **detail))


def close_chain(change: Change, head: Head, *, fenced: bool) -> None:
    change.record(CHAIN_CLOSED, chain=head.chain, seq=head.seq, hash=head.hash, fenced=fenced)


def registrations(connection: Connection) -> list[Registration]:
    entries = select(notes.c.seq, notes.c.time, notes.c.kind, notes.c.detail).where(
        notes.c.chain == CONTROL_CHAIN, notes.c.kind.in_([CHAIN_OPENED, CHAIN_CLOSED])
    )
    chains: dict[int, Registration] = {}
    for seq, time, kind, text in connection.execute(entries.order_by(notes.c.seq)):
        with suppress(LookupError, TypeError, ValueError):  # an altered record, which its link will show
            detail = dict(json.loads(text))
            if kind == CHAIN_OPENED:
                chains[seq] = Registration(seq, int(time), detail)
            else:
                end = Head(int(detail["chain"]), int(detail["seq"]), detail["hash"])
                chains[end.chain] = chains[end.chain]._replace(end=end, closed=int(time), fenced=detail["fenced"])
    return list(chains.values())
