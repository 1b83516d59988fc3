"""Opens the audit log for a command, in the name of the user who runs it."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection

from tenure.engine.audit import control
from tenure.engine.audit.proving import Panel, Sighting
from tenure.engine.audit.questions import Inquiry
from tenure.engine.audit.records.witnesses import Witness
from tenure.ops.host import actor
from tenure.ops.settings import Settings
from tenure.ops.storage.filling import filling
from tenure.ops.storage.inquiries import open_inquiry
from tenure.ops.storage.opening import open_home, readable
from tenure.verify.notes import SignedNote, VerifierKey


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
        inquiry = dataclasses.replace(inquiry, panel=Panel(settings.witnesses, bool(settings.witness), _ask_witnesses))
        if ray:
            from tenure.ops.cluster.spread import over_ray  # slow to import

            spread = over_ray(settings.model_copy(update={"ray": ray}), is_sqlite=bool(inquiry.database.file))
            inquiry = dataclasses.replace(inquiry, spread=spread)
        yield inquiry


@contextmanager
def reading(settings: Settings) -> Iterator[Connection]:
    with readable(settings) as (database, _), database.read() as connection:
        yield connection


def _ask_witnesses(witnesses: Sequence[Witness], empty_trees: dict[VerifierKey, SignedNote | None]) -> list[Sighting]:
    from tenure.gateway.watchdog.sightings import ask_witnesses  # slow to import

    return ask_witnesses(witnesses, empty_trees)
