"""The transfer protocol's messages, from a prefill worker to a decode worker.

A transfer is its pages in order, then a Seal; or it ends early with Halted. A sender says nothing
more about a transfer after either of those.
"""

import struct
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from tenure.engine.api import Sample
from tenure.engine.audit.facts import Holder
from tenure.engine.guards.admission import Assignment


class Manifest(NamedTuple):
    """What a transfer is of. Each side derives its own. The digest is unkeyed, so it is never logged."""

    tenant: str
    holder: Holder
    model: str
    tokens: int
    prompt_digest: bytes

    @classmethod
    def of(cls, assignment: Assignment, fingerprint: str) -> "Manifest":
        context = assignment.context
        digest = xxhash.xxh3_128_digest(array("q", context).tobytes())
        return cls(assignment.request.tenant, assignment.holder, fingerprint, len(context), digest)


@dataclass(frozen=True, slots=True)
class PageFrame:
    transfer: int
    manifest: Manifest = field(repr=False)
    position: int
    slots: int
    payload: bytes = field(repr=False)
    checksum: int = field(repr=False)


@dataclass(frozen=True, slots=True)
class Seal:
    transfer: int
    manifest: Manifest = field(repr=False)
    first: Sample = field(repr=False)  # even this token waits for G3
    checksum: int = field(repr=False)

    @classmethod
    def of(cls, transfer: int, manifest: Manifest, first: Sample) -> "Seal":
        return cls(transfer, manifest, first, checksum(repr(first).encode(), transfer, manifest.tokens))


@dataclass(frozen=True, slots=True)
class Halted:
    transfer: int


Frame = PageFrame | Seal | Halted


def checksum(payload: bytes, transfer: int, position: int) -> int:
    """Seeded with the page's address, so that a sound payload under the wrong header fails too."""
    return xxhash.xxh3_64_intdigest(payload, xxhash.xxh3_64_intdigest(struct.pack("<qq", transfer, position)))
