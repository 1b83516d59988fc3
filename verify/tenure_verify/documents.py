"""The signed documents that a tenant holds. A field that has a default is one that an earlier format lacked."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from .entries import LAST_TIME, Count
from .errors import BadSignature, Refused
from .excerpts import ALL_TIME, Excerpt
from .signatures import Fields, PublicKeys, fields_of, require_signed, vouched_keys

Moment = Annotated[datetime, msgspec.Meta(tz=True)]
T = TypeVar("T")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class SignedDocument(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A field that this release does not know might take back what the others say, so it is refused."""

    object: str = ""
    version: Literal[1] = 1
    tenant: str
    vouchers: list[Any] = []
    key_id: str = ""
    signature: str = ""


class SignedReceipt(SignedDocument, frozen=True, kw_only=True):
    request_id: str
    model: str | None
    verdict: str
    outcome: str | None
    prompt_tokens: int | None
    delivered_tokens: int | None
    started_at: Moment
    ended_at: str | None
    dedicated: bool
    issued_at: Moment
    recheck: str | None = None
    disclosed: bool = False
    route: str | None = None
    fingerprint: str | None = None
    seed: int | None = None
    salt: Annotated[str, msgspec.Meta(pattern=r"^([0-9a-f]{2})+\Z")] | None = None
    request_digest: str | None = None
    response_digest: str | None = None
    events: int | None = None  # None if the response was not streamed
    prefix_digests: list[str] = []  # only if the stream was cut
    computed_with: Fields | None = None
    conditions: Fields | None = None
    adapter: str | None = None


class ClearedTime(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    first: Moment = msgspec.field(name="from")
    last: Moment = msgspec.field(name="through")


class StatementProof(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    checkpoint: str  # a signed note
    excerpt: Excerpt  # for the statement's period, of the leaves that are `sampled`


class SignedStatement(SignedDocument, frozen=True, kw_only=True):
    since: Moment | None
    until: Moment | None
    responses: Count
    verdicts: dict[str, Count]
    status: str
    data_reached_others: bool | None
    disclosed_request_ids: list[str]
    cleared: list[ClearedTime]
    complete: bool
    evidence: Fields
    issued_at: Moment
    differed_request_ids: list[str] = []
    disclosed_adapters: list[str] = []
    proof: StatementProof | None = None
    proof_omitted: str | None = None

    @property
    def period(self) -> range:
        return range(milliseconds(self.since or _EPOCH), milliseconds(self.until) if self.until else ALL_TIME.stop)


def opened(saved: str | bytes, keys: PublicKeys, *kinds: str) -> Fields:
    """Returns a document of one of those kinds, if one of the keys signed it or vouches for the key that did."""
    try:
        fields = fields_of(saved)
        require_signed(fields, vouched_keys(fields, keys), *kinds)
    except BadSignature as error:
        raise Refused(f"This {kinds[0]} cannot be trusted: {error}.") from error
    return fields


def read_as(kind: type[T], fields: Any) -> T:
    try:
        return msgspec.convert(fields, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refused(f"It is malformed, or needs a newer version of this program ({error}).") from error


def milliseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(milliseconds=1)


def shown_time(milliseconds: int) -> str:
    moment = _EPOCH + timedelta(milliseconds=min(max(milliseconds, 0), LAST_TIME))
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
