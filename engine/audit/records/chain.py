"""Hash chains (A6). Pure functions: a verifier needs nothing else."""

import hashlib
import json
from collections.abc import Sequence

from tenure.engine.audit.records import facts
from tenure.engine.audit.records.facts import Head, Record
from tenure.engine.audit.records.versions import LINK_VERSION

CONTROL_CHAIN = 0

TAGS = {
    facts.PageFact: "pages",
    facts.PoolFact: "workers",
    facts.RequestFact: "requests",
    facts.DeliveryFact: "deliveries",
    facts.OutcomeFact: "outcomes",
    facts.AfterFact: "afters",
    facts.Note: "notes",
}


def extend(head: Head, records: Sequence[Record]) -> Head:
    """Returns the head after one more link, which holds `records`. Its hash is SHA-256 of their canonical bytes."""
    hashed = [(seq, time, TAGS[type(fact)], fact) for seq, time, fact in records]
    canonical = json.dumps((LINK_VERSION, *head, hashed), separators=(",", ":"), check_circular=False)
    return Head(head.chain, records[-1].seq, hashlib.sha256(canonical.encode("ascii")).hexdigest())
