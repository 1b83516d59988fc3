"""G5, scrub: a released page is zeroed before it is free, and only once nothing can write to it.

Zeroing is part of a step, a worker runs one step at a time, and a page is released only after every step that was
planned with it. So no earlier step can still be touching a page. A transfer can, and is waited for here.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tenure.engine.kv.pages import PagePool
from tenure.engine.kv.tables import Holding


class _Postponed(NamedTuple):
    step: object  # the action waits for this step to be applied
    action: Callable[[], None]
    pages: int  # how many it will release


class Scrubber:
    def __init__(self, pool: PagePool) -> None:
        self.unapplied: object = None  # the latest step that is on its way, while a worker plans ahead
        self._pool = pool
        self._due: list[Holding] = []
        self._awaiting: dict[int, Holding] = {}
        self._postponed = deque[_Postponed]()

    @property
    def soon_free(self) -> int:
        """The free pages, and those that will be free once they are released and scrubbed."""
        return self._pool.soon_free + sum(one.pages for one in self._postponed)

    def retire(self, holding: Holding, open_transfer: int | None = None) -> None:
        """Releases the pages. If a transfer into them is still open, they wait for `writer_stopped`."""
        if holding.table:
            self._in_turn(partial(self._release, holding, open_transfer), len(holding.table))

    def writer_silent(self, transfer: int) -> None:
        """Quarantines the transfer's pages, because a timeout does not prove that the writer has stopped."""
        self._in_turn(partial(self._quarantine, transfer))

    def writer_stopped(self, transfer: int) -> None:
        """Lets the transfer's pages be zeroed, once the writer has confirmed that it stopped or has been fenced off."""
        self._in_turn(partial(self._make_due, transfer))

    def applied(self, step: object) -> None:
        """Call this once the step's facts are in the log, so that no page is logged as used after its release."""
        if self.unapplied is step:
            self.unapplied = None
        while self._postponed and self._postponed[0].step is step:
            self._postponed.popleft().action()

    def take_due(self) -> list[Holding]:
        """The pages for the next step to zero."""
        due, self._due = self._due, []
        return due

    def zeroed(self, holdings: Sequence[Holding]) -> None:
        for holding in holdings:
            self._pool.reclaim(holding)

    def _in_turn(self, action: Callable[[], None], pages: int = 0) -> None:
        if self.unapplied is None:
            action()
        else:
            self._postponed.append(_Postponed(self.unapplied, action, pages))

    def _release(self, holding: Holding, open_transfer: int | None) -> None:
        self._pool.release(holding)
        if open_transfer is None:
            self._due.append(holding)
        else:
            self._awaiting[open_transfer] = holding

    def _quarantine(self, transfer: int) -> None:
        if transfer in self._awaiting:
            self._pool.quarantine(self._awaiting[transfer])

    def _make_due(self, transfer: int) -> None:
        if transfer in self._awaiting:
            self._due.append(self._awaiting.pop(transfer))
