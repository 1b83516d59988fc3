"""The control chain: admin actions, and the register of every other chain."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.pseudonyms import logged_name
from tenure.engine.audit.log.store import append_facts
from tenure.engine.audit.log.tables import notes
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.facts import Head, note

CHAIN_OPENED = "chain_opened"
CHAIN_CLOSED = "chain_closed"
EVIDENCE_LOST = "evidence_lost"
BACKUP_RESTORED = "backup_restored"
CLOCK_STEPPED = "clock_stepped"
FORENSIC_QUERY = "forensic_query"
TENANT_CREATED = "tenant_created"
TENANT_SUSPENDED = "tenant_suspended"
TENANT_RESUMED = "tenant_resumed"
TENANT_CLOSED = "tenant_closed"
KEY_REVOKED = "key_revoked"
KEY_EXPIRY_SET = "key_expiry_set"
KEY_EXPIRED = "key_expired"
HOLD_PLACED = "hold_placed"
HOLD_RELEASED = "hold_released"
SIGNING_KEY_ROTATED = "signing_key_rotated"


class Change(NamedTuple):
    """A transaction in which a change and its record commit together, or not at all."""

    connection: Connection
    actor: str

    def record(self, kind: str, request: int | None = None, /, **detail: object) -> int:
        """A `tenant` in the detail is logged under its pseudonym."""
        if isinstance(tenant := detail.get("tenant"), str):
            detail["tenant"] = logged_name(self.connection, tenant)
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
    closed_by: int | None = None  # the seq of the control record that closes the chain

    @property
    def serves(self) -> bool:
        """Whether the chain is a server's or a gateway's. Only those deliver output and sign checkpoints."""
        return "worker" not in self.detail

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        """What the boot logged of each model, by its name. `detail` itself describes the first or only one."""
        if "models" in self.detail or "settings" not in self.detail:
            return dict(self.detail.get("models", {}))
        settings = self.detail["settings"]
        return {(settings.get("served_model_name") or [settings.get("model")])[0]: self.detail}


def open_chain(change: Change, /, **detail: object) -> Head:
    """Registers a new chain. Its number is the seq of the control record that registers it."""
    return Head(change.record(CHAIN_OPENED, **detail))


def close_chain(change: Change, head: Head, *, fenced: bool) -> None:
    change.record(CHAIN_CLOSED, chain=head.chain, seq=head.seq, hash=head.hash, fenced=fenced)


class Entry(NamedTuple):
    seq: int
    time: int
    kind: str
    detail: dict[str, Any]
    actor: str | None


def entries(connection: Connection, *kinds: str, mentioning: str | None = None) -> Iterator[Entry]:
    """The control chain's records of those kinds, in order. `mentioning` is a value that their detail must have."""
    query = select(notes.c.seq, notes.c.time, notes.c.kind, notes.c.detail, notes.c.actor).where(
        notes.c.chain == CONTROL_CHAIN, notes.c.kind.in_(kinds)
    )
    if mentioning is not None:
        query = query.where(notes.c.detail.contains(json.dumps(mentioning), autoescape=True))
    for seq, time, kind, text, actor in connection.execute(query.order_by(notes.c.seq)).all():
        with suppress(TypeError, ValueError):  # skip an altered record: its link will fail verification
            yield Entry(int(seq), int(time), kind, dict(json.loads(text)), actor)


def registrations(connection: Connection) -> list[Registration]:
    chains: dict[int, Registration] = {}
    for seq, time, kind, detail, _ in entries(connection, CHAIN_OPENED, CHAIN_CLOSED):
        with suppress(LookupError, TypeError, ValueError):  # skip an altered record, as `entries` does
            if kind == CHAIN_OPENED:
                chains[seq] = Registration(seq, time, detail)
            else:
                end = Head(int(detail["chain"]), int(detail["seq"]), detail["hash"])
                chains[end.chain] = chains[end.chain]._replace(
                    end=end, closed=time, fenced=detail["fenced"], closed_by=seq
                )
    return list(chains.values())
