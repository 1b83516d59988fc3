"""Signed heads of the chains, kept outside the database.

Whoever can write to the database can recompute a chain. They cannot make it pass through a head
that was signed before they came.
"""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, select

from tenure.engine.audit.chain import CONTROL_CHAIN, Head
from tenure.engine.audit.clock import iso, now_ms
from tenure.engine.audit.evidence.signing import BadSignature, PublicKeys, Signer, check_signature, load_public_keys
from tenure.engine.audit.tables import links

_KIND = "tenure.checkpoint"
_TAIL_BYTES = 1 << 18  # two lines with the heads of a thousand workers


class Checkpoint(NamedTuple):
    time: str
    heads: list[Head]


def log_id(connection: Connection) -> str:
    """Names a log by its first link, which no other log has."""
    first = connection.scalar(select(links.c.hash).where(links.c.chain == CONTROL_CHAIN, links.c.first_seq == 1))
    return str(first or "empty")[:16]


@dataclass(frozen=True)
class CheckpointFolder:
    """A file of JSON lines for each start of a server, named LOG-CHAIN-TIME.jsonl, and the public keys."""

    path: Path
    pinned_keys: Sequence[Path] = ()  # if given, the folder's own keys are not believed
    shared: bool = False  # it is expected to hold another log's checkpoints too

    @property
    def key_folder(self) -> Path:
        return self.path / "keys"

    def public_keys(self) -> PublicKeys:
        return load_public_keys(self.pinned_keys or sorted(self.key_folder.glob("*.pem")))

    def files(self) -> list[Path]:
        return sorted(self.path.glob("*.jsonl"))


class CheckpointWriter:
    def __init__(self, folder: CheckpointFolder, signer: Signer, log: str, chain: int) -> None:
        self._file = folder.path / f"{log}-{chain}-{now_ms()}.jsonl"
        self._signer = signer
        self._log = log

    def write(self, heads: Sequence[Head]) -> None:
        statement = self._signer.sign(_KIND, {"log": self._log, "time": iso(now_ms()), "heads": heads})
        line = json.dumps(statement, separators=(",", ":")).encode() + b"\n"
        with self._file.open("ab", buffering=0) as file:
            size = file.tell()
            if file.write(line) != len(line):
                file.truncate(size)
                raise OSError("the disk is full")
            os.fsync(file.fileno())


def read_checkpoints(file: Path, keys: PublicKeys, *, last_only: bool) -> Iterator[Checkpoint | str]:
    """Each checkpoint, or what is wrong with it. A last line that a crash left unfinished is passed over."""
    with file.open("rb") as stream:
        lines: Iterator[tuple[int | str, bytes]] = enumerate(stream, 1)
        if last_only:
            stream.seek(max(0, file.stat().st_size - _TAIL_BYTES))
            lines = iter([("last", line) for line in stream if line.endswith(b"\n")][-1:])
        for number, line in lines:
            if line.endswith(b"\n"):
                try:
                    statement = check_signature(_KIND, line, keys)
                    yield Checkpoint(statement["time"], [Head(*head) for head in statement["heads"]])
                except BadSignature as error:
                    yield f"Checkpoint file {file.name}, line {number}: {error}."
