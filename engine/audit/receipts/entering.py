"""Gives a response its entry in the tree once it has been judged, and another whenever its receipt would change."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import BindParameter, Connection, Row, bindparam, delete, insert, select, update
from sqlalchemy.exc import OperationalError

from tenure.engine.audit.errors import DamagedTree, cause_of
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.tables import requests, tenants
from tenure.engine.audit.queries import responses as sql
from tenure.engine.audit.queries import unentered
from tenure.engine.audit.receipts.documents import Receipt
from tenure.engine.audit.receipts.issuing import receipts_of
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.replay.integrity import is_intact
from tenure.engine.audit.replay.results import read_cursor, verdicts
from tenure.engine.audit.replay.state import Verdict
from tenure.engine.audit.tree.growing import Growth, note_progress
from tenure.engine.audit.tree.tables import entries, state, waiting
from tenure.verify.entries import AdapterEntry, Entry, receipt_hash

_BATCH = 250  # responses of each of the two sorts in one write, during which the log's own commits wait on SQLite
# What an altered row may cause. The last is SQLite's for text that is not UTF-8.
_UNREADABLE = ValueError, TypeError, OverflowError, AttributeError, LookupError, OperationalError

_KEYS: BindParameter[Any] = bindparam("keys", expanding=True)
_RESPONSES = (
    sql.RESPONSES.add_columns(
        select(tenants.c.pseudonym).where(tenants.c.name == requests.c.tenant).scalar_subquery().label("pseudonym"),
        verdicts.c.chain.label("lead"),
    )
    .where(requests.c.request.in_(_KEYS))
    .order_by(requests.c.started)
)
_LAST_ENTRIES = select(entries).where(entries.c.request.in_(_KEYS), unentered.IS_LAST)
_STOP_WAITING = delete(waiting).where(waiting.c.request.in_(_KEYS))


class _Due(NamedTuple):
    """A tenant's new entries."""

    responses: dict[int, Entry]
    adapters: list[AdapterEntry]


class Registrar:
    """Enters responses. What it holds in memory only saves work: a new one finds it all again in the database."""

    def __init__(self, database: Database, digests: Digests) -> None:
        self.problem: str | None = None  # why some responses could not be entered since the round began
        self._database = database
        self._digests = digests
        self._signs = ""  # of change, as they were when it last looked for changes
        self._altered: set[int] = set()  # the chain groups whose stored verdicts were found altered
        self._changed: list[int] = []  # the keys of the responses that it is still to look at again
        self._waiting: list[int] = []
        self._is_sweeping = False  # some of the changes that it last looked for may still lack their entries

    def round(self) -> Iterator[None]:
        """Enters all that is due, and yields between batches. It may be left there. The next leaf takes them in."""
        self.problem = None
        with self._database.read() as connection:
            mended = {lead for lead in self._altered if is_intact(connection, read_cursor(connection, lead))}
            if (signs := unentered.signs_of_change(connection)) != self._signs or mended:
                self._changed = unentered.changed(connection)
                self._altered -= mended
                self._is_sweeping = True
                self._signs = signs
            self._waiting = self._waiting or unentered.no_longer_pending(connection)
        while self._enter_batch():
            yield

    def _enter_batch(self) -> bool:
        """Returns whether there may be more."""
        with self._database.read() as connection:
            ended, seen = unentered.newly_ended(connection, _BATCH)
            adapters = unentered.unentered_adapters(connection) if self._is_sweeping else []
            keys = list(dict.fromkeys([*self._changed[:_BATCH], *self._waiting[:_BATCH], *ended]))
            if not (keys or self._is_sweeping):
                return False
            growth = Growth(connection)
            left = self._enter(connection, growth, keys, adapters)

        with growth.stored(self._database) as writing:
            if not writing:
                return True
            for chain, seq in seen.items():
                note_progress(writing, chain, seen=seq)
            writing.execute(_STOP_WAITING, {"keys": keys})
            if left:
                writing.execute(insert(waiting), [{"request": key} for key in left])
            if self._is_sweeping and len(self._changed) <= _BATCH:
                writing.execute(update(state).values(signs=self._signs))
        del self._changed[:_BATCH], self._waiting[:_BATCH]
        self._is_sweeping = bool(self._changed)
        return len(ended) == _BATCH or bool(self._changed or self._waiting)

    def _enter(
        self, connection: Connection, growth: Growth, keys: list[int], adapters: list[tuple[str, AdapterEntry]]
    ) -> set[int]:
        """Returns the keys of those that must wait. Canaries and erased tenants get no entries."""
        left, due = set[int](), defaultdict[str, _Due](lambda: _Due({}, []))
        for pseudonym, key, entry in self._entries(connection, keys, left):
            due[pseudonym].responses[key] = entry
        for owner, use in adapters:
            try:
                due[owner].adapters.append(msgspec.convert(msgspec.structs.asdict(use), AdapterEntry))
            except msgspec.ValidationError as error:
                self.problem = f"A record of an adapter's use cannot be read: {error}."
        for tenant, own in due.items():
            try:
                growth.enter(tenant, own.responses, own.adapters)
            except DamagedTree as error:
                self.problem = str(error)
                left.update(own.responses)
        return left

    def _entries(self, connection: Connection, keys: list[int], left: set[int]) -> list[tuple[str, int, Entry]]:
        """The entries that are due, each with its tenant's pseudonym and its key. Adds the keys to wait to `left`."""
        try:
            rows = [row for row in connection.execute(_RESPONSES, {"keys": keys}) if row.pseudonym and row.outcome]
            left.update(row.request for row in rows if row.verdict == Verdict.PENDING)
            judged, due = [row for row in rows if row.verdict != Verdict.PENDING], []
            last = {row.request: row for row in connection.execute(_LAST_ENTRIES, {"keys": keys})}
            for row, receipt in zip(judged, receipts_of(connection, self._digests, judged), strict=True):
                if entry := _entry(row, receipt, last.get(row.request)):
                    due.append((row.pseudonym, row.request, entry))
                if receipt.verdict != row.verdict:
                    self._altered.add(row.lead)
        except _UNREADABLE as error:
            if half := len(keys) // 2:  # only the response at fault is to wait
                return self._entries(connection, keys[:half], left) + self._entries(connection, keys[half:], left)
            self.problem = f"The records of a response cannot be read: {cause_of(error)}."
            left.update(keys)
            return []
        return due


def _entry(response: Row[Any], receipt: Receipt, last: Row[Any] | None) -> Entry | None:
    """What the last entry had stays, since expiry deletes the binding, and no finding is taken back (A11)."""
    changing = {
        "verdict": receipt.verdict,
        "differed": receipt.recheck == "differed" or bool(last and last.differed),
        "disclosed": receipt.disclosed or bool(last and last.disclosed),
    }
    if last and all(getattr(last, name) == value for name, value in changing.items()):
        return None
    fixed = {
        "request_id": receipt.request_id,
        "started": response.started,
        "outcome": response.outcome,
        "delivered_tokens": receipt.delivered_tokens,
        "receipt": last.receipt if last else receipt_hash(receipt.fields()) if receipt.salt else None,
    }
    return msgspec.convert(fixed | changing, Entry)
