"""What a tenant may know of its own responses."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import Connection, Row, or_, select

from tenure.engine.audit.errors import BadQuestion
from tenure.engine.audit.log.faults import read_faults
from tenure.engine.audit.log.tables import notes, requests, stored_requests, tenants
from tenure.engine.audit.queries import responses as sql
from tenure.engine.audit.receipts.bindings import Binding, unsealed
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.facts import BINDING
from tenure.engine.audit.records.signing import Statement
from tenure.engine.audit.replay.integrity import is_intact
from tenure.engine.audit.replay.results import read_cursor, verdicts
from tenure.engine.audit.replay.state import Verdict
from tenure.engine.audit.times.clock import iso, now_ms
from tenure.engine.audit.times.period import Period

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
            "recheck": sql.recheck_of(connection, row, faulty),
            **bound(read_binding(connection, digests, row)),
            "issued_at": iso(now_ms()),
        }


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


def read_binding(connection: Connection, digests: Digests | None, response: Row[Any]) -> Binding | None:
    """Returns None if the response has no binding, or if that cannot be opened with this key."""
    detail = connection.scalar(
        select(notes.c.detail).where(notes.c.request == response.request, notes.c.kind == BINDING)
    )
    tenant_salt = connection.scalar(select(tenants.c.salt).where(tenants.c.name == response.tenant))
    if not (detail and digests and tenant_salt):
        return None
    return unsealed(detail, digests, tenant_salt=tenant_salt, request_id=response.request_id)
