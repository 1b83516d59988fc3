"""Checkpoints: the signed heads of the log's chains, kept outside the database.

Someone who can write to the database can recompute a chain, but cannot make it pass through a head signed earlier.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tenure.engine.audit.evidence.secret_keys import Signer, load_public_keys
from tenure.engine.audit.files import sync, sync_path, write_file
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.records.signing import check_signature
from tenure.engine.audit.records.stored import Signed, Stored
from tenure.engine.audit.times.clock import from_iso, iso, now_ms
from tenure.verify.errors import BadSignature
from tenure.verify.signatures import PublicKeys

_TAIL_BYTES = 1 << 18  # enough of a file's end for two checkpoints, each with the heads of a thousand workers


class Checkpoint(Signed, frozen=True):
    """A server's signed statement that everything it had delivered by `time` is in the log, up to these heads."""

    log: str
    signed_at: str = msgspec.field(name="time")
    heads: list[Head]  # the control chain's, the server's own, and then its workers'

    @property
    def time(self) -> int:
        return from_iso(self.signed_at)

    @property
    def control_seq(self) -> int:
        return self.heads[0].seq

    @property
    def server(self) -> int:
        return self.heads[1].chain


class CopyLabel(Stored, frozen=True):
    """The label of a snapshot or backup. It is not signed, so it clears nobody unless the log agrees with it."""

    through: str | None  # the last moment that the copy's checkpoints covered when it was made
    whole: bool  # nothing was missing from the end of the original

    @property
    def time(self) -> int | None:
        return from_iso(self.through) if self.through else None


@dataclass(frozen=True)
class CheckpointFolder:
    """Holds the public keys, and a file of checkpoints for each start of a server, named LOG-CHAIN-TIME.jsonl."""

    path: Path
    pinned_keys: Sequence[Path] = ()  # if given, only these public keys are trusted, and not the folder's own
    shared: bool = False  # the folder is expected to hold another log's checkpoints too

    @property
    def key_folder(self) -> Path:
        return self.path / "keys"

    def key_files(self) -> list[Path]:
        """The public keys, and the voucher that each got from the key before it."""
        return [*self.key_folder.glob("*.pem"), *self.key_folder.glob("*.voucher")]

    def public_keys(self) -> PublicKeys:
        return load_public_keys(self.pinned_keys or sorted(self.key_folder.glob("*.pem")))

    def files(self, log: str = "", chain: int | None = None) -> list[Path]:
        return sorted(self.path.glob("*.jsonl" if chain is None else f"{log}-{chain}-*.jsonl"))

    def began(self, log: str) -> int | None:
        """Returns when that log's first server started, according to the names of its checkpoint files."""
        times = (file.stem.rpartition("-")[2] for file in self.files() if named_by(file)[0] == log)
        return min((int(time) for time in times if time.isdecimal()), default=None)

    @property
    def label_file(self) -> Path:
        return self.path / "COPY.json"

    def label(self) -> CopyLabel | None:
        """None unless this folder belongs to a snapshot, or to a backup that has not been accepted."""
        try:
            label = CopyLabel.of(json.loads(self.label_file.read_bytes()))
            return label if label.time else CopyLabel(None, label.whole)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (TypeError, ValueError):
            return CopyLabel(None, whole=False)

    def write_label(self, through: int | None, *, whole: bool) -> None:
        fields = CopyLabel(iso(through) if through else None, whole).fields()
        write_file(self.label_file, json.dumps(fields).encode(), mode=0o644)


def named_by(file: Path) -> tuple[str, int | None]:
    """The log and the chain that a checkpoint file's name claims."""
    chain = re.fullmatch(r"\w+-(\d+)-\d+", file.stem)
    return file.name.partition("-")[0], int(chain[1]) if chain else None


class CheckpointWriter:
    def __init__(self, folder: CheckpointFolder, signer: Signer, log: str, chain: int, spare: Path) -> None:
        """`spare` gets a copy of the newest checkpoint, so that the next start can tell a crash from a cut log."""
        self._file = folder.path / f"{log}-{chain}-{now_ms()}.jsonl"
        self._spare = spare
        self._signer = signer
        self._log = log
        self._begun = False

    def write(self, time: int, heads: Sequence[Head]) -> None:
        statement = self._signer.sign(Checkpoint(self._log, iso(time), list(heads)))
        line = json.dumps(statement, separators=(",", ":")).encode() + b"\n"
        self.require_file()
        with self._file.open("ab", buffering=0) as file:
            size = file.tell()
            if file.write(line) != len(line):
                file.truncate(size)
                raise OSError("the disk is full")
            sync(file.fileno())
        if not self._begun:
            sync_path(self._file.parent)
            self._begun = True
        self._spare.write_bytes(line)

    def require_file(self) -> None:
        """Raises if the checkpoint file has disappeared, because creating it again would hide the loss."""
        if self._begun and not self._file.exists():
            raise OSError(
                f"{self._file} is gone. Put the folder back, or restart the server to be told what is missing"
            )


def read_checkpoints(file: Path, keys: PublicKeys, *, last_only: bool) -> Iterator[Checkpoint | str]:
    """Yields each checkpoint, or what is wrong with it. Skips a last line that a crash left unfinished."""
    with file.open("rb") as stream:
        lines: Iterator[tuple[int | str, bytes]] = enumerate(stream, 1)
        if last_only:
            stream.seek(max(0, file.stat().st_size - _TAIL_BYTES))
            lines = iter([("last", line) for line in stream if line.endswith(b"\n")][-1:])
        for number, line in lines:
            if line.endswith(b"\n"):
                try:
                    yield check_signature(line, keys, Checkpoint)
                except BadSignature as error:
                    yield f"Checkpoint file {file.name}, line {number}: {error}."
