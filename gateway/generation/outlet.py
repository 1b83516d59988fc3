"""Lets one request's output go to its client, once the log holds all that must come before it."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from tenure.engine.audit.log.running_usage import UsedSoFar
from tenure.engine.audit.log.writer import LogWriter
from tenure.engine.audit.records.facts import note
from tenure.gateway.generation.choice import Delta
from tenure.gateway.generation.delivery import DeliveryGate
from tenure.gateway.generation.tally import Tally
from tenure.gateway.telemetry.observer import Observer

T = TypeVar("T")
# Turns deltas into what is sent. It also returns the canonical form of each event in that, for the binding.
Render = Callable[[list[Delta]], Awaitable[tuple[T, Sequence[bytes]]]]

OUTPUT_WITHHELD = "output_withheld"  # a request was logged as completed, and then its last output could not be sent

# A response that is logged as completed is sent without another check, so that its receipt is true, unless its commit
# takes longer than this. It is less than the time that a server takes to learn of the kill switch.
_PROMPT_COMMIT_SECONDS = 0.25


class Source(Protocol):
    """The part of an exchange that its outlet uses."""

    key: int
    output_tokens: int

    def check_allowed(self) -> None: ...

    def used_so_far(self) -> UsedSoFar: ...

    def bind(self, deltas: Sequence[Delta], events: Sequence[bytes]) -> None: ...

    def log_completion(self) -> int: ...


class Outlet:
    def __init__(self, gate: DeliveryGate[Delta], log: LogWriter, tally: Tally, observer: Observer) -> None:
        self.delivered_tokens = 0
        self._gate = gate
        self._log = log
        self._tally = tally
        self._observer = observer

    async def release(self, source: Source, render: Render[T]) -> T:
        """Returns the output that the gate holds, when more is to follow."""
        if not self.delivered_tokens:
            self._tally.begin(source.key, source.used_so_far())
        await self._wait(max(self._gate.begin_delivery(), self._tally.due), first=not self.delivered_tokens)
        # The kill switch and suspension interrupt the engine, but it may have finished long before a slow client has.
        source.check_allowed()
        self.delivered_tokens = source.output_tokens
        self._tally.advance(source.key, source.used_so_far)
        rendered, events = await render(deltas := self._gate.release())
        source.bind(deltas, events)
        return rendered

    async def release_last(self, source: Source, render: Render[T], shape: Callable[[list[Delta]], list[Delta]]) -> T:
        """Returns the rest of the output. The binding and the outcome are durable first, so no crash can lose them.

        It is rendered before the wait, so that they share one commit with the facts that the output itself waits for.
        """
        await self._log.durable(self._tally.due)  # while the log is failing, the request may yet end in another way
        source.check_allowed()
        rendered, events = await render(deltas := shape(self._gate.preview()))
        source.check_allowed()
        source.bind(deltas, events)
        is_first, self.delivered_tokens = not self.delivered_tokens, source.output_tokens
        awaited = max(self._gate.begin_delivery(), source.log_completion())
        try:
            if await self._wait(awaited, first=is_first) > _PROMPT_COMMIT_SECONDS:
                source.check_allowed()
        except BaseException:
            self._log.append(note(OUTPUT_WITHHELD, request=source.key))
            raise
        self._gate.release()
        return rendered

    async def _wait(self, seq: int, *, first: bool) -> float:
        """Returns how many seconds it took."""
        since = time.monotonic_ns()
        await self._log.durable(seq)
        self._observer.waited_for_log(waited := time.monotonic_ns() - since, first=first)
        return waited / 1e9
