"""The gate that all output passes on its way to a client. It does no I/O, so the simulator can use it too.

G7, checked delivery: output goes only to the socket of the request that produced it.
A3, write-ahead: output is sent only once the log durably holds the facts needed to judge it, and "delivery began".
"""

from collections.abc import Callable
from typing import Generic, TypeVar

from tenure.engine.api import Holder, Output, Progress
from tenure.engine.audit.records.facts import DeliveryFact, DurableJournal, logged_attempt
from tenure.engine.guards import GuardTripped

T = TypeVar("T")


class DeliveryChecker:
    def check(self, output: Output, tenant: str, holder: Holder, index: int) -> None:
        """`tenant`, `holder` and `index` are what the socket expects, according to the gateway and not the engine."""
        if (output.tenant, output.holder) != (tenant, holder):
            raise GuardTripped("G7", f"output of {output.holder} was routed to {holder}")
        if output.index != index:
            raise GuardTripped("G7", f"token {output.index} arrived where token {index} was due")


class DeliveryGate(Generic[T]):
    """One request's gate. It holds each output, in the form that the caller converts it to, until it may be sent."""

    def __init__(self, journal: DurableJournal, checker: DeliveryChecker, *, request: int, tenant: str) -> None:
        self._held: list[T] = []
        self._journal = journal
        self._checker = checker
        self._request = request
        self._tenant = tenant
        self._holders: dict[int, Holder] = {}  # the current attempt of each sequence
        self._tokens: dict[int, int] = {}  # for each sequence, how many tokens have passed the check
        self._producers: set[Holder] = set()
        self._unlogged: list[Holder] = []  # producers for which "delivery began" is not yet in the log
        self._awaited = 0  # the log must be durable up to this sequence number before any held output is sent

    def follow(self, sequence: int, progress: Progress) -> None:
        self._holders[sequence] = Holder(self._request, sequence, progress.holder.attempt)

    def take(self, sequence: int, output: Output, convert: Callable[[Output], T]) -> T:
        """Converts `output` and holds the result. Raises GuardTripped if it is not the sequence's next token."""
        index = self._tokens.get(sequence, 0)
        self._checker.check(output, self._tenant, self._holders[sequence], index)
        self._tokens[sequence] = index + 1
        if output.holder not in self._producers:
            self._producers.add(output.holder)
            self._unlogged.append(output.holder)
        self._awaited = max(self._awaited, output.evidence)
        self._held.append(converted := convert(output))
        return converted

    def begin_delivery(self) -> int:
        """Logs that the held output is about to be sent. Returns the log sequence number that must be durable first."""
        while self._unlogged:
            producer, sequence, attempt, is_recheck = self._unlogged.pop(0)
            attempt = logged_attempt(attempt, is_recheck=is_recheck)
            self._awaited = self._journal.append(DeliveryFact(self._request, producer, sequence, attempt))
        return self._awaited

    def preview(self) -> list[T]:
        """Returns the held output so that it can be rendered and bound. It still may not be sent before `release`."""
        return list(self._held)

    def release(self) -> list[T]:
        """Returns all the held output, or nothing if the log is not yet durable that far."""
        if self._unlogged or self._journal.head.seq < self._awaited:
            return []
        released, self._held = self._held, []
        return released
