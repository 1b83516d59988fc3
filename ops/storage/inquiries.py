"""Opens a log for questions, or for the commands that remove something from it."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tenure.engine.audit.custody import Home, Keeper, keeping
from tenure.engine.audit.errors import UNTIL_ACCEPTED
from tenure.engine.audit.questions import Inquiry
from tenure.engine.audit.writing import Database
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.data_dir import checkpoints_of, database_url, home_of, require_no_snapshot
from tenure.ops.storage.opening import is_known_to_be_stopped, open_home, readable
from tenure.ops.storage.spread import over_cores


@contextmanager
def open_inquiry(settings: Settings, actor: str, pinned_keys: Sequence[Path] = ()) -> Iterator[Inquiry]:
    if settings.checkpoint_dir and not settings.checkpoint_dir.is_dir():
        raise BadSettings(f"--checkpoint-dir is {settings.checkpoint_dir}, which is not a folder.")
    with readable(settings) as (database, reason):
        home, caveats = home_of(settings, database), []
        inquiry = inquiry_into(home, actor, pinned_keys)
        if (logged := home.checkpoints.path) != checkpoints_of(settings).path:
            caveats.append(f"The checkpoints are from {logged}, on the log's own word. Give --checkpoint-dir.")
        if reason:
            caveats.insert(0, f"The database is {reason}, so this question was not recorded in it.")
            inquiry = dataclasses.replace(
                inquiry, original=str(Database(database_url(settings))), may_be_live=False, home=None
            )
        elif copied := home.why_a_copy():
            caveats.append(f"{copied} {UNTIL_ACCEPTED}")
        yield dataclasses.replace(inquiry, caveats=caveats)


def inquiry_into(home: Home, actor: str, pinned_keys: Sequence[Path] = ()) -> Inquiry:
    is_stopped = home.checkpoints.label() or is_known_to_be_stopped(home.path, home.database)
    return dataclasses.replace(Inquiry.of(home, actor, pinned_keys, over_cores), may_be_live=not is_stopped)


@contextmanager
def open_keeper(settings: Settings, actor: str) -> Iterator[Keeper]:
    """Only a log's original may remove anything from it."""
    require_no_snapshot(settings)
    with open_home(settings) as home:
        home.require_original()
        with keeping(home, actor, over_cores) as keeper:
            yield keeper
