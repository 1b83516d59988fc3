"""Opens the audit log for a command, in the name of the user who runs it."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection

from tenure.engine.audit import control
from tenure.engine.audit.questions import Inquiry
from tenure.ops.host import actor
from tenure.ops.settings import Settings
from tenure.ops.storage.filling import filling
from tenure.ops.storage.inquiries import open_inquiry
from tenure.ops.storage.opening import open_home, readable


@contextmanager
def changing(settings: Settings, *, create: bool) -> Iterator[control.Change]:
    with open_home(settings, create=create) as home, home.change(actor()) as change:
        yield change


@contextmanager
def copying(settings: Settings, folder: Path) -> Iterator[tuple[Inquiry, Path]]:
    """Yields the log, and the draft of a folder to copy it into."""
    if settings.checkpoint_dir and not settings.checkpoint_dir.is_dir():
        raise OSError(
            f"Nothing was copied, because --checkpoint-dir is {settings.checkpoint_dir}, which is not a folder."
        )
    with open_inquiry(settings, actor()) as inquiry, filling(folder) as draft:
        yield inquiry, draft


@contextmanager
def inquiring(settings: Settings, public_keys: Sequence[Path] | None, ray: str | None = None) -> Iterator[Inquiry]:
    with open_inquiry(settings, actor(), public_keys or ()) as inquiry:
        if ray:
            from tenure.ops.cluster.spread import over_ray  # slow to import

            spread = over_ray(settings.model_copy(update={"ray": ray}), is_sqlite=bool(inquiry.database.file))
            inquiry = dataclasses.replace(inquiry, spread=spread)
        yield inquiry


@contextmanager
def reading(settings: Settings) -> Iterator[Connection]:
    with readable(settings) as (database, _), database.read() as connection:
        yield connection
