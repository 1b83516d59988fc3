"""Which pages a request read and who had written them; and who held a page, and when."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

from sqlalchemy import Connection, Row, select, text

from tenure.engine.audit.archive.formats import EVENT_COLUMNS
from tenure.engine.audit.errors import BadQuestion
from tenure.engine.audit.evidence.coverage import life
from tenure.engine.audit.log.pseudonyms import known_name
from tenure.engine.audit.log.store import removed_through
from tenure.engine.audit.log.tables import archived, columns_of, expired, pages, pools, requests
from tenure.engine.audit.queries.inquiry import Answer, Evidence, Inquiry
from tenure.engine.audit.records.facts import MAX_RUN_PAGES, Kind
from tenure.engine.audit.replay.results import verdicts
from tenure.engine.audit.replay.state import ADAPTER, ANY_READ, Verdict, union
from tenure.engine.audit.times.clock import iso
from tenure.engine.audit.times.period import Period

_UNSHARING = {Kind.UNSHARE, Kind.UNSHARE_SOME}
_HOLDING = {Kind.ALLOCATE, Kind.SHARE, Kind.RELEASE, Kind.RELEASE_SOME, Kind.SCRUB, Kind.QUARANTINE, Kind.LOST}
_HOLDING |= _UNSHARING
_MARKS = {Kind.QUARANTINE: "quarantined_at", Kind.SCRUB: "scrubbed_at", Kind.LOST: "lost_at"}
_ENDS = "until", *_MARKS.values()
_OF_REQUEST = text(f"SELECT {', '.join(EVENT_COLUMNS)} FROM page_events WHERE request_id = :id")

Event = dict[str, Any]  # a row of page_events


def events_of(evidence: Evidence, response: Row[Any]) -> list[Event]:
    """The request's page events, from the archive and the database, in the order of each boot."""
    rows: list[Sequence[Any]] = list(evidence.archived.of_request(response.request, response.request_id))
    rows += evidence.connection.execute(_OF_REQUEST, {"id": response.request_id})
    return sorted((dict(zip(EVENT_COLUMNS, row, strict=True)) for row in rows), key=itemgetter("boot", "seq"))


def _reads(events: Iterable[Event]) -> list[tuple[Any, ...]]:
    """Each page that was read, with the first position that was read from it and the one after the last."""
    by_page = defaultdict(list)
    place_of = itemgetter("boot", "worker", "cache_group", "sequence", "attempt", "page", "generation")
    for event in events:
        if event["kind"] == "read" and event["position"] is not None:
            by_page[place_of(event), event["position"] - event["first_slot"]].append(event)
    reads = []
    for (place, _), own in by_page.items():
        start, end = min(e["position"] for e in own), max(e["position"] + e["slot_count"] for e in own)
        reads.append(((own[0]["attempt"], own[0]["pool"] != "prefill", own[0]["seq"], start), (*place, start, end)))
    return [read for _, read in sorted(reads, key=itemgetter(0))]


def pages_read(connection: Connection, response: Row[Any], events: Sequence[Event]) -> list[Answer]:
    stored = connection.scalar(select(verdicts.c.borrowed).where(verdicts.c.request == response.request))
    borrowed = json.loads(stored or "{}")
    numbers = {(pool.chain, pool.name, pool.cache_group): pool.worker for pool in connection.execute(select(pools))}

    @functools.cache
    def identify(who: str) -> Answer:
        if who.startswith(ADAPTER):
            _, digest, *owner = who.split(" ", 2)
            return {"writer": ADAPTER, "adapter": digest} | (
                {"tenant": known_name(connection, *owner)} if owner else {}
            )
        if not who.isdigit():
            return {"writer": who}
        row = connection.execute(select(requests).where(requests.c.request == int(who))).first()
        return {"writer": row.request_id, "tenant": row.tenant} if row else {"writer": "unknown"}

    # Replay lists only the slots that others wrote. The rest are the response's own, if replay saw all of its reads.
    rest: Answer = {"writer": response.request_id, "tenant": response.tenant}
    if ANY_READ in borrowed or (stored is None and response.verdict == Verdict.UNKNOWN):
        rest = {"writer": "unknown"}
    elif response.verdict == Verdict.PENDING and any(event["kind"] == "share" for event in events):
        rest = {"writer": "pending"}  # replay lists the writers of shared pages only with the final verdict

    read = []
    for boot, worker, group, sequence, attempt, page, generation, start, end in _reads(events):
        writers, others = [], []
        for who, ranges in borrowed.get(f"{numbers[boot, worker, group]} {sequence} {attempt}", {}).items():
            if here := [(max(a, start), min(b, end)) for a, b in ranges if a < end and start < b]:
                writers.append(identify(who) | {"slots": sum(b - a for a, b in here)})
                others += here
        if own := end - start - sum(b - a for a, b in union([], others)):
            writers.insert(0, rest | {"slots": own})
        place = {"worker": worker, "cache_group": group, "attempt": attempt, "page": page, "generation": generation}
        read.append(place | {"positions": [start, end - 1], "written_by": writers})
    return read


