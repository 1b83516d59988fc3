"""One tenant's side of an incident: whom its data reached, and the notice that it is sent."""

import json
from collections import defaultdict
from typing import Any

from sqlalchemy import Row

from tenure.engine.audit.clock import iso
from tenure.engine.audit.questions import responses as sql
from tenure.engine.audit.questions.inquiry import Answer, Evidence, Inquiry
from tenure.engine.audit.questions.period import Period
from tenure.engine.audit.replay.state import Ranges, union
from tenure.engine.audit.tables import requests


def reached(inquiry: Inquiry, period: Period, tenant: str) -> Answer:
    """Which of the tenant's requests, and which of their tokens, were read for a response to someone else."""
    with inquiry.about("reached", period, tenant=tenant) as evidence:
        sql.require_tenant(evidence.connection, tenant)
        disclosed = [
            _disclosure(reads)
            | {
                "recipients": [
                    {"request_id": r.request_id, "tenant": r.tenant, "direct": bool(r.direct)} for r in reads
                ]
            }
            for reads in _reads_of(evidence, tenant)
        ]
        unknown = sql.count_verdicts(evidence.connection, *sql.during(period))["unknown"]
        return evidence.answer(unknown=unknown > 0, tenant=tenant, requests=disclosed)


def report(inquiry: Inquiry, period: Period, tenant: str) -> Answer:
    """Holds nothing of any other tenant: no name, no request id, and no count of anyone else's traffic."""
    with inquiry.about("report", period, tenant=tenant) as evidence:
        connection, mine = evidence.connection, [requests.c.tenant == tenant, *sql.during(period)]
        sql.require_tenant(connection, tenant)
        # Anyone's unknown response may have read this tenant's data.
        complete = evidence.intact and not sql.count_verdicts(connection, *sql.during(period))["unknown"]

        def own(verdict: str) -> Answer:
            query = sql.RESPONSES.where(*mine, sql.UNCLEAN, sql.has_verdict(verdict), sql.DELIVERED)
            rows = connection.execute(query.order_by(requests.c.started)).all()
            listed = [{"request_id": r.request_id, "started_at": iso(r.started)} for r in rows]
            return _section(listed, [(r.started, r.ended) for r in rows], [r.user_digest for r in rows])

        sources = _reads_of(evidence, tenant)
        times = [(read.started, read.ended) for reads in sources for read in reads]
        disclosed = _section(list(map(_disclosure, sources)), times, [reads[0].source_user_digest for reads in sources])
        received = own("exposed")
        touched = disclosed["count"] or received["count"]
        facts = evidence.description
        closed = facts["closed"]
        # With no checkpoint to say where an open chain had got to, it may be a copy that lost its write-ahead file.
        complete = complete and bool(touched or ((closed or facts["last_checkpoint"]) and inquiry.confirms()))
        return {
            "tenant": tenant,
            "status": "affected" if touched else "not_affected" if complete else "undetermined",
            "complete": complete,
            "disclosed": disclosed,
            "received": received,
            "crossed": own("crossed"),
            "blank": own("blank"),
            "verdicts": sql.count_verdicts(connection, *mine),
            "evidence": {name: facts[name] for name in ("log", "since", "until", "as_of", "last_checkpoint")}
            | {"closed": closed},
        }


def _reads_of(evidence: Evidence, tenant: str) -> list[list[Row[Any]]]:
    """For each of the tenant's requests that reached another tenant, the affected responses that read it."""
    foreign = [sql.sources.c.tenant == tenant, requests.c.tenant != tenant]
    by_source = defaultdict(list)
    for row in evidence.connection.execute(sql.with_sources(sql.AFFECTED, *foreign, *sql.during(evidence.period))):
        by_source[row.source_started, row.source_request_id].append(row)
    return [reads for _, reads in sorted(by_source.items())]


def _disclosure(reads: list[Row[Any]]) -> Answer:
    tokens: Ranges = union([], [(first, last + 1) for read in reads for first, last in json.loads(read.tokens)])
    return {
        "request_id": reads[0].source_request_id,
        "started_at": iso(reads[0].source_started),
        "first_read_at": iso(reads[0].started),
        "responses": len(reads),
        "tokens": [[start, end - 1] for start, end in tokens],
    }


def _section(listed: list[Answer], times: list[tuple[int, int | None]], users: list[str | None]) -> Answer:
    return {
        "count": len(listed),
        "end_users": len(set(users) - {None}),
        "without_user": users.count(None),
        "first_at": iso(min(start for start, _ in times)) if times else None,
        "last_at": iso(max(end or start for start, end in times)) if times else None,
        "requests": listed,
    }
