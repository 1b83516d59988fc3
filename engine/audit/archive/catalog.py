"""What has left the database, according to the signed acts in the control chain (A9).

An act that no trusted key has signed counts for nothing, so whatever it claims to have removed is simply missing.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import TypeAdapter
from sqlalchemy import Connection

from tenure.engine.audit.errors import BadSignature
from tenure.engine.audit.log import control
from tenure.engine.audit.log.store import log_id
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.records.signing import PublicKeys, check_signature, sign
from tenure.engine.audit.times.clock import iso
from tenure.engine.audit.times.period import Period

ARCHIVED, REWRITTEN, EXPIRED, ERASED = "segment_archived", "segment_rewritten", "segment_expired", "tenant_erased"
_ACTS = ARCHIVED, REWRITTEN, EXPIRED, ERASED


class File(NamedTuple):
    name: str
    size: int
    sha256: str

    @classmethod
    def of(cls, segment: str, suffix: str, content: bytes) -> "File":
        """The name has a part of the hash, so two copies of one log never write different files under one name."""
        digest = hashlib.sha256(content).hexdigest()
        return cls(f"{segment}-{digest[:8]}{suffix}", len(content), digest)


@dataclass(frozen=True)
class Segment:
    """A stretch of one chain group, which begins where the group's previous segment ended."""

    lead: int
    number: int  # counts the group's segments from 0
    after: dict[int, int]  # for each chain with records in this segment, the last record before them
    heads: list[Head]  # where the group's chains stand at the segment's end
    first_time: int
    last_time: int
    until: int  # every request with a record in the segment had ended before this time
    requests: list[tuple[int, int]]  # ranges, with both ends, that hold the key of every request with a page event
    page_events: int
    kept: str  # a digest of the segment's records that stay in the database
    events: File  # its page events, for anyone to read
    records: File  # its links and records as they were hashed, and replay's state at both of its ends
    location: str | None = None  # where the files were put, unless that was the data directory
    remainder: str | None = None  # once it has expired: a digest of what replay must still know of it
    has_bindings: bool = True  # its responses' bindings are still in the database, and so in `kept`

    @property
    def name(self) -> str:
        return f"{self.lead}-{self.number}"

    @property
    def ends(self) -> dict[int, int]:
        return {head.chain: head.seq for head in self.heads}

    @property
    def ranges(self) -> Iterator[tuple[int, int, int]]:
        """Each chain with records in the segment, the record before the first of them, and the last of them."""
        ends = self.ends
        return ((chain, after, ends[chain]) for chain, after in self.after.items())

    @property
    def period(self) -> Period:
        return Period(self.first_time, self.until)

    def holds(self, chain: int, seq: int) -> bool:
        return chain in self.after and self.after[chain] < seq <= self.ends[chain]

    def shown(self) -> dict[str, object]:
        return {
            "segment": self.name,
            "from": iso(self.first_time),
            "through": iso(self.last_time),
            "page_events": self.page_events,
            "bytes": self.events.size + self.records.size,
            "expired": bool(self.remainder),
        }


@dataclass
class Catalog:
    groups: dict[int, list[Segment]] = field(default_factory=dict)  # by lead, in order
    obsolete: list[File] = field(default_factory=list)  # files that an act has replaced or expired
    erased: set[str] = field(default_factory=set)  # pseudonyms
    location: str | None = None  # of the segment that was archived last

    @property
    def segments(self) -> list[Segment]:
        return [segment for group in self.groups.values() for segment in group]

    @property
    def retained(self) -> list[Segment]:
        return [segment for segment in self.segments if not segment.remainder]

    @property
    def expired(self) -> list[Segment]:
        return [segment for segment in self.segments if segment.remainder]

    @property
    def files(self) -> list[File]:
        return [file for segment in self.retained for file in (segment.events, segment.records)]


def read_catalog(connection: Connection, keys: PublicKeys) -> Catalog:
    catalog = Catalog()
    for kind, act in _signed_acts(connection, keys):
        if kind == ERASED:
            catalog.erased.add(act["tenant"])
            continue
        lead, number = map(int, act["segment"].split("-"))
        group = catalog.groups.get(lead, [])
        if kind == ARCHIVED and number == len(group):
            catalog.groups[lead] = [*group, segment := SEGMENT.validate_python(act)]
            catalog.location = segment.location
        elif kind == REWRITTEN and number < len(group):
            catalog.obsolete.append(group[number].events)
            group[number] = replace(group[number], events=File(*act["events"]))
        elif kind == EXPIRED and number < len(group):
            catalog.obsolete += [group[number].events, group[number].records]
            group[number] = replace(group[number], remainder=act["remainder"])
            if "kept" in act:  # format 2 left the bindings
                group[number] = replace(group[number], kept=act["kept"], has_bindings=False)
    return catalog


def record_act(
    change: control.Change, key: Ed25519PrivateKey, kind: str, keys: PublicKeys, /, **detail: object
) -> None:
    """Each act names the one before it, so a reader need check only the last signature."""
    acts = _signed_acts(change.connection, keys)
    statement = {"log": log_id(change.connection), "previous": _digest(acts[-1][1]) if acts else None, **detail}
    change.record(kind, **sign(key, f"tenure.{kind}", statement))


def _signed_acts(connection: Connection, keys: PublicKeys) -> list[tuple[str, dict[str, Any]]]:
    log, acts, vouched = log_id(connection), [], None
    for _, _, kind, act, _ in reversed(list(control.entries(connection, *_ACTS))):
        with suppress(BadSignature):
            if _digest(act) != vouched:
                check_signature(f"tenure.{kind}", json.dumps(act).encode(), keys)
            if (act["object"], act["log"]) == (f"tenure.{kind}", log):
                acts.append((kind, act))
                vouched = act["previous"]
    return acts[::-1]


def _digest(act: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(act, sort_keys=True).encode()).hexdigest()


SEGMENT = TypeAdapter(Segment)
