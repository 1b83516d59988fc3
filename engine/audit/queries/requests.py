"""Finds requests in the log, and tells what happened to one."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from sqlalchemy import Row, func, select

from tenure.engine.audit.errors import BadQuestion, NotFound
from tenure.engine.audit.evidence.coverage import Gap, life
from tenure.engine.audit.log.tables import columns_of, deliveries, notes, outcomes, requests, tenants
from tenure.engine.audit.queries import responses as sql
from tenure.engine.audit.queries.affected import describe_boot
from tenure.engine.audit.queries.inquiry import Answer, Evidence, Inquiry
from tenure.engine.audit.queries.pages import Event, events_of, pages_read
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.facts import ADAPTER_GROUP, is_recheck
from tenure.engine.audit.records.notes import (
    AdapterRequested,
    GuardTrip,
    RecheckDiffered,
    RecheckMatched,
    RequestFailed,
    SealedBinding,
)
from tenure.engine.audit.replay.results import exposures
from tenure.engine.audit.replay.state import Verdict
from tenure.engine.audit.times.clock import iso
from tenure.engine.audit.times.period import Period


def find(
    inquiry: Inquiry,
    period: Period,
    tenant: str | None = None,
    user: str | None = None,
    key_id: str | None = None,
    trace_id: str | None = None,
    verdict: Verdict | None = None,
    limit: int = 1000,
    model: str | None = None,
    with_readers: bool = False,
) -> Answer:
    """Returns the newest `limit` requests that match, oldest first.

    With `with_readers`, the period and the tenant select the same responses that `affected` counts.
    """
    if traceparent := re.fullmatch(r"00-(\w{32})-\w{16}-\w\w", trace_id or ""):  # a customer may send the whole header
        trace_id = traceparent[1]
    terms = {"key_id": key_id, "trace_id": trace_id and trace_id.lower()}
    for name, value, form, words in (
        ("key", key_id, r"key_[0-9a-f]{16}|canary", "key_ and 16 hexadecimal digits"),
        ("trace", trace_id, r"[0-9a-fA-F]{32}", "32 hexadecimal digits"),
    ):
        if value is not None and not re.fullmatch(form, value):
            raise BadQuestion(f"{value[:20]!r}... is not a {name} id, which is {words}.", f"{name}_id")
    logged = {"tenant": tenant, "by_user": user is not None, "verdict": verdict, "with_readers": with_readers, **terms}
    with inquiry.about("find", period, rebuild=False, model=model, **logged) as evidence:
        period = evidence.period
        connection, own = evidence.connection, [] if tenant is None else [requests.c.tenant == tenant]
        conditions = sql.concerning(period, tenant) if with_readers else [*sql.during(period), *own]
        conditions += [requests.c[name] == value for name, value in terms.items() if value is not None]
        if model is not None:
            conditions.append(sql.of_model(connection, model))
        if verdict:
            conditions.append(sql.VERDICT.in_([verdict.value]))
        if user is not None:
            if not inquiry.digests:
                raise BadQuestion(
                    "Finding a user needs secrets/digest.key, which this data directory does not have.", "user"
                )
            owner = None if with_readers else tenant  # a reader's end user may be any tenant's
            salts = select(tenants.c.salt) if owner is None else select(tenants.c.salt).where(tenants.c.name == owner)
            # The names come from the log, since the table of tenants is not tamper-evident.
            names = [owner] if owner else connection.scalars(select(requests.c.tenant).distinct()).all()
            scopes = [*connection.scalars(salts), *names]
            conditions.append(requests.c.user_digest.in_([inquiry.digests.user(scope, user) for scope in scopes]))
            evidence = evidence._replace(coverage=evidence.coverage.less(_under_other_keys(evidence, inquiry.digests)))

        counts = sql.count_verdicts(connection, *conditions)
        newest = sql.RESPONSES.where(*conditions).order_by(requests.c.started.desc(), requests.c.request.desc())
        rows, readers = connection.execute(newest.limit(limit)).all(), sql.count_readers(connection)
        read = select(func.count()).select_from(sql.JUDGED).where(requests.c.request.in_(select(exposures.c.source)))
        return evidence.answer(
            clears=not rows,
            matches=sum(counts.values()),
            verdicts=counts,
            read_by_others=connection.scalar(read.where(*conditions)),
            requests=[sql.shown(row) | {"reached_responses": readers.get(row.request, 0)} for row in reversed(rows)],
        )


def _under_other_keys(evidence: Evidence, digests: Digests) -> Iterator[Gap]:
    reason = "End users were logged under another digest.key than the one at hand, so none of them can be found."
    for boot in evidence.survey.boots:
        if boot.serves and boot.detail.digests not in (None, digests.instance()):
            yield Gap(Period(boot.opened, boot.closed and boot.closed + 1), reason)


def request(inquiry: Inquiry, request_id: str) -> Answer:
    request_id = request_id.strip()
    with inquiry.about("request", Period(), request_id=request_id) as evidence:
        connection = evidence.connection
        row = sql.response_named(connection, request_id)
        if row is None:
            raise NotFound(not_found(evidence, request_id))
        events = events_of(evidence, row)
        boot = evidence.survey.standing(row.chain).registration
        affected = sql.RESPONSES.where(requests.c.request == row.request, sql.AFFECTED)
        sources = sql.with_sources(requests.c.request == row.request)
        # Only pages of the request's own boot can have reached it or held its data, so only that period needs evidence.
        # Replay's state carries all that matters of the part which had expired before the request began.
        period = evidence.coverage.unexpired(life(evidence.survey, row.chain), row.started)
        return evidence._replace(period=period).answer(
            clears=row.verdict in (Verdict.CLEAN, Verdict.PENDING),
            **sql.shown(row),
            affected=bool(connection.execute(affected).first()),
            sources=[sql.shown_source(r) for r in connection.execute(sources)],
            reached=[
                {"request_id": r.request_id, "tenant": r.tenant, "source_tokens": json.loads(r.tokens)}
                for r in connection.execute(sql.with_sources(exposures.c.source == row.request))
            ],
            timeline=_timeline(evidence, row, events),
            pages=pages_read(connection, row, [event for event in events if not is_recheck(event["attempt"])]),
            server=boot and describe_boot(evidence, boot, {event["boot"] for event in events}),
        )


def not_found(evidence: Evidence, request_id: str) -> str:
    through = evidence.coverage.through
    reach = f", whose evidence ends at {iso(through)}" if through else ""
    is_complete = evidence.coverage.is_complete(Period(), clears=True)
    doubt = "" if is_complete else " The log has gaps, so it may be in one of those."
    return f"There is no request {request_id!r} in {evidence.description['database']}{reach}.{doubt}"


def _timeline(evidence: Evidence, response: Row[Any], events: Sequence[Event]) -> list[Answer]:
    """Lists the request's events. Each kind of page event appears once for each worker and attempt, at its first time.

    Events of one chain are in log order. Events of several chains are in protocol order, since their clocks may differ.
    """
    connection, key, last = evidence.connection, response.request, (math.inf, 0)
    entries: list[tuple[tuple[float, float], int, str, str, str]] = [
        ((-1, 0), response.seq, iso(response.started), "request", "")
    ]
    stages = defaultdict(list)
    for event in events:
        stage = itemgetter("kind", "boot", "worker", "pool", "attempt")(event)
        stages[*stage, event["cache_group"] == ADAPTER_GROUP].append(event)
    for (kind, _, worker, pool, attempt, of_adapter), own in stages.items():
        seq, time = own[0]["seq"], min(e["time"] or "" for e in own)
        count = len({(e["cache_group"], e["page"]) for e in own})
        reach = max((e["position"] + e["slot_count"] for e in own if e["position"] is not None), default=0)
        extent = " of an adapter" if of_adapter else f", to position {reach - 1}" if reach else ""
        before_prefill = ("allocate", "share", "write") if of_adapter else ("allocate",)
        phase = 1 if pool != "decode" else 0 if kind in before_prefill else 2 if kind == "receive" else 4
        run = "recheck" if is_recheck(attempt) else f"attempt {attempt}"
        detail = f"{worker}, {run}: {count} page{'s' * (count > 1)}{extent}"
        entries.append(((math.inf, -attempt) if is_recheck(attempt) else (attempt, phase), seq, time, kind, detail))
    for row in connection.execute(select(*columns_of(deliveries)).where(deliveries.c.request == key)):
        whose = "" if row.producer == key else "of another's output"
        entries.append(((row.attempt, 3), row.seq, iso(row.time), "delivery began", whose))
    noted = select(*columns_of(notes)).where(notes.c.request == key, notes.c.chain != CONTROL_CHAIN)
    for row in connection.execute(noted.where(notes.c.kind.not_in([SealedBinding.kind, AdapterRequested.kind]))):
        place = (math.inf, math.inf) if row.kind in (RecheckMatched.kind, RecheckDiffered.kind) else last
        entries.append((place, row.seq, iso(row.time), row.kind, _noted(row.kind, row.detail)))
    for row in connection.execute(select(*columns_of(outcomes)).where(outcomes.c.request == key)):
        entries.append((last, row.seq, iso(row.time), row.outcome, row.code or ""))

    alone = all(event["boot"] == response.chain for event in events)
    entries.sort(key=lambda entry: entry[1:] if alone else entry)
    return [{"time": time, "event": event, "detail": detail} for *_, time, event, detail in entries]


def _noted(kind: str, text: str) -> str:
    told = RecheckDiffered, RecheckMatched, GuardTrip, RequestFailed
    match next((each.read(text) for each in told if each.kind == kind), None):
        case RecheckDiffered() as noted:
            return f"{noted.worker}: at token {noted.token_index} of sequence {noted.sequence}"
        case RecheckMatched(worker=str(worker)):
            return worker
        case RequestFailed(guard=guard, detail=detail):
            return ": ".join(filter(None, (guard, detail)))
    return ""
