"""What `watch` remembers between two looks, in its state folder."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Literal, Self

import msgspec

from .breaches import Breach, Opening
from .checkpoints import TreeHead
from .errors import Refused
from .notes import SignedNote, VerifierKey

_THINNING = 32  # the gap between two kept checkpoints may grow to this fraction of their age


class Memory(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    version: Literal[1] = 1
    log: str  # its verifier key
    checkpoints: list[str] = []  # all of one tree, smallest first. Older ones help to prove a fork after a rollback.
    opening: Opening | None = None  # the latest that all later ones are known to extend
    opened: int = 0  # how many of the first leaves have been opened
    first_listed: int | None = None  # the first leaf that is known to list the tenant
    since: int = 0  # the time before which, by the server's account, the tenant had no entry
    reported: int = 0  # how many of the tenant's first entries have been searched for findings
    reported_leaf: int | None = None  # the leaf that had just those

    @classmethod
    def load(cls, folder: Path, log: VerifierKey) -> Self:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (file := folder / "state.json").exists():
            return cls(log=str(log))
        try:
            memory = msgspec.json.decode(file.read_bytes(), type=cls)
        except (ValueError, msgspec.DecodeError) as error:
            raise Refused(f"{file} is damaged ({error}). Restore it, or start afresh with another --state.") from error
        if memory.log != str(log):
            raise Refused(f"{folder} follows another log, {memory.log}. Give another --state.")
        return memory

    def save(self, folder: Path) -> None:
        _write(folder / "state.json", msgspec.json.encode(self))

    def keep(self, checkpoint: str) -> None:
        """Keeps it if it is the largest so far, and thins out the older ones."""
        size, kept = head_of(checkpoint).size, self.checkpoints
        sizes = [head_of(each).size for each in kept]
        if size > max(sizes, default=-1):
            for index in range(len(kept) - 2, 0, -1):
                if sizes[index + 1] - sizes[index - 1] < (size - sizes[index + 1]) // _THINNING:
                    del kept[index], sizes[index]
            kept.append(checkpoint)


def head_of(checkpoint: str) -> TreeHead:
    """This checks no signature."""
    return TreeHead.parse(SignedNote.parse(checkpoint).text)


def keep_breach(folder: Path, breach: Breach) -> Path:
    encoded = msgspec.json.encode(breach)
    _write(file := folder / f"breach-{hashlib.sha256(encoded).hexdigest()[:16]}.json", encoded)
    return file


def _write(file: Path, data: bytes) -> None:
    """A crash leaves the old file or the new one. Only its owner can read it."""
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
        draft.write(data)
        draft.flush()
        os.fsync(draft.fileno())
    Path(draft.name).replace(file)
