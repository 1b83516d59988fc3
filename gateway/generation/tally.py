"""Logs what running streams have used, so that a crash forgives less than a second of it."""

import asyncio
from collections.abc import Callable

from tenure.engine.audit.records.facts import Journal, note
from tenure.engine.audit.records.notes import RunningUsage, UsedSoFar

_INTERVAL_SECONDS = 0.4


class UsageTally:
    """Output is noted within one interval of being sent, and all output waits if the note is not durable after another.

    One note stands for all the requests that advanced in an interval. While none advances, nothing is logged.
    """

    def __init__(self, journal: Journal) -> None:
        self.due = 0  # the log must be durable up to this sequence number before any more output is sent
        self._journal = journal
        self._advanced: dict[int, Callable[[], UsedSoFar]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, request: int, used: UsedSoFar) -> None:
        """Shares the commit that a stream's first output waits for, so that its prompt is always charged exactly."""
        self._journal.append(note(RunningUsage({request: used})))

    def advance(self, request: int, used: Callable[[], UsedSoFar]) -> None:
        self._advanced[request] = used
        self._timer = self._timer or asyncio.get_running_loop().call_later(_INTERVAL_SECONDS, self._note)

    def leave(self, request: int) -> None:
        """The request needs no further note, because its outcome gives its totals."""
        self._advanced.pop(request, None)

    def _note(self) -> None:
        advanced, self._advanced = self._advanced, {}
        self._timer = None
        if advanced:
            self._journal.append(note(RunningUsage({request: used() for request, used in advanced.items()})))
        # This also covers the outcomes of the requests that have left.
        asyncio.get_running_loop().call_later(_INTERVAL_SECONDS, self._fall_due, self._journal.last_seq)

    def _fall_due(self, seq: int) -> None:
        self.due = seq
