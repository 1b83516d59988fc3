"""What a tenant may know of one of its own responses."""

from sqlalchemy import Connection

from tenure.engine.audit.clock import iso, now_ms
from tenure.engine.audit.evidence.signing import Statement
from tenure.engine.audit.questions import responses as sql

RECEIPT = "tenure.receipt"

# No page, boot or sequence number: each would be a counter of other tenants' activity.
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


def receipt(connection: Connection, tenant: str, request_id: str) -> Statement | None:
    """Another tenant's request looks exactly like one that does not exist."""
    row = sql.response_named(connection, request_id)
    if row is None or row.tenant != tenant:
        return None
    response = sql.shown(row)
    return {name: response[name] for name in _FIELDS} | {"dedicated": bool(row.dedicated), "issued_at": iso(now_ms())}
