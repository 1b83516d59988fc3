"""Runs an export: once to the end of the log, or for as long as it is read."""

import time
from collections.abc import Callable

from tenure.engine.audit.evidence.survey import survey
from tenure.engine.audit.export.feed import Event, Feed, Position
from tenure.engine.audit.log.faults import read_faults
from tenure.engine.audit.queries.inquiry import Inquiry, damage_of
from tenure.engine.audit.replay.catch_up import Rebuild

_POLL_SECONDS = 1


def export(
    inquiry: Inquiry, after: str | None, send: Callable[[list[Event]], None], warn: Callable[[str], None], follow: bool
) -> bool:
    """Returns whether the log was undamaged. Each problem is passed to `warn` once."""
    position, told = None if after is None else Position.parse(after), set[str]()
    if not inquiry.original:  # a record in a scratch copy would be gone when its cursor came back
        inquiry.put_on_record(survey(inquiry.database, inquiry.checkpoints), "export", resumed=after is not None)
    while True:
        found = survey(inquiry.database, inquiry.checkpoints, inquiry.archive)
        inquiry.update_verdicts(found, Rebuild.IF_UNSIGNED)
        position, before = position or Position(found.log), None
        while str(position) != before:
            before = str(position)
            with inquiry.database.read() as connection:  # a short transaction for each batch, since `send` may block
                found.catalog = inquiry.archive.open(connection)[0] if inquiry.archive else found.catalog
                found.faults = read_faults(connection)
                damage = damage_of(connection, found)
                feed = Feed(connection, found, damage)
                feed.check(position)
                events = feed.batch(position)
            for problem in (problem for listed in damage.values() for problem in listed if problem not in told):
                told.add(problem)
                warn(problem)
            send(events)
            if any(chain not in found.chains or not found.chains[chain].lead for chain in position.chains):
                break  # a server has started since the survey
        else:
            if not follow:
                return not told
        time.sleep(_POLL_SECONDS)
