"""Fills a folder with a backup or a snapshot, which exists only once it is whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from tenure.engine.audit.errors import OutOfReach, cause_of
from tenure.engine.audit.files import sync_path
from tenure.ops.settings import BadSettings

_UNFINISHED = ".tenure-unfinished"


def _require_new_or_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(each.name != _UNFINISHED for each in folder.iterdir())):
        raise BadSettings(f"{folder} must be a new or empty folder, so that nothing is overwritten or mixed in.")


def make_empty(folder: Path) -> None:
    """Raises unless the folder is new or empty. A new folder is created with access for its owner only."""
    _require_new_or_empty(folder)
    folder.mkdir(0o700, parents=True, exist_ok=True)


def require_finished(folder: Path) -> None:
    if folder.name.endswith(_UNFINISHED) or (folder / _UNFINISHED).exists():
        raise OSError(f"{folder} is a backup or a snapshot that was never finished. Take it again.")


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a draft to copy into, whose files become the folder's at the end. Only its owner can open a new folder.

    The draft is beside a new folder, and takes its name. One that exists may be a mount point, so its draft is in it.
    """
    _require_new_or_empty(folder := folder.absolute())
    draft = folder / _UNFINISHED if folder.exists() else folder.with_name(folder.name + _UNFINISHED)
    shutil.rmtree(draft, ignore_errors=True)  # an earlier run was killed
    try:
        draft.mkdir(0o700, parents=True)
        yield draft
        for part in (*draft.rglob("*"), draft):
            sync_path(part)
        if draft.parent == folder:
            for part in list(draft.iterdir()):
                part.rename(folder / part.name)
            draft.rmdir()
        else:
            draft.rename(folder)
        sync_path(draft.parent)
    except OutOfReach as error:
        advice = "Put it back, or name where it is. To copy what there is, add --partial."
        raise OSError(f"Nothing was copied to {folder}. {error} {advice}") from error
    except (OSError, DBAPIError) as error:
        raise OSError(f"Cannot make the copy in {folder}: {cause_of(error)}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
