"""Lets one request's output go to its client, once the log holds all that must come before it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tenure.engine.audit.records.facts import Outcome, note
from tenure.engine.audit.records.notes import OutputWithheld
from tenure.engine.audit.writing import LogWriter
from tenure.gateway.generation.choice import Delta, joined
from tenure.gateway.generation.choices import BURST, RunningChoices
from tenure.gateway.generation.delivery import DeliveryChecker, DeliveryGate
from tenure.gateway.generation.pacing import StreamPacer
from tenure.gateway.generation.request_record import Ending, RequestRecord
from tenure.gateway.generation.tally import UsageTally
from tenure.gateway.telemetry.observer import Observer

T = TypeVar("T")
# Turns deltas into what is sent. It also returns the canonical form of each event in that, for the binding.
Render = Callable[[list[Delta]], Awaitable[tuple[T, Sequence[bytes]]]]


# A response that is logged as completed is sent without another check, so that its receipt is true, unless its commit
# takes longer than this. It is less than the time that a server takes to learn of the kill switch.
_PROMPT_COMMIT_SECONDS = 0.25


class Delivery(NamedTuple):
    """What the outlets of all requests share."""

    log: LogWriter
    checker: DeliveryChecker
    tally: UsageTally
    pacer: StreamPacer


@dataclass
class Outlet:
    _shared: Delivery
    _gate: DeliveryGate[Delta]
    _choices: RunningChoices
    _record: RequestRecord
    _observer: Observer
    _check_allowed: Callable[[], None]
    _delivered_tokens: int = 0

    async def stream(self, render: Render[T]) -> AsyncGenerator[T, None]:
        """Renders the choices' deltas as they arrive, several at a time if they arrive faster than they are sent."""
        async for count in self._choices.gather():
            if self._choices.unfinished:
                yield await self._release(render)
                if count < BURST and (seconds := self._shared.pacer.gap(self._record.key)):
                    await asyncio.sleep(seconds)
        yield await self._release_last(render, list)

    async def whole(self, render: Render[T]) -> T:
        """Waits for every choice to finish, and renders each one's whole output as a single delta."""
        async for _ in self._choices.gather():
            pass
        return await self._release_last(render, self._whole_choices)

    def end(self, outcome: Outcome, code: str | None) -> Ending:
        """Logs how the request ended, and what it used."""
        ending = Ending(outcome, code, self._choices.usage(outcome, self._delivered_tokens))
        self._shared.tally.leave(self._record.key)
        self._record.end(ending, self._delivered_tokens)
        return ending

    async def _release(self, render: Render[T]) -> T:
        """Returns the output that the gate holds, when more is to follow."""
        if not self._delivered_tokens:
            self._shared.tally.begin(self._record.key, self._choices.used_so_far())
        await self._wait(max(self._gate.begin_delivery(), self._shared.tally.due), first=not self._delivered_tokens)
        # The kill switch and suspension interrupt the engine, but it may have finished long before a slow client has.
        self._check_allowed()
        self._delivered_tokens = self._choices.output_tokens
        self._shared.tally.advance(self._record.key, self._choices.used_so_far)
        rendered, events = await render(deltas := self._gate.release())
        self._record.bind(deltas, events)
        return rendered

    async def _release_last(self, render: Render[T], shape: Callable[[list[Delta]], list[Delta]]) -> T:
        """Returns the rest of the output. The binding and the outcome are durable first, so no crash can lose them.

        It is rendered before the wait, so that they share one commit with the facts that the output itself waits for.
        """
        # While the log is failing, the request may yet end in another way.
        await self._shared.log.durable(self._shared.tally.due)
        self._check_allowed()
        rendered, events = await render(deltas := shape(self._gate.preview() or self._empty_choices()))
        self._check_allowed()
        self._record.bind(deltas, events)
        is_first, self._delivered_tokens = not self._delivered_tokens, self._choices.output_tokens
        awaited = self._gate.begin_delivery()
        self.end(Outcome.COMPLETED, None)
        try:
            if await self._wait(max(awaited, self._shared.log.last_seq), first=is_first) > _PROMPT_COMMIT_SECONDS:
                self._check_allowed()
        except BaseException:
            self._shared.log.append(note(OutputWithheld(), self._record.key))
            raise
        self._gate.release()
        return rendered

    def _whole_choices(self, deltas: list[Delta]) -> list[Delta]:
        of_choice: list[list[Delta]] = [[] for _ in range(len(self._choices))]
        for delta in deltas:
            of_choice[delta.choice].append(delta)
        return list(map(joined, of_choice))

    def _empty_choices(self) -> list[Delta]:
        """The answer to a request that asks for no tokens."""
        return [Delta(number, "", [], "length") for number in range(len(self._choices))]

    async def _wait(self, seq: int, *, first: bool) -> float:
        """Returns how many seconds it took."""
        since = time.monotonic_ns()
        await self._shared.log.durable(seq)
        self._observer.waited_for_log(waited := time.monotonic_ns() - since, first=first)
        return waited / 1e9


async def unrendered(deltas: list[Delta]) -> tuple[list[Delta], Sequence[bytes]]:
    return deltas, ()
