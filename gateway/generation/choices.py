"""Runs one request's sequences in the engine, feeds their output to the delivery gate, and counts their tokens."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Callable

from tenure.engine.api import Engine, Event, Failure, Output, Overloaded, Progress, Rechecked, Rejected
from tenure.engine.audit.records.facts import Outcome
from tenure.engine.audit.records.notes import UsedSoFar
from tenure.engine.guards import GuardTripped
from tenure.gateway.errors import ApiError, unavailable
from tenure.gateway.generation.choice import Choice, Delta
from tenure.gateway.generation.delivery import DeliveryGate
from tenure.gateway.telemetry.observer import Observer
from tenure.gateway.tenancy.meter import Lease
from tenure.gateway.tenancy.usage import Usage

BURST = 64  # the most deltas that are sent together


class RunningChoices:
    def __init__(
        self, gate: DeliveryGate[Delta], lease: Lease, observer: Observer, report: Callable[[Failure], ApiError]
    ) -> None:
        self.unfinished = 0  # how many choices are still generating
        self.prompt_tokens = self.generated_tokens = 0
        self.output_tokens = 0  # a prompt's scores count as output too, and a vector counts as one token
        self._gate = gate
        self._lease = lease
        self._observer = observer
        self._report = report
        self._choices: list[Choice] = []
        self._cancel: Callable[[int], None]  # ends a sequence in the engine, and is set by `submit`
        self._open_ended = False
        # This queue has no limit, so that a slow client never keeps pages in use. The context window bounds its length.
        self._events = asyncio.Queue[Event]()
        self._due = False  # whether the engine has any output to compute for this request
        self._cut: set[int] = set()  # the sequences that were ended early because the tenant's limits ran out

    def __len__(self) -> int:
        return len(self._choices)

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self._choices)

    @property
    def thinking_tokens(self) -> int:
        return sum(choice.thinking.tokens for choice in self._choices)

    @property
    def finishes(self) -> list[str]:
        return [choice.finish for choice in self._choices if choice.finish]

    def submit(
        self, engine: Engine, choices: list[Choice], on_recheck: Callable[[Rechecked], None] | None, *, open_ended: bool
    ) -> None:
        submissions = [choice.submission for choice in choices]
        self._choices, self._open_ended = choices, open_ended
        self._cancel = lambda sequence: engine.cancel(submissions[0].request, sequence)
        self.prompt_tokens = sum(len(each.prompt) for each in submissions if not each.choice)
        try:
            self._due = engine.submit(submissions, self._arrive, on_recheck)
        except Rejected as error:
            raise ApiError(400, error.code, str(error)) from error
        except Overloaded as error:
            raise unavailable("overloaded", str(error)) from error

    def cancel(self) -> None:
        for sequence in reversed(range(len(self._choices))):  # or each that ends would start one that is waiting
            self._cancel(sequence)

    async def gather(self) -> AsyncIterator[int]:
        """Feeds the engine's events to the delivery gate. Whenever that holds deltas worth sending, yields how many."""
        self.unfinished, taken = len(self._choices) if self._due else 0, 0
        while self.unfinished:
            try:
                taken += self._take(await self._events.get())
            except ApiError:
                if taken:  # the output from before the failure is valid, so send it first
                    yield taken
                raise
            if taken and (self._events.empty() or not self.unfinished or taken == BURST):
                yield taken
                taken = 0
                if self.unfinished and not self._events.empty():  # let other tasks run during this one's backlog
                    await asyncio.sleep(0)

    def _arrive(self, event: Event) -> None:
        """Queues an event from the engine.

        A request with no `max_tokens` reserves each token against the tenant's limits here, as soon as it is generated,
        so that a client cannot get past its limits by reading slowly.
        """
        if isinstance(event, Output) and self._open_ended:
            if (sequence := event.holder.sequence) in self._cut:
                return
            if not (event.finish or self._lease.extend()):
                event = dataclasses.replace(event, finish="length")
                self._cut.add(sequence)
                asyncio.get_running_loop().call_soon(self._cancel, sequence)
        self._events.put_nowait(event)

    def _take(self, event: Event) -> bool:
        """Returns whether the event added output to the gate."""
        if isinstance(event, Failure):
            raise self._report(event)
        # With the modulo, a misrouted output fails the gate's check instead of raising IndexError.
        number = event.holder.sequence % len(self._choices)
        choice = self._choices[number]
        if isinstance(event, Progress):
            self._gate.follow(number, event)
            self._observer.progressed(event)
            if choice.note(event):
                self._observer.read_prompt(choice.prompt_tokens, choice.cached_tokens)
            return False
        if choice.finish:  # a stop string ended it, and the engine generated more before it was cancelled
            return False
        try:
            delta = self._gate.take(number, event, choice.take)
        except GuardTripped as error:
            raise self._report(error.failure(event.holder)) from error

        self._observer.generated(len(delta.samples))
        self.generated_tokens += len(delta.samples)
        self.output_tokens += len(delta.samples) or len(delta.scores) or bool(delta.vector)
        if delta.finish:
            self.unfinished -= 1
            self._cancel(number)
        return True

    def used_so_far(self) -> UsedSoFar:
        return UsedSoFar(sum(c.prompt_tokens for c in self._choices), self.cached_tokens, self.generated_tokens)

    def usage(self, outcome: Outcome, delivered_tokens: int) -> Usage:
        """What the tenant pays for. A request that the server refused, or failed before any output, does not count."""
        if outcome is Outcome.FAILED and not delivered_tokens:
            return Usage()
        unread = (self._events.get_nowait() for _ in range(self._events.qsize()))
        for event in unread:  # a client that disconnected still pays for the work that it did not read
            choice = self._choices[event.holder.sequence % len(self._choices)]
            if isinstance(event, Progress):
                choice.note(event)
            elif isinstance(event, Output) and outcome is Outcome.CANCELLED and not choice.finish:
                self.generated_tokens += 1
        read = self.prompt_tokens if outcome is Outcome.COMPLETED else sum(c.prompt_tokens for c in self._choices)
        usage = Usage(1, read, self.cached_tokens, self.generated_tokens).at(self._lease.prices)
        # If the engine has worked on a request that proves invalid, that is charged, or it would escape every limit.
        return Usage() if outcome is Outcome.REJECTED and not usage.tokens else usage
