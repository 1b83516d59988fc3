"""The control chain: admin actions, and the register of every other chain."""

import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection, Row, Select, literal, select

from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.pseudonyms import logged_name
from tenure.engine.audit.log.store import append_facts, log_id
from tenure.engine.audit.log.tables import as_integer, notes
from tenure.engine.audit.records.actions import ChainClosed, ChainOpened, ForensicQuery, ModelSetup
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.facts import Head, Note
from tenure.engine.audit.records.signing import sign
from tenure.engine.audit.records.stored import Stored

D = TypeVar("D", bound=Stored, covariant=True)

# Naming every chain lets the database use its index of the notes.
EVERY_CHAIN = (
    select(notes.c.seq.label("chain"))
    .where(notes.c.chain == CONTROL_CHAIN, notes.c.kind == ChainOpened.kind)
    .union_all(select(literal(CONTROL_CHAIN)))
)


class Change(NamedTuple):
    """A transaction in which a change and its record commit together, or not at all."""

    connection: Connection
    actor: str

    def record(self, action: Stored, request: int | None = None) -> int:
        """Returns the record's seq. A `tenant` in the action is logged under its pseudonym."""
        fields = action.fields()
        if isinstance(tenant := fields.get("tenant"), str):
            fields["tenant"] = logged_name(self.connection, tenant)
        return self._append(action.kind, request, fields)

    def record_signed(self, key: Ed25519PrivateKey, action: Stored, **context: object) -> None:
        """The signature covers this log's name, so the record counts in no other log."""
        self._append(action.kind, None, sign(key, action, log=log_id(self.connection), **context))

    def open_chain(self, opened: ChainOpened) -> Head:
        """Registers a new chain. Its number is the seq of the control record that registers it."""
        return Head(self.record(opened))

    def close_chain(self, head: Head, *, fenced: bool = False) -> None:
        """Closing a chain again at the same head does nothing, so a commit that may have failed can be retried."""
        closes = entries(self.connection, ChainClosed, mentioning=head.hash)
        if not any(close.detail.chain == head.chain for close in closes):
            self.record(ChainClosed(*head, fenced))

    def _append(self, kind: str, request: int | None, fields: dict[str, Any]) -> int:
        fact = Note(kind, self.actor, request, json.dumps(fields, sort_keys=True))
        return append_facts(self.connection, CONTROL_CHAIN, [fact]).seq


@contextmanager
def change(database: Database, actor: str) -> Iterator[Change]:
    with database.exclusive() as connection:
        yield Change(connection, actor)


class Entry(NamedTuple, Generic[D]):
    seq: int
    time: int
    actor: str | None
    detail: D
    text: str  # the detail as it is stored, which is what a signature covers


def entries(
    connection: Connection, *types: type[D], mentioning: str | None = None, in_any_chain: bool = False
) -> list[Entry[D]]:
    """The control chain's records of those types, in order. `mentioning` is a value that their detail must have.

    One that cannot be read is left out, unless its type says what is then assumed. The survey reports it as damage.
    """
    return [
        Entry(row.seq, row.time, row.actor, detail, row.detail)
        for row, kind in _rows(connection, types, mentioning, in_any_chain)
        if (detail := kind.read(row.detail) or kind.assumed(row.seq))
    ]


def has_more_than_questions(connection: Connection, *, after: int) -> bool:
    newer = select(notes.c.seq).where(notes.c.chain == CONTROL_CHAIN, notes.c.seq > after)
    return connection.scalar(newer.where(notes.c.kind != ForensicQuery.kind).limit(1)) is not None


def unreadable(connection: Connection, *types: type[Stored]) -> Iterator[str]:
    for row, kind in _rows(connection, types, None, in_any_chain=True):
        if not kind.read(row.detail):
            yield f"Chain {row.chain}: record {row.seq} ({row.kind}) was altered, or needs a newer version of Tenure."


def _rows(
    connection: Connection, types: Sequence[type[D]], mentioning: str | None, in_any_chain: bool
) -> list[tuple[Row[Any], type[D]]]:
    kinds = {each.kind: each for each in types}
    query = _select_kinds(tuple(kinds), in_any_chain)
    if mentioning is not None:
        query = query.where(notes.c.detail.contains(json.dumps(mentioning), autoescape=True))
    return [(row, kinds[row.kind]) for row in connection.execute(query)]


@functools.cache  # building the query takes longer than running it
def _select_kinds(kinds: tuple[str, ...], in_any_chain: bool) -> Select[*tuple[Any, ...]]:
    numbers = (as_integer(notes.c[name]).label(name) for name in ("seq", "time"))
    query = select(*numbers, *notes.c["chain", "kind", "actor", "detail"]).where(notes.c.kind.in_(kinds))
    return query.where(notes.c.chain.in_(EVERY_CHAIN if in_any_chain else [CONTROL_CHAIN])).order_by(notes.c.seq)


class Registration(NamedTuple):
    chain: int
    opened: int
    detail: ChainOpened
    end: Head | None = None  # None while the chain is open
    closed: int | None = None
    fenced: bool = False
    closed_by: int | None = None  # the seq of the control record that closes the chain

    @property
    def serves(self) -> bool:
        """Whether the chain is a server's or a gateway's. Only those deliver output and sign checkpoints."""
        return not self.detail.worker

    @property
    def models(self) -> dict[str, ModelSetup]:
        """What the boot logged of each model, by its name."""
        if self.detail.models or not (settings := self.detail.settings):
            return self.detail.models
        return {(settings.get("served_model_name") or [settings.get("model")])[0]: self.detail}


def setup_of(connection: Connection, chain: int, model: str) -> ModelSetup | None:
    """What one boot logged of one of its models. It reads no other boot's record."""
    opening = notes.c.chain == CONTROL_CHAIN, notes.c.seq == chain, notes.c.kind == ChainOpened.kind
    opened = ChainOpened.read(connection.scalar(select(notes.c.detail).where(*opening)) or "")
    return opened and (opened.models.get(model) if opened.models else opened)


def registrations(connection: Connection) -> list[Registration]:
    chains: dict[int, Registration] = {}
    for seq, time, _, detail, _ in entries(connection, ChainOpened, ChainClosed):
        if isinstance(detail, ChainOpened):
            chains[seq] = Registration(seq, time, detail)
        elif isinstance(detail, ChainClosed) and (boot := chains.get(detail.chain)):
            end = Head(detail.chain, detail.seq, detail.hash)
            chains[boot.chain] = boot._replace(end=end, closed=time, fenced=detail.fenced, closed_by=seq)
    return list(chains.values())
