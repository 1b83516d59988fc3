"""The signed documents that a tenant is given. docs/receipts.md describes their fields."""

from typing import Annotated, Any

import msgspec

from tenure.engine.audit.receipts.bindings import ChoiceTrail
from tenure.engine.audit.records.actions import ComputedWith
from tenure.engine.audit.records.stored import Signed
from tenure.verify.documents import StatementProof

Hex = Annotated[str, msgspec.Meta(pattern=r"^([0-9a-f]{2})+\Z")]
Tokens = Annotated[int, msgspec.Meta(ge=1, le=2**31)]


class Conditions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """All that a response depended on besides its request, its seed and its model, and the digests of its tokens."""

    build: str
    window: Tokens
    template_time: Annotated[str, msgspec.Meta(pattern=r"^(19[7-9]|2\d\d)\d-.*Z\Z")]
    sampling_defaults: dict[str, str]  # as text, since JavaScript would save 1.0 as 1 and so break the signature
    key_order: bytes
    prompt_digest: Hex
    longest_prompt: Tokens
    choices: Annotated[list[ChoiceTrail], msgspec.Meta(min_length=1)]


class Issued(Signed, frozen=True, kw_only=True):
    """A document for a tenant. Its vouchers lead to the key that signed it from whichever key the tenant pinned."""

    vouchers: tuple[dict[str, Any], ...] = ()


class Receipt(Issued, frozen=True):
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
    # From here to `conditions`, the fields are empty if the response has no binding.
    route: str | None
    fingerprint: str | None
    seed: int | None
    salt: Hex | None
    request_digest: str | None
    response_digest: str | None
    events: int | None
    prefix_digests: list[str]
    computed_with: ComputedWith | None  # this and `conditions` are also empty for a response of format 2
    conditions: Conditions | None
    issued_at: str
    adapter: Hex | None = None  # its digest. `model` is then its base model
    disclosed: bool = False  # its data reached a response to another tenant


class Notice(Issued, frozen=True):
    """A tenant's side of an incident, as JSON."""

    others: dict[str, Any]


class NoticeText(Issued, frozen=True):
    """Stands for a notice in Markdown."""

    tenant: str
    text_digest: str


class Statement(Issued, frozen=True):
    """A tenant's account of a period. It says nothing of any other tenant."""

    tenant: str
    since: str | None
    until: str | None
    responses: int
    verdicts: dict[str, int]
    differed_request_ids: list[str]
    status: str
    data_reached_others: bool | None
    disclosed_request_ids: list[str]
    cleared: list[dict[str, str]]
    complete: bool
    evidence: dict[str, Any]
    issued_at: str
    disclosed_adapters: tuple[str, ...] = ()  # their digests
    proof: StatementProof | msgspec.UnsetType | None = msgspec.UNSET  # format 2 had none
    proof_omitted: str | None = None  # why `proof` is null
