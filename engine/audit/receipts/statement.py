"""A tenant's account of a period, which it can ask for itself. It says nothing of any other tenant."""

from tenure.engine.audit.evidence.coverage import inclusive
from tenure.engine.audit.log.tables import requests
from tenure.engine.audit.queries import responses as sql
from tenure.engine.audit.queries.inquiry import Inquiry
from tenure.engine.audit.queries.tenant import COVERAGE, findings_for, shown_to_tenant, status_of
from tenure.engine.audit.records.signing import Statement
from tenure.engine.audit.times.period import Period

STATEMENT = "tenure.statement"


def statement(inquiry: Inquiry, period: Period, tenant: str) -> Statement:
    """Unlike a notice, it rests on the signed verdicts. A tenant must not be able to have the whole log verified."""
    with inquiry.about("statement", period, tenant=tenant) as evidence:
        connection, period = evidence.connection, evidence.period
        findings = findings_for(evidence, tenant)
        touched = any(section["count"] for section in findings.values())
        verdicts = sql.count_verdicts(connection, requests.c.request.in_(sql.own_requests(connection, tenant, period)))
        answer = evidence.answer(clears=not touched)
        disclosed = [request["request_id"] for request in findings["disclosed"]["requests"]]
        may_clear = evidence.coverage.is_complete(period, clears=True)
        return {
            "tenant": tenant,
            **period.shown(),
            "responses": sum(verdicts.values()),
            "verdicts": verdicts,
            "status": status_of(touched=touched, complete=answer["complete"]),
            "data_reached_others": True if disclosed else False if may_clear else None,
            "disclosed_request_ids": disclosed,
            "cleared": [] if touched else list(map(inclusive, evidence.coverage.covered(period))),
            "complete": answer["complete"],
            "evidence": shown_to_tenant(answer, COVERAGE),
            "issued_at": answer["evidence"]["as_of"],
        }
