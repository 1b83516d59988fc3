"""The two signed documents that a tenant can fetch. docs/receipts.md describes their fields."""

from typing import Any

from tenure.engine.audit.records.stored import Signed


class Receipt(Signed, frozen=True):
    """It has no page, boot or sequence number, because each would let a tenant measure other tenants' activity."""

    request_id: str
    tenant: str
    model: str
    verdict: str
    outcome: str | None
    prompt_tokens: int | None
    delivered_tokens: int | None
    started_at: str
    ended_at: str | None
    dedicated: bool
    recheck: str | None
    # From here to `prefix_digests`, the fields bind it to the bodies. They are empty if the response has no binding.
    route: str | None
    fingerprint: str | None
    seed: int | None
    salt: str | None
    request_digest: str | None
    response_digest: str | None
    events: int | None
    prefix_digests: list[str]
    issued_at: str


class Statement(Signed, frozen=True):
    """A tenant's account of a period. It says nothing of any other tenant."""

    tenant: str
    since: str | None
    until: str | None
    responses: int
    verdicts: dict[str, int]
    status: str
    data_reached_others: bool | None
    disclosed_request_ids: list[str]
    cleared: list[dict[str, str]]
    complete: bool
    evidence: dict[str, Any]
    issued_at: str
