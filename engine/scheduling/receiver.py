"""The receiving end of transfers: checks frames, says where they go, and notices silence."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tenure.engine.api import Failure, Holder
from tenure.engine.execution.step import Arrival
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.admission import Assignment
from tenure.engine.guards.transfer import TransferVerifier
from tenure.engine.kv.tables import PageTables
from tenure.engine.kv.transfer import Frame, Halted, Manifest, PageFrame, Seal, Waiting
from tenure.engine.scheduling.resources import WorkerResources


@dataclass
class _Inbound:
    expected: Manifest
    tables: PageTables
    heard: int  # the tick at which the sender last sent a frame for this transfer
    accepted: list[int]  # slots, for each cache group
    written: list[int]
    unwritten: list[Arrival] = field(default_factory=list)
    landing: int = 0  # the arrivals that are in a step that has not been applied yet
    seal: Seal | None = None


@dataclass
class _Abandoned:
    """A transfer that is no longer wanted, and whose sender has not yet said that it has stopped."""

    since: int
    quarantined: bool = False


class Receiver:
    def __init__(
        self,
        resources: WorkerResources,
        verifier: TransferVerifier,
        patience_ticks: int,
        fail: Callable[[Failure], None],
    ) -> None:
        self._resources = resources
        self._verifier = verifier
        self._patience = patience_ticks
        self._fail = fail
        self._inbound: dict[int, _Inbound] = {}
        self._abandoned: dict[int, _Abandoned] = {}
        self._now = 0

    def expect(self, assignment: Assignment, tables: PageTables) -> None:
        expected, none = assignment.manifest(self._resources.fingerprint), [0] * len(tables)
        self._inbound[assignment.transfer] = _Inbound(expected, tables, self._now, none, none.copy())

    def abandon(self, transfer: int) -> bool:
        """Writes nothing more for this transfer. Returns whether its sender may still be sending."""
        inbound = self._inbound.pop(transfer, None)
        if inbound is None or inbound.seal:
            return False
        self._abandoned[transfer] = _Abandoned(self._now)
        return True

    def receive(self, frame: Frame) -> None:
        inbound = self._inbound.get(frame.transfer)
        match frame:
            case PageFrame() if inbound and not inbound.seal:
                self._accept(inbound, frame)
            case Waiting() if inbound:
                inbound.heard = self._now
            case Seal() if inbound:
                inbound.seal = inbound.seal or frame
            case Halted() if inbound:
                self._fail(Failure(inbound.expected.holder, "transfer_halted", "the sender gave up"))
                self._close(frame.transfer)
            case Seal() | Halted():
                self._close(frame.transfer)

    def take_arrivals(self) -> list[Arrival]:
        """The frames for the next step to write."""
        arrivals: list[Arrival] = []
        for inbound in [inbound for inbound in self._inbound.values() if inbound.unwritten]:
            try:
                for arrival in inbound.unwritten:
                    pool = self._resources.pools[arrival.frame.group]
                    self._verifier.check_destination(pool, arrival.holder, arrival.ref)
            except GuardTripped as error:
                self._fail(error.failure(inbound.expected.holder))
                continue
            arrivals += inbound.unwritten
            inbound.landing += len(inbound.unwritten)
            inbound.unwritten = []
        return arrivals

    def sealed_tenants(self) -> set[str]:
        return {inbound.expected.tenant for inbound in self._inbound.values() if inbound.seal}

    def landed(self, arrival: Arrival) -> None:
        if inbound := self._inbound.get(arrival.frame.transfer):  # it may have been abandoned while the step ran
            group, slots = arrival.frame.group, arrival.frame.slots
            self._resources.pools[group].mark_written(inbound.tables[group], arrival.position, arrival.position + slots)
            inbound.written[group] += slots
            inbound.landing -= 1

    def take_complete(self) -> Iterator[tuple[Holder, Seal]]:
        """Yields each holder whose transfer has passed G3, with the seal that has its first token."""
        for transfer, inbound in list(self._inbound.items()):
            if inbound.seal and not inbound.unwritten and not inbound.landing:
                del self._inbound[transfer]
                try:
                    self._verifier.check_complete(inbound.expected, inbound.written, inbound.seal)
                except GuardTripped as error:
                    self._fail(error.failure(inbound.expected.holder))
                else:
                    yield inbound.expected.holder, inbound.seal

    def tick(self) -> None:
        self._now += 1
        for transfer, abandoned in list(self._abandoned.items()):
            if self._now - abandoned.since < self._patience:
                continue
            if abandoned.quarantined:
                self._close(transfer)  # this fences the sender off: frames of an unknown transfer are dropped unread
            else:
                self._quarantine(transfer)

        for transfer, inbound in list(self._inbound.items()):
            if self._now - inbound.heard >= self._patience and not inbound.seal:
                detail = f"nothing arrived for {self._patience} s, after {sum(inbound.accepted)} slots"
                self._fail(Failure(inbound.expected.holder, "transfer_timeout", detail, "G3"))
                self._quarantine(transfer)

    def _accept(self, inbound: _Inbound, frame: PageFrame) -> None:
        try:
            self._verifier.check_frame(inbound.expected, inbound.accepted, frame)
        except GuardTripped as error:
            self._fail(error.failure(inbound.expected.holder))
            return
        index = self._resources.pools[frame.group].group.index_of(frame.position)
        for ref in inbound.tables[frame.group].between(index, index + 1):
            inbound.unwritten.append(Arrival(inbound.expected.holder, ref, frame.position, frame))
        inbound.accepted[frame.group] += frame.slots
        inbound.heard = self._now

    def _quarantine(self, transfer: int) -> None:
        self._abandoned[transfer] = _Abandoned(self._now, quarantined=True)
        self._resources.scrubber.writer_silent(transfer)

    def _close(self, transfer: int) -> None:
        self._abandoned.pop(transfer, None)
        self._resources.scrubber.writer_stopped(transfer)
