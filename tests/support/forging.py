"""Trees and proofs that are built from their specifications alone, and every small way to corrupt one.

RFC 6962's three definitions are written out here, and so are the formats in docs/proofs.md. No hash comes from the code
under test.
"""

import base64
import functools
import json
import random
import struct
from hashlib import sha256

from tenure.verify.checkpoints import TreeHead

START = 1_800_000_000_000  # the time of a made-up log's first leaf


def b64(data):
    return base64.b64encode(data).decode()


def _split(size):
    return max(1 << bits for bits in range(size.bit_length()) if 1 << bits < size)


@functools.cache
def tree_hash(leaves):
    """RFC 6962's MTH, of a tuple."""
    if len(leaves) < 2:
        return sha256(b"".join(b"\0" + leaf for leaf in leaves)).digest()
    split = _split(len(leaves))
    return sha256(b"\1" + tree_hash(leaves[:split]) + tree_hash(leaves[split:])).digest()


def audit_path(index, leaves):
    """RFC 6962's PATH."""
    if len(leaves) == 1:
        return []
    split = _split(len(leaves))
    if index < split:
        return [*audit_path(index, leaves[:split]), tree_hash(leaves[split:])]
    return [*audit_path(index - split, leaves[split:]), tree_hash(leaves[:split])]


def consistency_proof(old_size, leaves, is_known=True):
    """RFC 6962's PROOF."""
    if old_size == len(leaves):
        return [] if is_known else [tree_hash(leaves)]
    split = _split(len(leaves))
    if old_size <= split:
        return [*consistency_proof(old_size, leaves[:split], is_known), tree_hash(leaves[split:])]
    return [*consistency_proof(old_size - split, leaves[split:], False), tree_hash(leaves[:split])]


def entry(name, started, **fields):
    plain = {"type": "response", "version": 1, "request_id": name, "started": started, "outcome": "completed"}
    facts = {"delivered_tokens": 3, "verdict": "clean", "differed": False, "disclosed": False}
    return plain | facts | {"receipt": b64(sha256(name.encode()).digest())} | fields


def subtree(pieces):
    """The piece that stands for these."""
    if not pieces:
        return {"type": "subtree", "size": 0, "earliest": 0, "latest": 0, "hash": b64(bytes(32))}
    if len(pieces) == 1:
        earliest = latest = pieces[0]["started"]
        hashed = b"\0" + json.dumps(pieces[0], sort_keys=True, separators=(",", ":")).encode()
    else:
        halves = subtree(pieces[: _split(len(pieces))]), subtree(pieces[_split(len(pieces)) :])
        earliest, latest = min(half["earliest"] for half in halves), max(half["latest"] for half in halves)
        hashed = b"\1" + b"".join(map(_packed, halves))
    digest = b64(sha256(hashed).digest())
    return {"type": "subtree", "size": len(pieces), "earliest": earliest, "latest": latest, "hash": digest}


def _packed(piece):
    return struct.pack(">QQQ", piece["size"], piece["earliest"], piece["latest"]) + base64.b64decode(piece["hash"])


class MadeUpLog:
    """The log of an operator who puts whatever it likes into each leaf for the tenant `acme`."""

    def __init__(self):
        self._random = random.Random(0)
        self._salt, self._number = self._random.randbytes(32), self._random.randrange(1 << 20)
        self._leaves, self._opened, self.entries = (), [], []

    @property
    def now(self):
        return START + 3000 * len(self._leaves)

    @property
    def head(self):
        return TreeHead("example.com/log", len(self._leaves), tree_hash(self._leaves))

    def grow(self, *entries, leaves=1):
        self.entries += entries
        root, name = _packed(subtree(self.entries)), sha256(b"tenure name 1\n" + self._salt + b"acme").digest()
        for _ in range(leaves):
            blind, chains, *path = (self._random.randbytes(32) for _ in range(22))
            directory = sha256(b"\0" + blind + name + root).digest()
            for height, sibling in enumerate(path):
                pair = sibling + directory if self._number >> height & 1 else directory + sibling
                directory = sha256(b"\1" + pair).digest()
            leaf = {"time": self.now, "chains": b64(chains), "directory": b64(directory)}
            listing = {"entries": len(self.entries), "blind": b64(blind), "path": list(map(b64, path))}
            self._opened.append({"index": len(self._leaves), "leaf": leaf, "listing": listing})
            self._leaves += (b"tenure leaf 1\n" + struct.pack(">Q", self.now) + chains + directory,)

    def excerpt(self, period, leaves, unlisted=()):
        opened = [
            self._opened[index]
            | {"path": list(map(b64, audit_path(index, self._leaves)))}
            | ({"listing": None} if index in unlisted else {})
            for index in leaves
        ]
        pieces = [each if each["started"] in period else subtree([each]) for each in self.entries]
        return {"version": 1, "name_salt": b64(self._salt), "number": self._number, "pieces": pieces, "leaves": opened}


def rearranged(items):
    """The list with each element in turn dropped, repeated, and swapped with the next."""
    for at in range(len(items)):
        yield items[:at] + items[at + 1 :]
        yield items[: at + 1] + items[at:]
        if items[at + 1 : at + 2] not in ([], [items[at]]):
            yield [*items[:at], items[at + 1], items[at], *items[at + 2 :]]


def retyped(text):
    """The text with each character in turn changed, dropped and doubled."""
    for at, character in enumerate(text):
        for instead in ("2" if character == "1" else "1", "", character * 2):
            yield text[:at] + instead + text[at + 1 :]


def corrupted(value, where=""):
    """Yields a place in some JSON, and the JSON with that place changed, for every place."""
    if value is not None:
        yield where, None
    if isinstance(value, dict):
        yield f"{where}.unknown", value | {"unknown": 1}
        for key, inner in value.items():
            yield from ((place, value | {key: other}) for place, other in corrupted(inner, f"{where}.{key}"))
    elif isinstance(value, list):
        yield from ((where, other) for other in rearranged(value))
        for at, inner in enumerate(value):
            for place, other in corrupted(inner, f"{where}[{at}]"):
                yield place, [*value[:at], other, *value[at + 1 :]]
    elif isinstance(value, bool):
        yield where, not value
    elif isinstance(value, int):
        yield from ((where, other) for other in (value + 1, value - 1, 2**53, 2**64))
    elif isinstance(value, str):
        yield from ((where, other) for other in (("B" if value[:1] == "A" else "A") + value[1:], value + "A"))
    else:
        yield where, 1
