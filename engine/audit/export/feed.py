"""Lists the log's events from a cursor on: every response with its verdict, and every note of a server or an admin.

An event is given only once replay has verified its record, and a response only once its verdict is final. Each event
carries the cursor from which the events after it follow, so a reader that stores both together misses and repeats none.
"""

import hashlib
import heapq
import itertools
import json
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, Self

from sqlalchemy import Connection, Row, func, select

from tenure.engine.audit.errors import BadQuestion
from tenure.engine.audit.evidence.survey import Survey, survey
from tenure.engine.audit.log.control import registrations
from tenure.engine.audit.log.faults import FAULTS, Difference, read_faults
from tenure.engine.audit.log.place import log_home
from tenure.engine.audit.log.pseudonyms import known_name
from tenure.engine.audit.log.tables import as_integer, columns_of, notes, outcomes, requests
from tenure.engine.audit.queries import responses as sql
from tenure.engine.audit.queries.inquiry import Inquiry, damage_of
from tenure.engine.audit.records.actions import ChainOpened, ForensicQuery
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.notes import AdapterRequested, Alive, RunningUsage, SealedBinding
from tenure.engine.audit.records.stored import Stored
from tenure.engine.audit.replay import results
from tenure.engine.audit.replay.catch_up import Rebuild
from tenure.engine.audit.replay.state import Verdict
from tenure.engine.audit.replay.stored import parse_state
from tenure.engine.audit.replay.waypoints import Remainder
from tenure.engine.audit.times.clock import iso

Event = dict[str, Any]

RESPONSE = "response"
BATCH_EVENTS = 2_000
_HOUSEKEEPING = Alive.kind, SealedBinding.kind, Remainder.kind, RunningUsage.kind, AdapterRequested.kind
_ACTED_ON: list[type[Stored]] = [ChainOpened, ForensicQuery, *FAULTS]
_POLL_SECONDS = 1


def export(
    inquiry: Inquiry, after: str | None, send: Callable[[list[Event]], None], warn: Callable[[str], None], follow: bool
) -> bool:
    """Runs to the end of the log, or with `follow` for as long as it is read. Returns whether the log was undamaged.

    Each problem is passed to `warn` once.
    """
    position, told = None if after is None else Position.parse(after), set[str]()
    if not inquiry.original:  # a record in a scratch copy would be gone when its cursor came back
        inquiry.put_on_record(survey(inquiry.database, inquiry.checkpoints), "export", resumed=after is not None)
    while True:
        found = survey(inquiry.database, inquiry.checkpoints, inquiry.archive)
        inquiry.update_verdicts(found, Rebuild.IF_UNSIGNED)
        position, before = position or Position(found.log), None
        while str(position) != before:
            before = str(position)
            with inquiry.database.read() as connection:  # a short transaction for each batch, since `send` may block
                found.catalog = inquiry.archive.open(connection)[0]
                found.faults = read_faults(connection)
                damage = damage_of(connection, found)
                feed = Feed(connection, found, damage)
                feed.check(position)
                events = feed.batch(position)
                unsurveyed = {chain for chain in position.chains if not found.standing(chain).lead}
                has_new_server = unsurveyed and any(boot.chain in unsurveyed for boot in registrations(connection))
            for problem in (problem for listed in damage.values() for problem in listed if problem not in told):
                told.add(problem)
                warn(problem)
            send(events)
            if has_new_server:
                break
        else:
            if not follow:
                return not told
        time.sleep(_POLL_SECONDS)


@dataclass
class Position:
    """How far a reader has got. A server's chain is listed from its opening until all of it has been given."""

    log: str
    control: int = 0  # the last record of the control chain that was passed
    control_time: int = 0  # its time, which differs if the log was restored and has grown again
    chains: dict[int, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, cursor: str) -> Self:
        if not (shape := re.fullmatch(r"(\w+)\.(\d{1,18})\.(\d{1,18})((?:\.\d{1,18}-\d{1,18})*)", cursor.strip())):
            raise BadQuestion(f"{cursor[:80]!r} is not a cursor. Give the `cursor` of the last event that you have.")
        chains = {int(chain): int(seq) for chain, seq in re.findall(r"(\d+)-(\d+)", shape[4])}
        return cls(shape[1], int(shape[2]), int(shape[3]), chains)

    def __str__(self) -> str:
        chains = (f"{chain}-{seq}" for chain, seq in self.chains.items())
        return ".".join([self.log, str(self.control), str(self.control_time), *chains])


