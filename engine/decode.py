"""The decode scheduler: reserves pages, takes in their contents, and generates.

It cannot deadlock. Any one request fits the pool, a short pool takes pages from the youngest
request, and nobody is let in ahead of an older one. So the oldest always moves on.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tenure.engine.api import Failure, FinishReason, Output, Sample
from tenure.engine.audit.facts import Holder, PageTable
from tenure.engine.frames import Frame, Halted, PageFrame, Seal
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.admission import Assignment
from tenure.engine.guards.transfer import TransferVerifier
from tenure.engine.messages import Order, Preempted, Report, Reserved, Tick, Withdraw, tripped
from tenure.engine.receiver import Receiver
from tenure.engine.station import Station
from tenure.engine.step import Run, Step, StepResult


@dataclass
class _Sequence:
    assignment: Assignment
    table: PageTable
    length: int  # positions whose KV is in the pages, or is due by transfer
    generated: list[int]
    next_token: int | None = None  # None until the transfer is verified


class DecodeScheduler:
    def __init__(
        self,
        station: Station,
        verifier: TransferVerifier,
        end_tokens: frozenset[int],
        max_batch: int,
        patience_ticks: int,
        report: Callable[[Report], None],
    ) -> None:
        self._station = station
        self._pool = station.pool
        self._receiver = Receiver(station, verifier, patience_ticks, self._fail)
        self._end_tokens = end_tokens
        self._max_batch = max_batch
        self._report = report
        self._waiting: dict[Holder, Assignment] = {}
        self._resident: dict[Holder, _Sequence] = {}  # holders sort by age, since request keys only grow

    def receive(self, message: Order | Frame) -> None:
        match message:
            case Assignment():
                try:
                    self._waiting[message.holder] = self._station.admission.confirm(message, self._pool.tokens)
                except GuardTripped as error:
                    self._report(tripped(message.holder, error))
            case Withdraw(holder):
                self._drop(holder)
            case Tick():
                self._receiver.tick()
            case PageFrame() | Seal() | Halted():
                self._receiver.receive(message)

    def plan(self) -> Step:
        self._start_verified()
        if self._grow():
            self._reserve()
        step = Step(arrivals=self._receiver.take_arrivals())
        for holder, sequence in list(self._resident.items()):
            if sequence.next_token is None or self._needs_page(sequence):
                continue
            request = sequence.assignment.request
            run = Run(
                holder,
                request.tenant,
                sequence.table,
                sequence.length,
                (sequence.next_token,),
                request,
                sequence.generated,
            )
            try:
                self._station.access.check(self._pool, run)
            except GuardTripped as error:
                self._fail(tripped(holder, error))
            else:
                step.runs.append(run)
        step.scrubs = self._station.scrubber.take_due()
        return step

    def apply(self, step: Step, result: StepResult) -> None:
        self._station.scrubber.zeroed(result.facts.scrubbed)
        for arrival in step.arrivals:
            self._receiver.landed(arrival)
        for run in step.runs:
            if run.holder in result.errors:
                self._fail(result.errors[run.holder])
                continue
            self._pool.mark_written(run.table, run.start, run.end)
            self._resident[run.holder].length = run.end
            self._emit(run.holder, result.samples[run.holder])

    def _start_verified(self) -> None:
        for holder, first in self._receiver.take_complete():
            self._emit(holder, first)

    def _needs_page(self, sequence: _Sequence) -> bool:
        return sequence.next_token is not None and sequence.length == len(sequence.table) * self._pool.page_size

    def _grow(self) -> bool:
        """Gives a page to each sequence that has filled its last. Returns whether all have one."""
        unserved = 0
        for holder in sorted(holder for holder, sequence in self._resident.items() if self._needs_page(sequence)):
            # Pages that are already on their way back are worth waiting a step for.
            while holder in self._resident and self._pool.soon_free <= unserved:
                youngest = max(self._resident)
                self._drop(youngest)
                self._report(Preempted(youngest))
            if sequence := self._resident.get(holder):
                if self._pool.free:
                    sequence.table = self._pool.extend(holder, sequence.assignment.request.tenant, sequence.table, 1)
                else:
                    unserved += 1
        return not unserved

    def _reserve(self) -> None:
        while self._waiting and len(self._resident) < self._max_batch:
            holder = min(self._waiting)
            tokens = len(self._waiting[holder].context)
            needed = self._pool.pages_for(tokens)
            # A spare page for each resident keeps a newcomer from being preempted at once.
            if needed + len(self._resident) > self._pool.free:
                return
            assignment = self._waiting.pop(holder)
            table = self._pool.extend(holder, assignment.request.tenant, (), needed)
            self._resident[holder] = _Sequence(assignment, table, tokens, list(assignment.generated))
            self._receiver.expect(assignment, table)
            self._report(Reserved(holder))

    def _emit(self, holder: Holder, sample: Sample) -> None:
        sequence = self._resident[holder]
        request, index = sequence.assignment.request, len(sequence.generated)
        sequence.next_token = sample.token
        sequence.generated.append(sample.token)
        finish: FinishReason | None = None
        if sample.token in self._end_tokens and not request.sampling.ignore_eos:
            finish = "stop"
        elif index + 1 >= request.max_tokens:
            finish = "length"
        if finish:
            self._drop(holder)
        self._report(Output(holder, request.tenant, index, sample, finish, self._station.recorder.evidence(holder)))

    def _fail(self, failure: Failure) -> None:
        self._drop(failure.holder)
        self._report(failure)

    def _drop(self, holder: Holder) -> None:
        self._waiting.pop(holder, None)
        if sequence := self._resident.pop(holder, None):
            transfer = sequence.assignment.transfer
            still_open = self._receiver.abandon(transfer)
            self._station.scrubber.retire(self._pool.holding(holder), transfer if still_open else None)
