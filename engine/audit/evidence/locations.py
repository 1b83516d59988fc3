"""Where a log says that its checkpoints have been kept."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from tenure.engine.audit.evidence.checkpoints import CheckpointFolder
from tenure.engine.audit.log import control
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.store import log_id
from tenure.engine.audit.records.actions import BackupRestored, ChainOpened
from tenure.engine.audit.records.stored import Stored


def logged_checkpoints(database: Database, data_dir: Path) -> Path | None:
    """The folder that the last server or restore named. None if there is none, or if `data_dir` has its own."""
    own = CheckpointFolder(data_dir / "checkpoints")
    with database.read() as connection:
        log, named = log_id(connection), list(_storage_settings(connection))
    if not named or own.label():
        return None
    entry, settings = named[-1]
    if not isinstance(logged := settings.get("checkpoint_dir"), str):
        return None
    if isinstance(entry.detail, ChainOpened) and own.files(log, entry.seq):  # they were gathered here
        return None
    folder, old_data_dir = Path(logged), str(settings.get("data_dir"))
    if folder.is_relative_to(old_data_dir) and (moved := data_dir / folder.relative_to(old_data_dir)).is_dir():
        return moved  # it was inside the data directory, and went along when that was renamed or copied
    return folder if folder.is_dir() else None


def every_checkpoint_folder(database: Database) -> set[Path]:
    """Those that the log has used since its last restore, if they are in reach. One may know more than a copy does."""
    named: list[dict[str, Any]] = []
    with database.read() as connection:
        for entry, settings in _storage_settings(connection):
            named = [*named, settings] if isinstance(entry.detail, ChainOpened) else [settings]
    folders = {Path(str(each.get("checkpoint_dir") or f"{each.get('data_dir')}/checkpoints")) for each in named}
    return {folder for folder in folders if folder.is_absolute() and folder.is_dir()}


def _storage_settings(connection: Connection) -> Iterator[tuple[control.Entry[Stored], dict[str, Any]]]:
    for entry in control.entries(connection, ChainOpened, BackupRestored):
        match entry.detail:
            case ChainOpened(worker=None, settings=settings) if "data_dir" in settings:
                yield entry, settings
            case BackupRestored(data_dir=str(data_dir), checkpoint_dir=checkpoint_dir):
                yield entry, {"data_dir": data_dir, "checkpoint_dir": checkpoint_dir}
