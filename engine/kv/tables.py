"""Page tables, and what a step does through them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tenure.engine.api import Holder


class PageRef(NamedTuple):
    page: int
    generation: int


PageTable = tuple[PageRef, ...]


@dataclass(slots=True)
class Access:
    """The slots that one sequence touches in one step. G4 checks this, the executor runs it, and the recorder logs it.

    The step writes the positions from `start` up to `end` through `table`, and reads every position before `end`. A
    step with sliding-window or sparse attention still counts as reading them all, since it is allowed to.
    """

    holder: Holder
    tenant: str
    table: PageTable
    start: int
    end: int
    # How many of the last positions hold speculative tokens. The next step may begin at any of them and rewrite them.
    tentative: int = field(default=0, kw_only=True)


class Move(NamedTuple):
    """The first `slots` slots of a page were copied out to a transfer, or in from one."""

    holder: Holder
    ref: PageRef
    slots: int
    position: int
    transfer: int
    sent_position: int | None = None  # the position that an arriving frame claimed to hold


class Holding(NamedTuple):
    holder: Holder
    table: PageTable


class StepFacts(NamedTuple):
    """What a step did, in the order in which it did it."""

    scrubbed: Sequence[Holding] = ()
    received: Sequence[Move] = ()
    accessed: Sequence[Access] = ()
    sent: Sequence[Move] = ()
    rejected: Mapping[Holder, int] = {}  # how many of an access's last positions hold drafts that were not kept
    ranks: Sequence[str] = ()  # if there are several: each one's own digest of all that it has done to its pages
