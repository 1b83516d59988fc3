"""The transfer protocol's messages, from a prefill worker to a decode worker.

A transfer is the pages that a sequence needs to go on, in order within each cache group, and then a Seal. Or it ends
early with Halted. The sender sends nothing for a transfer after either of those. Until then it sends Waiting in each
second in which it has sent nothing else, so that the receiver can tell a long queue from a dead sender.
"""

import hashlib
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from tenure.engine.api import Holder, Sample
from tenure.kernels.pool import Payload


class Manifest(NamedTuple):
    """Identifies a transfer's content. Each side derives its own copy. The digest is unkeyed, so it is never logged."""

    tenant: str
    holder: Holder
    model: str
    tokens: int
    prompt_digest: bytes
    adapter: str | None  # the digest of the one that computed the KV


@dataclass(frozen=True, slots=True)
class PageFrame:
    transfer: int
    manifest: Manifest = field(repr=False)
    group: int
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
        digest = _addressed(repr(first).encode(), transfer, 0, manifest.tokens)
        return cls(transfer, manifest, first, digest, cached_tokens)


@dataclass(frozen=True, slots=True)
class Halted:
    transfer: int


@dataclass(frozen=True, slots=True)
class Waiting:
    transfer: int


Frame = PageFrame | Seal | Halted | Waiting


def checksum(payload: Payload, transfer: int, group: int, position: int) -> int:
    if not isinstance(payload, bytes):
        return _addressed(payload.crc32c().to_bytes(4), transfer, group, position)
    import xxhash  # not at the top, so that the engine can be checked on a GPU machine that has little installed

    return _addressed(xxhash.xxh3_64_digest(payload), transfer, group, position)


def _addressed(content: bytes, transfer: int, group: int, position: int) -> int:
    """A checksum that also covers where the content belongs, so that intact content under the wrong header fails."""
    address = struct.pack("<qii", transfer, group, position)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8, salt=address).digest())
