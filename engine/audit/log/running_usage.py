"""What running requests have used so far. It is logged so that they can still be charged if their server dies."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec
from sqlalchemy import Connection, select

from tenure.engine.audit.log.tables import notes
from tenure.engine.audit.records.facts import Note

RUNNING_USAGE = "running_usage"


class UsedSoFar(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int


class _Detail(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """This is a stored format. It lists only the requests that have advanced, each with its totals."""

    requests: dict[int, UsedSoFar]
    version: Literal[1]


def usage_note(requests: Mapping[int, UsedSoFar]) -> Note:
    return Note(RUNNING_USAGE, None, None, msgspec.json.encode(_Detail(dict(requests), version=1)).decode())


def last_noted(connection: Connection, chain: int, requests: Collection[int], *, after: int) -> dict[int, UsedSoFar]:
    """The newest totals of those of `requests` that have any. It reads backwards, and not beyond record `after`."""
    found: dict[int, UsedSoFar] = {}
    details = select(notes.c.detail).where(notes.c.chain == chain, notes.c.kind == RUNNING_USAGE, notes.c.seq > after)
    with connection.execute(details.order_by(notes.c.seq.desc()), execution_options={"yield_per": 100}) as rows:
        for (detail,) in rows:
            with suppress(msgspec.MsgspecError, TypeError):  # skip an altered record: its link will fail verification
                noted = msgspec.json.decode(detail, type=_Detail).requests
                found = {request: used for request, used in noted.items() if request in requests} | found
            if len(found) == len(requests):
                break
    return found
