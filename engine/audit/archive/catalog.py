"""What has left the database, according to the signed acts in the control chain (A9).

An act that no trusted key has signed counts for nothing, so whatever it claims to have removed is simply missing.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace
from sqlalchemy import Connection

from tenure.engine.audit.log import control
from tenure.engine.audit.log.store import log_id
from tenure.engine.audit.records.actions import Act, SegmentExpired, SegmentRewritten, TenantErased
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.records.signing import check_signature
from tenure.engine.audit.times.clock import iso
from tenure.engine.audit.times.period import Period
from tenure.verify.errors import BadSignature
from tenure.verify.signatures import PublicKeys


class File(NamedTuple):
    name: str
    size: int
    sha256: str

    @classmethod
    def of(cls, segment: str, suffix: str, content: bytes) -> "File":
        """The name has a part of the hash, so two copies of one log never write different files under one name."""
        digest = hashlib.sha256(content).hexdigest()
        return cls(f"{segment}-{digest[:8]}{suffix}", len(content), digest)


class Segment(Act, frozen=True):
    """A stretch of one chain group, which begins where the group's previous segment ended, as an act archives it."""

    kind = "segment_archived"
    name: str = msgspec.field(name="segment")  # LEAD-NUMBER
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
    location: str | None  # where the files were put, unless that was the data directory
    remainder: str | None  # once it has expired: a digest of what replay must still know of it
    has_bindings: bool = True  # its responses' bindings are still in the database, and so in `kept`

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

    def shown(self) -> dict[str, Any]:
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
    for act in (entry.detail for entry in _signed_acts(connection, keys)):
        if isinstance(act, TenantErased):
            catalog.erased.add(act.tenant)
        elif isinstance(act, Segment) and act.number == len(group := catalog.groups.get(act.lead, [])):
            as_sealed = replace(act, object="", log="", previous="", key_id="", signature="")
            catalog.groups[act.lead], catalog.location = [*group, as_sealed], act.location
        elif isinstance(act, SegmentRewritten | SegmentExpired):
            lead, number = map(int, act.segment.split("-"))
            if number < len(group := catalog.groups.get(lead, [])):
                before, group[number] = group[number], _changed(group[number], act)
                catalog.obsolete += [before.events, before.records] if group[number].remainder else [before.events]
    return catalog


def _changed(segment: Segment, act: SegmentRewritten | SegmentExpired) -> Segment:
    if isinstance(act, SegmentRewritten):
        return replace(segment, events=File(*act.events))
    return replace(segment, remainder=act.remainder, kept=act.kept or segment.kept, has_bindings=not act.kept)


def record_act(change: control.Change, key: Ed25519PrivateKey, act: Act, keys: PublicKeys) -> None:
    """Each act names the one before it, so a reader need check only the last signature."""
    acts = _signed_acts(change.connection, keys)
    change.record_signed(key, act, previous=_digest(acts[-1].text) if acts else None)


def _signed_acts(connection: Connection, keys: PublicKeys) -> list[control.Entry[Act]]:
    log, acts, vouched = log_id(connection), [], None
    for entry in reversed(control.entries(connection, Segment, SegmentRewritten, SegmentExpired, TenantErased)):
        act = entry.detail
        with suppress(BadSignature):
            if _digest(entry.text) != vouched:
                check_signature(entry.text, keys, type(act))
            if (act.object, act.log) == (f"tenure.{act.kind}", log):
                acts.append(entry)
                vouched = act.previous
    return acts[::-1]


def _digest(text: str) -> str:
    return hashlib.sha256(json.dumps(json.loads(text), sort_keys=True).encode()).hexdigest()
