"""The transfer protocol's messages, from a prefill worker to a decode worker.

A transfer is its pages in order and then a Seal, or it ends early with Halted. The sender sends nothing for a transfer
after either of those. Until then it sends Waiting in each second in which it has sent nothing else, so that the
receiver can tell a long queue from a dead sender.
"""

import hashlib
import struct
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tenure.engine.api import Holder, Sample
from tenure.engine.guards.admission import Assignment


class OnDevice(Protocol):
    """A page's bytes that stay on the GPU, when both pools are on the same one."""

    def __len__(self) -> int: ...

    def __bytes__(self) -> bytes: ...

    def crc32c(self) -> int: ...


Payload = bytes | OnDevice


class Manifest(NamedTuple):
    """Identifies a transfer's content. Each side derives its own copy. The digest is unkeyed, so it is never logged."""

    tenant: str
    holder: Holder
    model: str
    tokens: int
    prompt_digest: bytes

    @classmethod
    def of(cls, assignment: Assignment, fingerprint: str) -> "Manifest":
        context = assignment.context
        digest = hashlib.blake2b(array("i", context), digest_size=16).digest()
        return cls(assignment.request.tenant, assignment.holder, fingerprint, len(context), digest)


@dataclass(frozen=True, slots=True)
class PageFrame:
    transfer: int
    manifest: Manifest = field(repr=False)
    position: int
    slots: int
    payload: Payload = field(repr=False)
    checksum: int = field(repr=False)


@dataclass(frozen=True, slots=True)
class Seal:
    transfer: int
    manifest: Manifest = field(repr=False)
    first: Sample = field(repr=False)  # the first output token, which is delivered only after G3 has passed
    checksum: int = field(repr=False)
    cached_tokens: int  # decode reports this too, since its first token may overtake prefill's Progress message

    @classmethod
    def of(cls, transfer: int, manifest: Manifest, first: Sample, cached_tokens: int = 0) -> "Seal":
        digest = _addressed(repr(first).encode(), transfer, manifest.tokens)
        return cls(transfer, manifest, first, digest, cached_tokens)


@dataclass(frozen=True, slots=True)
class Halted:
    transfer: int


@dataclass(frozen=True, slots=True)
class Waiting:
    transfer: int


Frame = PageFrame | Seal | Halted | Waiting


def checksum(payload: Payload, transfer: int, position: int) -> int:
    if not isinstance(payload, bytes):
        return _addressed(payload.crc32c().to_bytes(4), transfer, position)
    import xxhash  # not at the top, so that the engine can be checked on a GPU machine that has little installed

    return _addressed(xxhash.xxh3_64_digest(payload), transfer, position)


def _addressed(content: bytes, transfer: int, position: int) -> int:
    """A checksum that also covers the transfer and position, so that intact content under the wrong header fails."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8, salt=struct.pack("<qq", transfer, position)).digest())
