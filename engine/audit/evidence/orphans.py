"""Checkpoints that sign records which are not in the log, because it was restored from an older copy or cut back."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from tenure.engine.audit.errors import BadKey
from tenure.engine.audit.evidence.checkpoints import Checkpoint, CheckpointFolder, named_by, read_checkpoints
from tenure.engine.audit.evidence.coverage import Coverage, life
from tenure.engine.audit.evidence.survey import Survey
from tenure.engine.audit.files import write_file
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.store import has_head
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.times.period import Period
from tenure.verify.signatures import PublicKeys

_ASIDE = "orphaned"


class Orphans(NamedTuple):
    kept_lines: dict[Path, int]  # for each file with orphans, the number of lines before its first orphan
    period: Period  # from when a page that a lost response could have read was in use, until the last orphan
    ends_early: bool  # the log lacks its end, and was not just damaged in a chain that it has closed

    def set_aside(self) -> None:
        """Copies each file to `orphaned/` as proof of what was lost, then cuts the original at its first orphan."""
        for file, count in self.kept_lines.items():
            (folder := file.parent / _ASIDE).mkdir(exist_ok=True)
            proof = folder / file.name
            shutil.copy(file, proof.with_stem(f"{file.stem}.{now_ms()}") if proof.exists() else proof)
            if count:
                write_file(file, b"".join(file.read_bytes().splitlines(True)[:count]), replace=True, mode=0o644)
            else:
                file.unlink()


def find_orphans(database: Database, found: Survey, folder: CheckpointFolder, *spares: Path) -> Orphans | None:
    """A spare copy of the last checkpoint is all that shows a log which was cut back together with its folder."""
    try:
        keys = folder.public_keys()
    except BadKey:  # the survey reports it
        return None
    closed = {boot.chain for boot in found.boots if boot.end}
    kept_lines, times, agreed, ends_early = {}, [], [0], False
    for file in (*(file for file in folder.files() if named_by(file)[0] == found.log), *spares):
        for _, last in _signed_lines(file, keys, found.log, last_only=True):
            if not (lacking := _lacking(database, last)):
                agreed.append(last.time)
                continue
            ends_early |= not lacking <= closed
            for number, checkpoint in _signed_lines(file, keys, found.log, last_only=False):
                if _lacking(database, checkpoint):
                    kept_lines[file] = number
                    times += [checkpoint.time, last.time]
                    break
                agreed.append(checkpoint.time)
    if not kept_lines:
        return None
    through = max(time for time in agreed if time <= min(times))
    lives = (life(found, boot.chain) for boot in found.boots)
    since = min([through + 1, *(period.since or 0 for period in lives if period.overlaps(through + 1, None))])
    return Orphans(kept_lines, Period(since if through else None, max(times) + 1), ends_early)


def bring_back(database: Database, found: Survey, folder: CheckpointFolder) -> None:
    """Puts back the checkpoints that this log has the records of, but that the restore of another copy set aside.

    Those of a time that this log has itself recorded as lost stay where they are.
    """
    coverage = Coverage.of(found, live=False)
    for proof in sorted((folder.path / _ASIDE).glob(f"{found.log}-*.jsonl")):
        signed = _signed_lines(proof, folder.public_keys(), found.log, last_only=False)
        own = list(takewhile(lambda line: not _lacking(database, line[1]), signed))
        if own and not coverage.admits_loss_of(Period(own[-1][1].time, own[-1][1].time + 1)):
            file = folder.path / f"{proof.name.partition('.')[0]}.jsonl"
            content = b"".join(proof.read_bytes().splitlines(True)[: own[-1][0] + 1])
            if not file.exists() or file.stat().st_size < len(content):
                write_file(file, content, replace=True, mode=0o644)


def _signed_lines(file: Path, keys: PublicKeys, log: str, *, last_only: bool) -> Iterator[tuple[int, Checkpoint]]:
    with suppress(FileNotFoundError):
        for number, checkpoint in enumerate(read_checkpoints(file, keys, last_only=last_only)):
            if isinstance(checkpoint, Checkpoint) and checkpoint.log == log:
                yield number, checkpoint


def _lacking(database: Database, checkpoint: Checkpoint) -> set[int]:
    """The chains that do not pass through the checkpoint's heads."""
    with database.read() as connection:
        return {head.chain for head in checkpoint.heads if not has_head(connection, head)}
