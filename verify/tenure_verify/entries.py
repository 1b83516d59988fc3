"""What the log says of each response, and the tree that holds one tenant's entries.

Each node of that tree commits to the earliest and the latest time at which a response beneath it began. So a proof can
leave out a whole subtree, and still show that nothing in it belongs to a period.
"""

import functools
import json
import struct
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from .merkle import leaf_hash, node_hash

LAST_TIME = 253_402_300_799_999  # of the year 9999, after which no time can be printed

Hash = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Time = Annotated[int, msgspec.Meta(ge=0, le=LAST_TIME)]  # in milliseconds since 1970

# The fields of a receipt that never change, and that an entry commits to. Nothing is ever added to version 1's.
_FIXED_FIELDS = (
    *("request_id", "model", "route", "fingerprint", "adapter", "seed", "computed_with", "conditions"),
    *("salt", "request_digest", "response_digest", "events", "prefix_digests"),
)


class Subtree(msgspec.Struct, tag="subtree", frozen=True, forbid_unknown_fields=True):
    """Stands for `size` neighbouring entries."""

    size: Count
    earliest: Time
    latest: Time
    hash: Hash

    def __bytes__(self) -> bytes:
        return struct.pack(">QQQ", self.size, self.earliest, self.latest) + self.hash


NO_ENTRIES = Subtree(0, 0, 0, bytes(32))


class Entry(msgspec.Struct, tag="response", frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A response gets an entry once it has ended and been judged, and another whenever any of this changes."""

    version: Literal[1] = 1
    request_id: str
    started: Time
    outcome: str
    delivered_tokens: Count | None
    verdict: str
    differed: bool  # it gave other output when it was computed again
    disclosed: bool  # its data reached a response to another tenant
    receipt: Hash | None  # from `receipt_hash`, or None if the response has no binding

    @property
    def subtree(self) -> Subtree:
        return Subtree(1, self.started, self.started, _json_hash(msgspec.to_builtins(self)))


class AdapterEntry(msgspec.Struct, tag="adapter", frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One of the tenant's adapters reached a response to another tenant."""

    version: Literal[1] = 1
    adapter: str  # its digest
    started: Time  # when that response began

    @property
    def subtree(self) -> Subtree:
        return Subtree(1, self.started, self.started, _json_hash(msgspec.to_builtins(self)))


def receipt_hash(receipt: Mapping[str, Any]) -> bytes:
    """It covers the receipt's salt, so nobody who lacks the receipt can test a guess against it."""
    return _json_hash({name: receipt.get(name) for name in _FIXED_FIELDS})


def joined(left: Subtree, right: Subtree) -> Subtree:
    earliest, latest = min(left.earliest, right.earliest), max(left.latest, right.latest)
    return Subtree(left.size + right.size, earliest, latest, node_hash(bytes(left), bytes(right)))


class Frontier:
    """The largest full subtrees of a growing tree, from which its root follows. It has the shape of RFC 6962's."""

    def __init__(self) -> None:
        self.subtrees: list[Subtree] = []

    def append(self, subtree: Subtree) -> list[Subtree]:
        """Returns the subtree, and then each larger one that it completes."""
        completed = [subtree]
        while self.subtrees and self.subtrees[-1].size == completed[-1].size:
            completed.append(joined(self.subtrees.pop(), completed[-1]))
        self.subtrees.append(completed[-1])
        return completed

    @property
    def root(self) -> Subtree:
        return functools.reduce(lambda right, left: joined(left, right), self.subtrees[::-1] or [NO_ENTRIES])


def _json_hash(value: object) -> bytes:
    return leaf_hash(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