def page(inquiry: Inquiry, period: Period, worker: str, number: int) -> Answer:
    """Each cache group numbers its own pages, so this lists the holders of the page with that number in each."""
    with inquiry.about("page", period, worker=worker, page=number) as evidence:
        connection = evidence.connection
        everyone = connection.execute(select(*columns_of(pools)).order_by(pools.c.chain, pools.c.seq)).all()
        starts = [start for start in everyone if worker in (start.name, start.pool)]
        if len({start.name for start in starts}) != 1:
            known = ", ".join(sorted({start.name for start in everyone})) or "none"
            raise BadQuestion(f"There is no worker {worker!r} in this log. It has: {known}.")
        if not 0 <= number < (size := max(start.pages for start in starts)):
            raise BadQuestion(f"{worker} has no page {number}. Its pages are 0 to {size - 1}.")
        holders = [holder for start in starts for holder in _holders(evidence, start, number, period)]
        coverage = evidence.coverage.less_damaged(evidence.survey, evidence.archived.problems)
        for holder in holders:  # in a damaged log, an earlier holder that left the page unscrubbed may be missing
            booted = life(evidence.survey, holder["boot"]).since or 0  # the holder's own time may be what was altered
            if holder["clean_when_taken"] and coverage.is_damaged(booted):
                holder["clean_when_taken"] = None
        return evidence.answer(clears=not holders, worker=starts[0].name, page=number, holders=holders)


def _changes_of_hands(evidence: Evidence, pool: Row[Any], number: int) -> Iterator[Any]:
    """The records that change who holds a page, in order, each with its request's id and tenant."""
    connection = evidence.connection
    for record in evidence.archived.records_on_page(pool.chain, pool.worker, number):
        if record["kind"] in _HOLDING:
            named = select(requests.c.request_id, requests.c.tenant).where(requests.c.request == record["request"])
            request_id, tenant = connection.execute(named).first() or (None, None)
            yield SimpleNamespace(**record, request_id=request_id, tenant=tenant)
    yield from connection.execute(
        select(*columns_of(pages), requests.c.request_id, requests.c.tenant)
        .outerjoin(requests, requests.c.request == pages.c.request)
        .where(pages.c.chain == pool.chain, pages.c.seq > removed_through(connection, archived, pool.chain))
        .where(pages.c.worker == pool.worker, pages.c.kind.in_(sorted(map(int, _HOLDING))))
        .where(pages.c.page.between(number - MAX_RUN_PAGES, number), pages.c.page + pages.c.page_count > number)
        .order_by(pages.c.seq)
    )


def _holders(evidence: Evidence, pool: Row[Any], number: int, period: Period) -> list[Answer]:
    tenures: list[dict[str, Any]] = []
    unscrubbed: list[dict[str, Any]] = []
    is_known = not removed_through(evidence.connection, expired, pool.chain)  # what the page held before
    for event in _changes_of_hands(evidence, pool, number):
        if event.kind in (Kind.ALLOCATE, Kind.SHARE):
            shared = event.kind == Kind.SHARE
            is_clean = None if shared or not (is_known or unscrubbed) else not unscrubbed
            place = {"boot": pool.chain, "cache_group": pool.cache_group, "generation": event.generation}
            holder = {"tenant": event.tenant, "request_id": event.request_id, "attempt": event.attempt}
            taking = {"shared": shared, "clean_when_taken": is_clean, "from": event.time}
            tenures.append(place | holder | taking | dict.fromkeys(_ENDS))
            unscrubbed.append(tenures[-1])
            continue
        current = [tenure for tenure in unscrubbed if tenure["generation"] == event.generation]
        if event.kind in _UNSHARING:
            current = [t for t in current if (t["request_id"], t["attempt"]) == (event.request_id, event.attempt)]
        field = _MARKS.get(event.kind, "until")
        for tenure in current:
            tenure[field] = tenure[field] or event.time
        if event.kind == Kind.SCRUB:
            unscrubbed, is_known = [], True

    return [
        tenure | {name: iso(tenure[name]) for name in ("from", *_ENDS) if tenure[name] is not None}
        for tenure in tenures
        if period.overlaps(tenure["from"], tenure["until"] or tenure["lost_at"])
    ]
