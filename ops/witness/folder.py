"""A witness's data directory: its key, the last checkpoint that it cosigned for each log, and those that it refused."""

import fcntl
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tenure.engine.audit.errors import DamagedFile
from tenure.engine.audit.files import take_lock, write_file
from tenure.engine.audit.proving import NoteKey
from tenure.engine.audit.records.stored import Stored
from tenure.ops.settings import BadSettings
from tenure.verify.checkpoints import TreeHead
from tenure.verify.notes import Algorithm, SignedNote

D = TypeVar("D", bound=Stored)

_KEPT_REFUSALS = 50  # of each kind, for each log, this many of the smallest trees are kept, and as many of the largest


class WitnessKey(Stored, frozen=True, omit_defaults=False):
    name: str
    seed: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class WitnessState(Stored, frozen=True, omit_defaults=False):
    checkpoints: dict[str, str]  # by the hash of each log's origin, with the log's signature and the cosignature


class RefusedCheckpoint(Stored, frozen=True, omit_defaults=False):
    refused: str
    cosigned: str  # the checkpoint that it was not shown to extend


def origin_hash(origin: str) -> str:
    return sha256(origin.encode()).hexdigest()


class WitnessFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._key_file = path / "witness-key.json"
        self._state_file = path / "witness-state.json"

    def key(self, name: str | None = None) -> NoteKey:
        """Makes one in a new folder. The state is written first, so a key without a state has lost it."""
        if (self.path / "tenure.db").exists() or (self.path / "secrets").exists():
            raise BadSettings(f"{self.path} is a server's data directory. A witness needs a --data-dir of its own.")
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if not self._key_file.exists() and not (self._state_file.exists() and self.checkpoints()):
            _write(self._state_file, WitnessState({}))
            _write(self._key_file, WitnessKey(name or f"witness/{secrets.token_hex(8)}", secrets.token_bytes(32)))
        stored = _read(self._key_file, WitnessKey)
        if name and name != stored.name:
            raise BadSettings(f"The witness in {self.path} is named {stored.name!r}. Its name is part of its key.")
        return NoteKey(stored.name, Algorithm.ED25519_COSIGNATURE, Ed25519PrivateKey.from_private_bytes(stored.seed))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Two witnesses with one key would each cosign a history that the other had not seen."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            if not take_lock(descriptor, fcntl.LOCK_EX, seconds=0):
                raise OSError(f"Another witness is using {self.path}. Stop it, or give this one its own --data-dir.")
            yield
        finally:
            os.close(descriptor)

    def checkpoints(self) -> dict[str, str]:
        return _read(self._state_file, WitnessState).checkpoints

    def store(self, checkpoints: dict[str, str]) -> None:
        _write(self._state_file, WitnessState(checkpoints), replace=True)

    def keep_refused(self, kind: str, refused: SignedNote, cosigned: str) -> None:
        head = TreeHead.parse(refused.text)
        folder = self.path / "refused" / origin_hash(head.origin)
        folder.mkdir(parents=True, exist_ok=True)
        if not (file := folder / f"{kind}-{head.size:020}-{head.root.hex()[:16]}.json").exists():
            _write(file, RefusedCheckpoint(refused=str(refused), cosigned=cosigned))
        for surplus in sorted(folder.glob(f"{kind}-*"))[_KEPT_REFUSALS:-_KEPT_REFUSALS]:
            surplus.unlink()


def _write(file: Path, document: Stored, *, replace: bool = False) -> None:
    write_file(file, json.dumps(document.fields(), indent=2).encode(), replace=replace)


def _read(file: Path, kind: type[D]) -> D:
    if not (document := kind.read(file.read_bytes()) if file.exists() else None):
        raise DamagedFile(
            f"{file} is missing or damaged. A witness that has forgotten what it cosigned could cosign a fork, and so "
            "could one that is restored from a backup. Start a new witness, with a new key, in another --data-dir."
        )
    return document
