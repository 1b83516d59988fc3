"""G5, scrub: a released page is zeroed before it is free, and only once nothing can write to it.

Zeroing is part of a step, a worker runs one step at a time, and a page is released only after every step that was
planned with it. So no earlier step can still be touching a page. A transfer can, and is waited for here.

A sequence starts from whatever its state's page holds. So a state is read back after zeroing, and one that still holds
anything, such as a convolution's tail, is quarantined and tried again every second.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tenure.engine.kv.pages import PageState
from tenure.engine.kv.pools import Pools
from tenure.engine.kv.tables import Holding


class _Postponed(NamedTuple):
    step: object  # the action waits for this step to be applied
    action: Callable[[], None]
    releases: Holding | None


class Scrubber:
    def __init__(self, pools: Pools) -> None:
        self.unapplied: object = None  # the latest step that is on its way, while a worker plans ahead
        self._pools = pools
        self._due: list[Holding] = []
        self._awaiting: dict[int, list[Holding]] = {}
        self._failed: list[Holding] = []
        self._postponed = deque[_Postponed]()

    def soon_free(self, group: int) -> int:
        """The group's free pages, and those that will be free once they are released and scrubbed."""
        leaving = (one.releases for one in self._postponed if one.releases and one.releases.group == group)
        return self._pools[group].soon_free + sum(len(holding.pages) for holding in leaving)

    def retire(self, *holdings: Holding, open_transfer: int | None = None) -> None:
        """Releases the pages. If a transfer into them is still open, they wait for `writer_stopped`."""
        for holding in holdings:
            if holding.pages:
                self._in_turn(partial(self._release, holding, open_transfer), holding)

    def writer_silent(self, transfer: int) -> None:
        """Quarantines the transfer's pages, because a timeout does not prove that the writer has stopped."""
        self._in_turn(partial(self._quarantine, transfer))

    def writer_stopped(self, transfer: int) -> None:
        """Lets the transfer's pages be zeroed, once the writer has confirmed that it stopped or has been fenced off."""
        self._in_turn(partial(self._make_due, transfer))

    def unshare(self, holding: Holding) -> None:
        """The holder stops sharing these pages, once no step that was planned with them is on its way."""
        self._in_turn(partial(self._leave, holding))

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

    def zeroed(self, holdings: Sequence[Holding], *, failed: Sequence[Holding] = ()) -> None:
        for holding in holdings:
            self._pools[holding.group].reclaim(holding)
        for holding in failed:
            pool = self._pools[holding.group]
            if pool.pages[holding.pages[0].page].state is not PageState.QUARANTINED:
                pool.quarantine(holding)
            self._failed.append(holding)

    def tick(self) -> None:
        self._due += self._failed
        self._failed = []

    def _in_turn(self, action: Callable[[], None], releases: Holding | None = None) -> None:
        if self.unapplied is None:
            action()
        else:
            self._postponed.append(_Postponed(self.unapplied, action, releases))

    def _release(self, holding: Holding, open_transfer: int | None) -> None:
        self._pools[holding.group].release(holding)
        if open_transfer is None:
            self._due.append(holding)
        else:
            self._awaiting.setdefault(open_transfer, []).append(holding)

    def _leave(self, holding: Holding) -> None:
        self._pools[holding.group].unshare(holding)
        self._pools[holding.group].take_all(holding.holder)

    def _quarantine(self, transfer: int) -> None:
        for holding in self._awaiting.get(transfer, ()):
            self._pools[holding.group].quarantine(holding)

    def _make_due(self, transfer: int) -> None:
        self._due += self._awaiting.pop(transfer, ())
