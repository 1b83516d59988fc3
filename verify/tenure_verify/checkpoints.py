"""A tree's signed head, and the proof that a leaf is under it: c2sp.org/tlog-checkpoint and /tlog-proof."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from .errors import Refused
from .merkle import HASH_BYTES
from .notes import Algorithm, SignedNote, VerifierKey, decoded, encoded

NUMBER = "0|[1-9][0-9]{0,17}"

_PROOF_HEADER = "c2sp.org/tlog-proof@v1"


class TreeHead(NamedTuple):
    """The text of a checkpoint."""

    origin: str  # the log's name
    size: int
    root: bytes

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(rf"(.+)\n({NUMBER})\n(.+)\n(.+\n)*", text)
        if not match or len(root := decoded(match[3])) != HASH_BYTES:
            raise Refused("This is not a checkpoint, whose lines are a log's origin, its size and its root hash.")
        return cls(match[1], int(match[2]), root)

    def __str__(self) -> str:
        return f"{self.origin}\n{self.size}\n{encoded(self.root)}\n"


class Vouched(NamedTuple):
    """A head that the log has signed, and a quorum of witnesses has cosigned."""

    head: TreeHead
    witnesses: dict[VerifierKey, int]  # when each of the pinned witnesses cosigned, in seconds by its own clock
    seconds: int | None  # a quorum had seen no later head at this time. None if no witness was required.


@dataclass(frozen=True)
class Policy:
    """The keys that you have pinned, and how many of the witnesses must have cosigned."""

    log: VerifierKey
    witnesses: frozenset[VerifierKey] = frozenset()
    quorum: int = 0

    def __post_init__(self) -> None:
        if self.log.algorithm is not Algorithm.ED25519:
            raise Refused(f"{self.log.name!r} has a witness's key, and was given as the log.")
        if logs := [key.name for key in self.witnesses if key.algorithm is Algorithm.ED25519]:
            raise Refused(f"{logs[0]!r} has a log's key, and was given as a witness.")
        if len({key.public for key in self.witnesses}) < len(self.witnesses):
            raise Refused("Two of the witnesses have one key, so they are one witness.")
        if not 0 <= self.quorum <= len(self.witnesses):
            raise Refused(f"A quorum of {self.quorum} cannot be had from {len(self.witnesses)} witnesses.")

    def open(self, checkpoint: str) -> Vouched:
        note = SignedNote.parse(checkpoint)
        head = TreeHead.parse(note.text)
        if head.origin != self.log.name or note.signed_at(self.log) is None:
            raise Refused(f"The checkpoint of {head.origin!r} is not signed by the log that you pinned.")
        times = {key: seconds for key in self.witnesses if (seconds := note.signed_at(key))}
        if len(times) < self.quorum:
            raise Refused(f"{len(times)} of your witnesses have cosigned the checkpoint, and {self.quorum} must.")
        return Vouched(head, times, sorted(times.values())[-self.quorum] if self.quorum else None)


class InclusionProof(NamedTuple):
    extra: bytes  # from which the leaf is computed
    leaf_index: int
    path: list[bytes]
    checkpoint: str

    @classmethod
    def parse(cls, text: str) -> Self:
        lines = rf"{re.escape(_PROOF_HEADER)}\n(?:extra (.*)\n)?index ({NUMBER})\n((?:.+\n)*)\n((?s:.*))"
        if not (match := re.fullmatch(lines, text)):
            raise Refused(f"This is not a proof in the format {_PROOF_HEADER}.")
        path = [decoded(line) for line in match[3].split("\n")[:-1]]
        return cls(decoded(match[1] or ""), int(match[2]), path, match[4])

    def __str__(self) -> str:
        extra = [f"extra {encoded(self.extra)}"] if self.extra else []
        lines = _PROOF_HEADER, *extra, f"index {self.leaf_index}", *map(encoded, self.path)
        return "\n".join([*lines, "", self.checkpoint])
