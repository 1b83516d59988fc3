"""One tenant's side of an incident: whom its data reached, and the notice that it is sent."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row, and_, or_, true

from tenure.engine.audit.errors import BadQuestion
from tenure.engine.audit.evidence.coverage import inclusive
from tenure.engine.audit.log.tables import outcomes, requests
from tenure.engine.audit.queries import responses as sql
from tenure.engine.audit.queries.inquiry import Answer, Evidence, Inquiry
from tenure.engine.audit.replay.results import UNCLEAN
from tenure.engine.audit.replay.state import Ranges, union
from tenure.engine.audit.times.clock import iso
from tenure.engine.audit.times.period import Period

COVERAGE = "log", "covers", "uncovered", "crashes", "witnessed"  # what a tenant is always told of the evidence
_SHOWN_IN_A_NOTICE = *COVERAGE, "since", "until", "as_of", "last_checkpoint", "closed"


def reached(inquiry: Inquiry, period: Period, tenant: str) -> Answer:
    """Which of the tenant's requests, tokens and adapters were read for a response to someone else."""
    with inquiry.about("reached", period, tenant=tenant) as evidence:
        disclosed = [_disclosure(reads) | {"recipients": _recipients(reads)} for reads in _reads_of(evidence, tenant)]
        own = [requests.c.tenant == tenant, *sql.concerning(evidence.period, tenant), UNCLEAN]
        crossed = sql.count_verdicts(evidence.connection, *own)["crossed"]
        adapters = [
            _adapter_disclosure(reads) | {"recipients": _recipients(reads)} for reads in _uses_of(evidence, tenant)
        ]
        return evidence.answer(
            clears=not (disclosed or adapters),
            tenant=tenant,
            requests=disclosed,
            adapters=adapters,
            crossed_responses=crossed,
        )


def report(inquiry: Inquiry, period: Period, tenant: str) -> Answer:
    """The report holds nothing of any other tenant: no name, no request id, and no count of anyone else's traffic."""
    with inquiry.about("report", period, tenant=tenant) as evidence:
        connection, period = evidence.connection, evidence.period
        mine = [requests.c.tenant == tenant, *sql.concerning(period, tenant)]
        sections = findings_for(evidence, tenant)
        touched = any(section["count"] for section in sections.values())
        if not touched and evidence.name.is_split:
            raise BadQuestion(
                f"No notice can be written for {tenant!r}. That tenant was erased. Format 1 logged it by its name, and "
                "later formats by a pseudonym, and the erasure destroyed the link between the two.",
                "tenant",
            )
        if not touched and evidence.coverage.covered(period):
            evidence = inquiry.confirmed(evidence)
        answer = evidence.answer(clears=not touched, **sections, verdicts=sql.count_verdicts(connection, *mine))
        return {
            "tenant": tenant,
            "name_had_earlier_holder": evidence.name.had_earlier_holder,
            "name_held_since": evidence.name.since and iso(evidence.name.since),
            "status": status_of(touched=touched, complete=answer["complete"]),
            "cleared": [] if touched else list(map(inclusive, evidence.coverage.covered(period))),
            "differed_request_ids": sql.differed(connection, *mine),
            **answer,
            "evidence": shown_to_tenant(answer, _SHOWN_IN_A_NOTICE),
        }


def shown_to_tenant(answer: Answer, names: Sequence[str]) -> Answer:
    """An operator's reason for a restore is left out, since it is free text that may name another tenant."""
    restores = [{name: each[name] for name in each if name != "reason"} for each in answer["evidence"]["restores"]]
    return {name: answer["evidence"][name] for name in names} | {"restores": restores}


def findings_for(evidence: Evidence, tenant: str) -> dict[str, Answer]:
    """The ways in which a tenant can be affected, each with those of its own requests or adapters that were."""
    mine = [requests.c.tenant == tenant, *sql.concerning(evidence.period, tenant)]

    def own(verdict: str) -> Answer:
        query = sql.RESPONSES.where(*mine, UNCLEAN, sql.VERDICT.in_([verdict]), sql.DELIVERED)
        rows = evidence.connection.execute(query.order_by(requests.c.started)).all()
        listed = [{"request_id": r.request_id, "started_at": iso(r.started)} for r in rows]
        return _section(listed, [(r.started, r.ended) for r in rows], [r.user_digest for r in rows])

    sources = _reads_of(evidence, tenant)
    times = [(read.started, read.ended) for reads in sources for read in reads]
    disclosed = _section(list(map(_disclosure, sources)), times, [reads[0].source_user_digest for reads in sources])
    adapters = list(map(_adapter_disclosure, _uses_of(evidence, tenant)))
    return {
        "disclosed": disclosed,
        "disclosed_adapters": {"count": len(adapters), "adapters": adapters},
        "received": own("exposed"),
        "crossed": own("crossed"),
        "blank": own("blank"),
    }


def status_of(*, touched: bool, complete: bool) -> str:
    return "affected" if touched else "not_affected" if complete else "undetermined"


def _reads_of(evidence: Evidence, tenant: str) -> list[list[Row[Any]]]:
    """For each of the tenant's requests that reached another tenant, the affected responses that read it.

    A pair counts if either the reader or the source ran in the period.
    """
    foreign, ending = [sql.sources.c.tenant == tenant, requests.c.tenant != tenant], outcomes.alias("ending")
    either = (
        and_(true(), *sql.during(evidence.period, *side)) for side in ((requests, outcomes), (sql.sources, ending))
    )
    query = sql.with_sources(sql.AFFECTED, *foreign, or_(*either))
    by_source = defaultdict(list)
    for row in evidence.connection.execute(query.outerjoin(ending, ending.c.request == sql.sources.c.request)):
        by_source[row.source_started, row.source_request_id].append(row)
    return [reads for _, reads in sorted(by_source.items())]


def _uses_of(evidence: Evidence, tenant: str) -> list[list[Row[Any]]]:
    """For each of the tenant's adapters that reached another tenant, the affected responses of the period."""
    foreign = sql.ADAPTER_OWNER.in_([tenant]), requests.c.tenant != tenant
    by_adapter = defaultdict(list)
    for row in evidence.connection.execute(sql.with_sources(sql.AFFECTED, *foreign, *sql.during(evidence.period))):
        by_adapter[row.source_adapter].append(row)
    return list(by_adapter.values())


def _recipients(reads: list[Row[Any]]) -> list[Answer]:
    return [{"request_id": read.request_id, "tenant": read.tenant, "direct": bool(read.direct)} for read in reads]


def _adapter_disclosure(reads: list[Row[Any]]) -> Answer:
    return {
        "adapter": reads[0].source_adapter,
        "first_read_at": iso(reads[0].started),
        "last_read_at": iso(max(read.ended or read.started for read in reads)),
        "responses": len(reads),
    }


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