class _Listed(NamedTuple):
    seq: int
    time: int
    event: Event
    record: Stored | None = None  # what a note says, if it is of a kind that the feed acts on and can be read


class Feed:
    """One view of the database. `found` must have had its verdicts updated, and `damaged` are its damaged chains."""

    def __init__(self, connection: Connection, found: Survey, damaged: Collection[int]) -> None:
        self._connection = connection
        self._found = found
        self._cursors = results.read_cursors(connection)
        self._upgraded = connection.scalar(select(as_integer(log_home.c.upgraded))) or 0
        self._damaged_leads = {found.standing(chain).lead for chain in damaged}

    def check(self, position: Position) -> None:
        if position.log != self._found.log:
            raise BadQuestion(f"The cursor is from the log {position.log}, and this one is {self._found.log}.")
        passed = select(notes.c.time).where(notes.c.chain == CONTROL_CHAIN, notes.c.seq == position.control)
        is_ahead = any(seq > self._verified_through(chain) for chain, seq in position.chains.items())
        # A chain that was cut by a restore has grown again since, by the records that closed it.
        later = [restore for restore in self._found.restores if restore.seq > position.control]
        is_cut = any(position.chains.get(chain, 0) > end for each in later for chain, end in each.accepted.heads)
        if is_ahead or is_cut or (self._connection.scalar(passed) or 0) != position.control_time:
            raise BadQuestion(
                f"The cursor names records that this log does not have. {self._what_happened(position)} "
                "Keep the events that you have, since they may be the only account of that time. Export from the "
                "start, and drop the events whose `id` you already have. No id is ever used for two events."
            )

    def _what_happened(self, position: Position) -> str:
        for restore in self._found.restores:
            if restore.time >= position.control_time:
                shown = restore.shown()
                return (
                    f"The log was restored at {shown['accepted_at']}, by {restore.actor}, from a copy whose evidence "
                    f"ends at {shown['copy_ends_at'] or 'its start'}."
                )
        return "The log is an older copy, or was restored or cut, and nobody has accepted that yet."

    def batch(self, position: Position) -> list[Event]:
        """Returns the next events, and moves `position` past them. There are no more for now if it did not move."""
        return [event for event in itertools.islice(self._merged(position), BATCH_EVENTS) if event]

    def _merged(self, position: Position) -> Iterator[Event | None]:
        """Takes the chains' events in order of time. Yields None for one that is passed over."""
        waiting: list[tuple[int, int, deque[_Listed], bool]] = []

        def line_up(chain: int, events: deque[_Listed], is_last: bool) -> None:
            if events:
                heapq.heappush(waiting, (events[0].time, chain, events, is_last))
            elif is_last:
                del position.chains[chain]

        for chain, after in [(CONTROL_CHAIN, position.control), *position.chains.items()]:
            line_up(chain, *self._read(chain, after))
        while waiting:
            _, chain, events, is_last = heapq.heappop(waiting)
            seq, milliseconds, event, record = events.popleft()
            if chain == CONTROL_CHAIN:
                position.control, position.control_time = seq, milliseconds
                # A chain whose opening cannot be read may be a server's, so its responses are listed.
                if event["kind"] == ChainOpened.kind and not (isinstance(record, ChainOpened) and record.worker):
                    position.chains[seq] = 0
                    line_up(seq, *self._read(seq, 0))
            else:
                position.chains[chain] = seq
            line_up(chain, events, is_last)
            # A reader that polls would otherwise find the record of its own question each time.
            yield None if isinstance(record, ForensicQuery) and record.resumed else event | {"cursor": str(position)}

    def _verified_through(self, chain: int) -> int:
        cursor = self._cursors.get(self._found.standing(chain).lead or CONTROL_CHAIN)
        return cursor.ends.get(chain, 0) if cursor else 0

    def _read(self, chain: int, after: int) -> tuple[deque[_Listed], bool]:
        """Returns up to a batch of the chain's next events, and whether they are the last that it will ever have."""
        through, standing = self._verified_through(chain), self._found.standing(chain)
        if chain != CONTROL_CHAIN and through > after:
            running = parse_state(results.read_state(self._connection, standing.lead or chain)).responses
            unjudged = select(func.min(outcomes.c.seq)).where(outcomes.c.request.in_(running))
            if first := self._connection.scalar(unjudged.where(outcomes.c.chain + 0 == chain, outcomes.c.seq > after)):
                through = min(through, first - 1)
        noted = select(*columns_of(notes)).where(notes.c.chain == chain, notes.c.seq.between(after + 1, through))
        noted = noted.where(notes.c.kind.not_in(_HOUSEKEEPING)).order_by(notes.c.seq).limit(BATCH_EVENTS)
        ended = sql.RESPONSES.add_columns(as_integer(outcomes.c.seq).label("ending"), sql.AFFECTED.label("affected"))
        ended = ended.where(outcomes.c.chain == chain, outcomes.c.seq.between(after + 1, through))
        events = [self._note(row) for row in self._connection.execute(noted).all()]
        rows = self._connection.execute(ended.order_by(outcomes.c.seq).limit(BATCH_EVENTS)).all()
        events += (self._response(row) for row in rows)
        end = standing.registration and standing.registration.end
        is_last = bool(end and through >= end.seq and len(events) < BATCH_EVENTS)
        return deque(sorted(events, key=attrgetter("seq"))[:BATCH_EVENTS]), is_last

    def _head(self, kind: str, chain: int, seq: int, time: int, content: object) -> Event:
        """A restored log uses a record's number again, so an id also has a digest of what the record says.

        Events from before the upgrade to format 3 keep the ids under which they may have been exported.
        """
        name = f"{self._found.log}-{chain}-{seq}"
        if time >= self._upgraded:
            name += "-" + hashlib.sha256(ascii((time, kind, content)).encode()).hexdigest()[:12]
        return {"time": iso(time), "kind": kind, "id": name, "chain": chain, "seq": seq}

    def _note(self, row: Row[Any]) -> _Listed:
        """The detail is given as it is stored, so a record that this release cannot read is exported too."""
        record = next((each.read(row.detail) for each in _ACTED_ON if each.kind == row.kind), None)
        detail: dict[str, Any] = {}
        with suppress(TypeError, ValueError):  # replay reports an altered record
            detail = dict(json.loads(row.detail))
        event = self._head(row.kind, row.chain, row.seq, row.time, row.detail) | {"actor": row.actor}
        if isinstance(detail.get("tenant"), str):
            event["tenant"] = detail["tenant"] = known_name(self._connection, detail["tenant"])
        if row.request is not None:
            about = select(requests.c.request_id, requests.c.tenant).where(requests.c.request == row.request)
            event |= self._connection.execute(about).mappings().first() or {}
        if isinstance(record, Difference):  # responses of these boots that were exported as clean are now unknown
            named = (fault for fault in self._found.faults if fault.request_id == record.request_id)
            event["doubted_boots"] = sorted({boot for fault in named for boot in fault.boots})
        return _Listed(row.seq, row.time, event | {"detail": detail}, record)

    def _response(self, row: Row[Any]) -> _Listed:
        event = self._head(RESPONSE, row.chain, row.ending, row.ended, row.request_id) | sql.shown(row)
        if row.verdict == Verdict.CLEAN and self._damaged_leads & {CONTROL_CHAIN, self._found.standing(row.chain).lead}:
            event["verdict"] = Verdict.UNKNOWN.value
        reads = sql.with_sources(requests.c.request == row.request)
        sources = self._connection.execute(reads) if row.verdict in (Verdict.EXPOSED, Verdict.CROSSED) else ()
        foreign = sorted({read.source_tenant for read in sources} - {row.tenant})
        return _Listed(row.ending, row.ended, event | {"affected": bool(row.affected), "source_tenants": foreign})
