"""What a tenant may know of its own responses."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import Connection, Row, and_, or_, select

from tenure.engine.audit.evidence.signing import Statement
from tenure.engine.audit.log.bindings import Binding, read_binding
from tenure.engine.audit.log.clock import iso, now_ms
from tenure.engine.audit.log.digests import Digests
from tenure.engine.audit.log.faults import RECHECK_MATCHED, read_faults
from tenure.engine.audit.log.period import Period
from tenure.engine.audit.log.tables import notes, requests, stored_requests
from tenure.engine.audit.queries import responses as sql
from tenure.engine.audit.queries.errors import BadQuestion
from tenure.engine.audit.replay.integrity import is_intact
from tenure.engine.audit.replay.results import read_cursor, verdicts
from tenure.engine.audit.replay.state import Verdict

RECEIPT = "tenure.receipt"

# A receipt has no page, boot or sequence number, because each would let a tenant measure other tenants' activity.
_FIELDS = (
    "request_id",
    "tenant",
    "model",
    "verdict",
    "outcome",
    "prompt_tokens",
    "delivered_tokens",
    "started_at",
    "ended_at",
)


def receipt(connection: Connection, digests: Digests | None, tenant: str, request_id: str) -> Statement | None:
    """Another tenant's request looks exactly like one that does not exist."""
    row = sql.response_named(connection, request_id)
    return None if row is None or row.tenant != tenant else next(receipts_of(connection, digests, [row]))


def responses_in_order(connection: Connection, tenant: str, period: Period, after: str | None, limit: int) -> list[Any]:
    """The tenant's first `limit` responses in the period, oldest first. `after` is the id of one of its own."""
    own = sql.own_requests(connection, tenant, period)
    started, name = stored_requests.c.started, stored_requests.c.request_id
    if after is not None:
        if (last := sql.response_named(connection, after)) is None or last.tenant != tenant:
            raise BadQuestion("`after` is not the id of one of your responses.")
        own = own.where(started >= last.started, or_(started > last.started, name > last.request_id))
    keys = connection.scalars(own.order_by(started, name).limit(limit)).all()
    rows = {row.request: row for row in connection.execute(sql.RESPONSES.where(requests.c.request.in_(keys)))}
    return [rows[key] for key in keys]


def receipts_of(connection: Connection, digests: Digests | None, rows: Iterable[Row[Any]]) -> Iterator[Statement]:
    faulty = {fault.request_id for fault in read_faults(connection)}
    has_intact_verdicts = functools.cache(lambda lead: is_intact(connection, read_cursor(connection, lead)))
    for row in rows:
        response = sql.shown(row)
        lead = connection.scalar(select(verdicts.c.chain).where(verdicts.c.request == row.request))
        if row.verdict == Verdict.CLEAN and not has_intact_verdicts(lead):
            response["verdict"] = Verdict.UNKNOWN.value
        yield {
            **{name: response[name] for name in _FIELDS},
            "dedicated": bool(row.dedicated),
            "recheck": recheck_of(connection, row, faulty),
            **bound(read_binding(connection, digests, row)),
            "issued_at": iso(now_ms()),
        }


def recheck_of(connection: Connection, response: Row[Any], faulty: set[str]) -> str | None:
    """What came of computing the response again, or None if that has not been done."""
    if response.request_id in faulty:
        return "differed"
    matched = and_(notes.c.request == response.request, notes.c.kind == RECHECK_MATCHED)
    return "matched" if connection.scalar(select(notes.c.seq).where(matched)) else None


def bound(binding: Binding | None) -> Statement:
    """The fields of a receipt that bind it to the bodies."""
    if binding is None:
        names = "route", "fingerprint", "seed", "salt", "request_digest", "response_digest", "events"
        return {**dict.fromkeys(names), "prefix_digests": []}
    return {
        "route": binding.route,
        "fingerprint": binding.fingerprint,
        "seed": binding.seed,
        "salt": binding.salt.hex(),
        "request_digest": binding.request_digest.hex(),
        "response_digest": binding.response_digest.hex() if binding.response_digest else None,
        "events": binding.events,
        "prefix_digests": [digest.hex() for digest in binding.prefix_digests],
    }
