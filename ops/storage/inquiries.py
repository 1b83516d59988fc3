"""Opens a log for questions, or for the commands that remove something from it."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from tenure.engine.audit.custody import CursorSigner, Home, Keeper, keeping
from tenure.engine.audit.errors import UNTIL_ACCEPTED, BadKey
from tenure.engine.audit.questions import Inquiry
from tenure.engine.audit.writing import Database
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.data_dir import checkpoints_of, database_url, home_of, require_no_snapshot
from tenure.ops.storage.lock import is_known_to_be_stopped
from tenure.ops.storage.opening import open_home, readable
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
    """Builds an Inquiry with whichever secret keys can be read. Most queries need none of them."""
    checkpoints, digests, key = dataclasses.replace(home.checkpoints, pinned_keys=pinned_keys), None, None
    with suppress(BadKey):
        digests = home.keys.digests()
    with suppress(BadKey):
        key = home.keys.signer.key()
    return Inquiry(
        home.database,
        checkpoints,
        actor,
        CursorSigner(key, checkpoints.public_keys),
        digests,
        may_be_live=not (checkpoints.label() or is_known_to_be_stopped(home.path, home.database)),
        archive=dataclasses.replace(home.archive, public_keys=checkpoints.public_keys),
        spread=over_cores,
        home=home,
    )


@contextmanager
def open_keeper(settings: Settings, actor: str) -> Iterator[Keeper]:
    """Only a log's original may remove anything from it."""
    require_no_snapshot(settings)
    with open_home(settings) as home:
        home.require_original()
        with keeper_of(home, actor) as keeper:
            yield keeper


def keeper_of(home: Home, actor: str) -> AbstractContextManager[Keeper]:
    home.create_first_keys()
    return keeping(inquiry_into(home, actor), home.archive, home.published_signer())
