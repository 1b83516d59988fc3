"""Hash chains (A6). Pure functions: a verifier needs nothing else."""

import hashlib
import json
from collections.abc import Sequence

import msgspec

from tenure.engine.audit.records.facts import (
    AfterFact,
    DeliveryFact,
    Head,
    Note,
    OutcomeFact,
    PageFact,
    Record,
    RequestFact,
    WorkerFact,
)

FORMAT_VERSION = 1
CONTROL_CHAIN = 0

TAGS = {
    PageFact: "pages",
    WorkerFact: "workers",
    RequestFact: "requests",
    DeliveryFact: "deliveries",
    OutcomeFact: "outcomes",
    AfterFact: "afters",
    Note: "notes",
}


def extend(head: Head, records: Sequence[Record]) -> Head:
    """Returns the head after one more link, which holds `records`. Its hash is SHA-256 of their canonical bytes."""
    canonical = json.dumps(_hashed(head, records), separators=(",", ":"), check_circular=False)
    return Head(head.chain, records[-1].seq, hashlib.sha256(canonical.encode("ascii")).hexdigest())


def leads_to(head: Head, records: Sequence[Record], end: Head) -> bool:
    """Whether `extend` gives `end`. A quicker encoder is tried first, whose bytes differ only for text beyond ASCII."""
    quick = hashlib.sha256(msgspec.json.encode(_hashed(head, records))).hexdigest()
    return (head.chain, records[-1].seq, quick) == end or extend(head, records) == end


def _hashed(head: Head, records: Sequence[Record]) -> tuple[object, ...]:
    return FORMAT_VERSION, *head, [(seq, time, TAGS[type(fact)], fact) for seq, time, fact in records]
