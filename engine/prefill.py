"""The prefill scheduler: computes contexts in chunks, and sends each page on as it fills."""

from collections.abc import Callable
from dataclasses import dataclass

from tenure.engine.api import Failure, Progress
from tenure.engine.audit.facts import Holder, PageTable
from tenure.engine.audit.recorder import Holding
from tenure.engine.frames import Frame, Halted, Manifest, Seal
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.admission import Assignment
from tenure.engine.lifecycle import State
from tenure.engine.messages import Order, Report, Withdraw, tripped
from tenure.engine.station import Station
from tenure.engine.step import Departure, Run, Step, StepResult


@dataclass
class _Sequence:
    assignment: Assignment
    context: tuple[int, ...]
    manifest: Manifest
    table: PageTable = ()
    computed: int = 0
    sent: int = 0


class PrefillScheduler:
    def __init__(
        self, station: Station, chunk_tokens: int, report: Callable[[Report], None], send: Callable[[Frame], None]
    ) -> None:
        self._station = station
        self._pool = station.pool
        self._chunk_tokens = chunk_tokens
        self._report = report
        self._send = send
        self._sequences: dict[Holder, _Sequence] = {}  # in order of arrival

    def receive(self, order: Order) -> None:
        match order:
            case Assignment():
                try:
                    assignment = self._station.admission.confirm(order, self._pool.tokens)
                except GuardTripped as error:
                    self._report(tripped(order.holder, error))
                    return
                manifest = Manifest.of(assignment, self._station.fingerprint)
                self._sequences[assignment.holder] = _Sequence(assignment, assignment.context, manifest)
            case Withdraw(holder, transfer):
                self._drop(holder)
                self._send(Halted(transfer))

    def plan(self) -> Step:
        step, budget = Step(), self._chunk_tokens
        for holder, sequence in list(self._sequences.items()):
            if not budget or not self._provide_pages(holder, sequence):
                break
            tokens = sequence.context[sequence.computed : sequence.computed + budget]
            last = sequence.computed + len(tokens) == len(sequence.context)
            run = Run(holder, sequence.table, sequence.computed, tokens, sequence.assignment.request if last else None)
            try:
                self._station.access.check(self._pool, run)
            except GuardTripped as error:
                self._fail(tripped(holder, error))
                continue
            step.runs.append(run)
            step.departures += self._filled_pages(sequence, run.end)
            budget -= len(tokens)
        step.scrubs = self._station.scrubber.take_due()
        return step

    def apply(self, step: Step, result: StepResult) -> None:
        self._station.scrubber.zeroed(result.facts.scrubbed)
        for frame in result.frames:
            self._sequences[frame.manifest.holder].sent += frame.slots
            self._send(frame)
        for run in step.runs:
            if run.holder in result.errors:
                self._fail(Failure(run.holder, "model_error", result.errors[run.holder]))
                continue
            sequence = self._sequences[run.holder]
            self._pool.mark_written(run.table, run.start, run.end)
            sequence.computed = run.end
            if run.sample_for:
                self._report(Progress(run.holder, State.TRANSFERRING))
                self._send(Seal(sequence.assignment.transfer, sequence.manifest, result.samples[run.holder]))
                self._drop(run.holder)

    def _provide_pages(self, holder: Holder, sequence: _Sequence) -> bool:
        """All of a context's pages or none, so two half-served prompts cannot wait for each other."""
        if not sequence.table:
            needed = self._pool.pages_for(len(sequence.context))
            if needed > self._pool.free:
                return False
            sequence.table = self._pool.extend(holder, (), needed)
            self._report(Progress(holder, State.PREFILLING))
        return True

    def _filled_pages(self, sequence: _Sequence, computed: int) -> list[Departure]:
        size, transfer = self._pool.page_size, sequence.assignment.transfer
        end = computed if computed == len(sequence.context) else computed - computed % size
        return [
            Departure(
                transfer, sequence.manifest, sequence.table[position // size], position, min(size, end - position)
            )
            for position in range(sequence.sent, end, size)
        ]

    def _fail(self, failure: Failure) -> None:
        self._drop(failure.holder)
        self._report(failure)

    def _drop(self, holder: Holder) -> None:
        sequence = self._sequences.pop(holder, None)
        if sequence and sequence.table:
            self._station.scrubber.retire(Holding(holder, sequence.table))
