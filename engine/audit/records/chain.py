"""Hash chains (A6). Pure functions: a verifier needs nothing else."""

import hashlib
import json
from collections.abc import Sequence

from tenure.engine.audit.records.facts import (
    AfterFact,
    DeliveryFact,
    Head,
    Note,
    OutcomeFact,
    PageFact,
    PoolFact,
    Record,
    RequestFact,
)
from tenure.engine.audit.records.versions import LINK_VERSION

CONTROL_CHAIN = 0

TAGS = {
    PageFact: "pages",
    PoolFact: "workers",
    RequestFact: "requests",
    DeliveryFact: "deliveries",
    OutcomeFact: "outcomes",
    AfterFact: "afters",
    Note: "notes",
}


def extend(head: Head, records: Sequence[Record]) -> Head:
    """Returns the head after one more link, which holds `records`. Its hash is SHA-256 of their canonical bytes."""
    hashed = [(seq, time, TAGS[type(fact)], fact) for seq, time, fact in records]
    canonical = json.dumps((LINK_VERSION, *head, hashed), separators=(",", ":"), check_circular=False)
    return Head(head.chain, records[-1].seq, hashlib.sha256(canonical.encode("ascii")).hexdigest())
