"""The decode scheduler: reserves pages, takes in their contents, and generates.

It cannot deadlock. Any one request fits the pool, and the oldest resident is never preempted, so it
always moves on. Only small requests pass the tenant whose turn it is, and not for ever.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tenure.engine.api import Failure, FinishReason, Output, Progress, Sample
from tenure.engine.audit.facts import Holder, PageTable
from tenure.engine.fairness import Fairness
from tenure.engine.frames import Frame, Halted, PageFrame, Seal
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.admission import Assignment
from tenure.engine.guards.transfer import TransferVerifier
from tenure.engine.lifecycle import State
from tenure.engine.messages import Order, Preempted, Report, Reserved, Shares, Tick, Withdraw, tripped
from tenure.engine.receiver import Receiver
from tenure.engine.station import Station
from tenure.engine.step import Run, Step, StepResult

# A newcomer takes a place only from a tenant that would still hold this many times as much, for its weight.
# Near-equals would otherwise keep preempting each other.
_CROWDING = 2
_PASSING_PART = 1 / 16  # of the pool


class Batch(NamedTuple):
    places: int  # for sequences that hold pages
    least_rows: int  # in a step, if that many are ready
    most_rows: int


class _Load(NamedTuple):
    places: int = 0
    pages: int = 0

    def plus(self, places: int, pages: int) -> "_Load":
        return _Load(self.places + places, self.pages + pages)


@dataclass
class _Sequence:
    assignment: Assignment
    table: PageTable
    length: int  # positions whose KV is in the pages, or is due by transfer
    generated: list[int]
    next_token: int | None = None  # None until the transfer is verified
    passed: bool = False  # it was let in out of turn
    stepped: int = 0  # when it last had a row

    @property
    def tenant(self) -> str:
        return self.assignment.request.tenant


class DecodeScheduler:
    def __init__(
        self,
        station: Station,
        verifier: TransferVerifier,
        end_tokens: frozenset[int],
        batch: Batch,
        patience_ticks: int,
        report: Callable[[Report], None],
    ) -> None:
        self._station = station
        self._pool = station.pool
        self._receiver = Receiver(station, verifier, patience_ticks, self._fail)
        self._end_tokens = end_tokens
        self._batch = batch
        self._report = report
        self._fairness = Fairness()
        self._steps = 0
        self._waiting: dict[Holder, Assignment] = {}
        self._resident: dict[Holder, _Sequence] = {}  # oldest first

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
            case Shares(shares):
                self._fairness.shares = shares
            case PageFrame() | Seal() | Halted():
                self._receiver.receive(message)

    def plan(self) -> Step:
        self._start_verified()
        newcomers = self._reserve() | self._receiver.sealed_tenants()
        self._grow()
        step = Step(arrivals=self._receiver.take_arrivals())
        for holder, sequence, token in self._rows(newcomers):
            request = sequence.assignment.request
            run = Run(holder, request.tenant, sequence.table, sequence.length, (token,), request, sequence.generated)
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
        self._start_verified()

    def _start_verified(self) -> None:
        for holder, seal in self._receiver.take_complete():
            self._report(Progress(holder, State.DECODING, seal.cached_tokens))
            self._emit(holder, seal.first)

    def _needs_page(self, sequence: _Sequence) -> bool:
        return sequence.next_token is not None and sequence.length == len(sequence.table) * self._pool.page_size

    def _rows(self, newcomers: set[str]) -> Iterator[tuple[Holder, _Sequence, int]]:
        """Each tenant gets its share of the step, and its sequences take turns at that.

        A newcomer has no row yet, but its first token waits for this step. So it counts as having one.
        """
        self._steps += 1
        ready = defaultdict(list)
        for holder, sequence in self._resident.items():
            if sequence.next_token is not None and not self._needs_page(sequence):
                ready[sequence.tenant].append((holder, sequence, sequence.next_token))
        wanted = dict.fromkeys(sorted(newcomers), 1) | {tenant: len(rows) for tenant, rows in ready.items()}
        for tenant, count in self._fairness.divide(wanted, self._batch.least_rows, self._batch.most_rows).items():
            for row in sorted(ready[tenant], key=lambda row: row[1].stepped)[:count]:
                row[1].stepped = self._steps
                self._fairness.charge(tenant, 1)
                yield row

    def _reserve(self) -> set[str]:
        """Returns the tenants that were let in."""
        admitted, stuck = set[str](), set[str]()
        while True:
            order = self._fairness.in_turn({waiter.request.tenant: None for waiter in self._waiting.values()})
            if (tenant := next((tenant for tenant in order if tenant not in stuck), None)) is None:
                return admitted
            own = (holder for holder, waiter in self._waiting.items() if waiter.request.tenant == tenant)
            holder = min(own, key=lambda holder: not holder.attempt)  # those that were preempted, then by arrival
            tokens = len(self._waiting[holder].context)
            needed = self._pool.pages_for(tokens)
            # A spare page for each resident keeps a newcomer from being preempted at once.
            roomy = len(self._resident) < self._batch.places and needed + len(self._resident) <= self._pool.free
            if (stuck and not self._may_pass(tenant, needed)) or not (roomy or self._make_way(tenant, needed)):
                stuck.add(tenant)
                continue
            assignment = self._waiting.pop(holder)
            table = self._pool.extend(holder, tenant, (), needed)
            self._resident[holder] = _Sequence(
                assignment, table, tokens, list(assignment.generated), passed=bool(stuck)
            )
            self._receiver.expect(assignment, table)
            self._fairness.charge(tenant, 0 if assignment.attempt else tokens)  # being preempted is no service
            self._report(Reserved(holder))
            admitted.add(tenant)

    def _may_pass(self, tenant: str, needed: int) -> bool:
        """A light tenant goes past one that is stuck, for as long as that one is not waiting for passers alone."""
        pages = self._loads()[tenant].pages + needed
        residents = self._resident.values()
        passing = needed + sum(len(sequence.table) for sequence in residents if sequence.passed)
        light = max(pages, passing) <= _PASSING_PART * len(self._pool.pages)
        return light and not all(sequence.passed for sequence in residents)

    def _make_way(self, tenant: str, needed: int) -> bool:
        """Preempts a tenant that crowds this one out, if there is such. Returns whether there is room now."""
        while victim := self._victim(loads := self._loads()):
            crowder = self._resident[victim]
            after = loads[crowder.tenant].plus(-1, -len(crowder.table)), loads[tenant].plus(1, needed)
            if self._part(crowder.tenant, after[0]) < _CROWDING * self._part(tenant, after[1]):
                break
            if len(self._resident) < self._batch.places and needed <= self._pool.soon_free:
                return needed <= self._pool.free
            self._preempt(victim)
        return False

    def _grow(self) -> None:
        """Gives a page to each sequence that has filled its last."""
        unserved = 0
        for holder in [holder for holder, sequence in self._resident.items() if self._needs_page(sequence)]:
            # Pages that are already on their way back are worth waiting a step for.
            while holder in self._resident and self._pool.soon_free <= unserved:
                self._preempt(self._victim(self._loads()) or holder)
            if sequence := self._resident.get(holder):
                if self._pool.free:
                    sequence.table = self._pool.extend(holder, sequence.tenant, sequence.table, 1)
                else:
                    unserved += 1

    def _victim(self, loads: Mapping[str, _Load]) -> Holder | None:
        """The youngest sequence of the tenant that holds most."""
        youngest = {self._resident[holder].tenant: holder for holder in list(self._resident)[1:]}
        return youngest[max(youngest, key=lambda tenant: self._part(tenant, loads[tenant]))] if youngest else None

    def _loads(self) -> Mapping[str, _Load]:
        loads = defaultdict[str, _Load](_Load)
        for sequence in self._resident.values():
            loads[sequence.tenant] = loads[sequence.tenant].plus(1, len(sequence.table))
        return loads

    def _part(self, tenant: str, load: _Load) -> float:
        """Of the batch or of the pool, whichever is the greater, for the tenant's weight."""
        return max(load.places / self._batch.places, load.pages / len(self._pool.pages)) / self._fairness.weight(tenant)

    def _preempt(self, holder: Holder) -> None:
        self._drop(holder)
        self._report(Preempted(holder))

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
