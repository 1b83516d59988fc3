"""The decode scheduler: reserves pages, receives their KV from prefill, and generates tokens.

A sequence that holds pages here is a resident. The scheduler cannot deadlock: any one request fits the pool, and the
oldest resident is never preempted, so it always advances. Only small requests may overtake the tenant whose turn it is,
and not for ever. The cost of planning a step grows with the residents, not with the requests or tenants that wait.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from tenure.engine.api import Failure, FinishReason, Holder, Output, Progress, Sample, State
from tenure.engine.execution.step import Memo, Run, Step, StepResult
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.admission import Assignment
from tenure.engine.guards.transfer import TransferVerifier
from tenure.engine.kv.tables import PageTable
from tenure.engine.kv.transfer import Frame, Halted, PageFrame, Seal, Waiting
from tenure.engine.protocol.messages import Order, Policies, Preempted, Report, Reserved, Tick, Withdraw
from tenure.engine.scheduling.fairness import Fairness
from tenure.engine.scheduling.receiver import Receiver
from tenure.engine.scheduling.resources import WorkerResources
from tenure.engine.scheduling.speculation import Draft, Speculator, StepCosts

# When there is no room, a waiting request can preempt another tenant, but only if that tenant would still hold this
# many times as much, relative to their weights. Near-equals would otherwise keep preempting each other.
_CROWDING = 2
_PASSING_PART = 1 / 16  # the fraction of the pool that requests admitted out of turn may take
_MOST_STUCK = 8  # a step stops admitting requests once this many tenants have been tried and did not fit
_NO_DRAFT = Draft()


class BatchLimits(NamedTuple):
    places: int  # the most sequences that may hold pages at once
    least_rows: int  # a step has at least about this many rows, if that many sequences are ready
    most_rows: int
    costs: StepCosts | None = None  # None turns speculation off


@dataclass(slots=True, eq=False)
class _Sequence:
    holder: Holder
    assignment: Assignment
    length: int  # positions whose KV is in the pages, or is due by transfer
    generated: list[int]
    passed: bool  # it was admitted out of turn, past a tenant whose request did not fit
    table: PageTable = ()
    verified: bool = False  # its transfer has passed G3, so it can generate
    awaits_token: bool = False  # the running step samples its next token, and `length` already counts that step
    stepped: int = 0  # the number of the last step in which it had a row
    memo: Memo = field(default_factory=Memo)
    speculator: Speculator | None = None  # made when a step first has room for drafts

    @property
    def tenant(self) -> str:
        return self.assignment.request.tenant

    @property
    def wants_row(self) -> bool:
        return self.verified and len(self.generated) + self.awaits_token < self.assignment.request.max_tokens


@dataclass(slots=True)
class _Load:
    """Some residents, oldest first, and the pages that they hold."""

    sequences: dict[Holder, _Sequence] = field(default_factory=dict)
    pages: int = 0


class DecodeScheduler:
    def __init__(
        self,
        resources: WorkerResources,
        verifier: TransferVerifier,
        end_tokens: frozenset[int],
        batch: BatchLimits,
        patience_ticks: int,
        report: Callable[[Report], None],
    ) -> None:
        self._resources = resources
        self._pool = resources.pool
        self._receiver = Receiver(resources, verifier, patience_ticks, self._fail)
        self._end_tokens = end_tokens
        self._batch = batch
        self._report = report
        self._fairness = Fairness()
        self._steps = 0
        self._is_batch_full = False  # the latest step had no row for some sequence that was ready
        self._may_draft = False  # the latest step had room for drafts
        self._waiting: dict[Holder, Assignment] = {}
        self._resident: dict[Holder, _Sequence] = {}  # oldest first
        self._loads: dict[str, _Load] = {}  # by tenant, for each tenant that has a resident
        self._passers = _Load()
        self._crowds: dict[str, _Load] = {}  # the same, for the tenants that have several residents

    def receive(self, message: Order | Frame) -> None:
        match message:
            case Assignment():
                try:
                    self._waiting[message.holder] = self._resources.admission.confirm(message, self._pool.tokens)
                except GuardTripped as error:
                    self._report(error.failure(message.holder))
                else:
                    self._fairness.enqueue(message.request.tenant, message.holder, first=bool(message.attempt))
            case Withdraw(holder):
                self._drop(holder)
            case Tick():
                self._receiver.tick()
            case Policies(policies):
                self._fairness.policies = policies
            case PageFrame() | Seal() | Halted() | Waiting():
                self._receiver.receive(message)

    def prepare(self) -> None:
        """Reserves pages at once, because prefill cannot begin a request until decode has pages for it."""
        self._reserve()

    def look_past(self, running: Step) -> bool:
        """Takes the running step as done, so that the next can be planned. With drafts, its end cannot be known."""
        if self._may_draft:
            return False
        self._resources.scrubber.unapplied = running
        for run in running.runs:
            if sequence := self._resident.get(run.holder):
                sequence.length, sequence.awaits_token = run.end, True
                self._pool.mark_written(run.table, run.start, run.end)
        return True

    def plan(self) -> Step:
        self._start_verified()
        newcomers = self._reserve() | self._receiver.sealed_tenants()
        self._grow()
        step, scrubber = (
            Step(arrivals=self._receiver.take_arrivals(), end_tokens=self._end_tokens),
            self._resources.scrubber,
        )
        rows, costs, is_ahead = self._rows(newcomers), self._batch.costs, scrubber.unapplied is not None
        # Drafts use only rows that nobody else wants.
        self._may_draft = bool(rows and costs and costs.has_room(len(rows)) and not self._is_batch_full)
        for sequence in rows:
            holder, request, output = sequence.holder, sequence.assignment.request, sequence.generated
            draft = self._draft(sequence, len(rows), costs) if self._may_draft and costs and not is_ahead else _NO_DRAFT
            place, tokens = (holder, request.tenant, sequence.table, sequence.length), [output[-1], *draft.tokens]
            run = Run(
                *place, tokens, request, output, None, sequence.memo, tentative=draft.length, by_model=draft.by_model
            )
            if sequence.awaits_token:
                run.follows = len(output)
            try:
                self._resources.access.check(self._pool, run)
            except GuardTripped as error:
                self._fail(error.failure(holder))
            else:
                step.runs.append(run)
        step.scrubs = scrubber.take_due()
        if is_ahead and step:
            scrubber.unapplied = step
        return step

    def apply(self, step: Step, result: StepResult) -> None:
        self._resources.scrubber.zeroed(result.facts.scrubbed)
        self._resources.scrubber.applied(step)
        for arrival in step.arrivals:
            self._receiver.landed(arrival)
        for run in step.runs:
            if not (sequence := self._resident.get(run.holder)):  # it ended while the step was on its way
                continue
            if not (samples := result.samples.get(run.holder)):
                self._fail(result.errors[run.holder])
                continue
            if sequence.awaits_token:
                sequence.awaits_token = False
            else:
                # A rejected token's slot does not count as written, so G4 lets no step read it until it is rewritten.
                sequence.length = run.start + len(samples)
                self._pool.mark_written(run.table, run.start, sequence.length)
            if sequence.speculator:
                sequence.speculator.learn(run.by_model, [sample.token for sample in samples])
                self._resources.counts.update(drafted=run.tentative, drafts_kept=len(samples) - 1)
            for sample in samples:
                if run.holder in self._resident:  # an end token may come before the last
                    self._emit(run.holder, sample)
        self._start_verified()

    def _draft(self, sequence: _Sequence, sequences: int, costs: StepCosts) -> Draft:
        """Also gives the sequence the pages that its draft needs, but only if they are spare."""
        request, pool = sequence.assignment.request, self._pool
        if not request.sampling.speculate or (most := request.max_tokens - len(sequence.generated) - 1) < 1:
            return _NO_DRAFT
        sequence.speculator = sequence.speculator or Speculator(costs, request.prompt)
        draft = sequence.speculator.draft(sequence.generated, sequences, most)
        if (needed := pool.pages_for(sequence.length + 1 + draft.length) - len(sequence.table)) > 0:
            are_spare = not self._waiting and needed + len(self._resident) <= pool.free
            if are_spare and not self._is_over_quota(request.tenant, needed, others_than=1):
                self._extend(sequence, needed)
            else:
                draft = draft.cut_to(max(0, len(sequence.table) * pool.page_size - sequence.length - 1))
        self._fairness.charge(request.tenant, draft.length)
        return draft

    def _start_verified(self) -> None:
        for holder, seal in self._receiver.take_complete():
            self._report(Progress(holder, State.DECODING, seal.cached_tokens))
            self._emit(holder, seal.first)

    def _needs_page(self, sequence: _Sequence) -> bool:
        return sequence.length == len(sequence.table) * self._pool.page_size and sequence.wants_row

    def _rows(self, newcomers: set[str]) -> list[_Sequence]:
        """Chooses the step's sequences. Each tenant gets its fair number of rows, and its sequences take turns.

        `newcomers` are tenants with a sequence whose first token waits for this step. They count as wanting a row.
        """
        self._steps += 1
        ready, page_size = defaultdict(list), self._pool.page_size
        for sequence in self._resident.values():
            if sequence.wants_row and sequence.length != len(sequence.table) * page_size:
                ready[sequence.tenant].append(sequence)
        wanted = dict.fromkeys(sorted(newcomers), 1) | {tenant: len(rows) for tenant, rows in ready.items()}
        counts, chosen = self._fairness.divide(wanted, self._batch.least_rows, self._batch.most_rows), []
        for tenant, rows in ready.items():
            chosen += rows if counts[tenant] == len(rows) else sorted(rows, key=attrgetter("stepped"))[: counts[tenant]]
            self._fairness.charge(tenant, counts[tenant])
        self._is_batch_full = len(chosen) < sum(map(len, ready.values()))
        for sequence in chosen:
            sequence.stepped = self._steps
        return chosen

    def _reserve(self) -> set[str]:
        """Admits waiting requests in fair order and reserves their pages. Returns the tenants that were admitted."""
        admitted, stuck = set[str](), 0
        self._fairness.begin_step()
        while stuck < _MOST_STUCK and (tenant := self._fairness.whose_turn()) is not None:
            assignment = self._waiting[next(iter(self._fairness.queued(tenant)))]
            needed = self._pool.pages_for(assignment.tokens)
            # A spare page for each resident keeps a newcomer from being preempted at once.
            roomy = len(self._resident) < self._batch.places and needed + len(self._resident) <= self._pool.free
            if self._is_over_quota(tenant, needed):  # it waits only for its own sequences, so it blocks nobody
                self._fairness.pass_over()
            elif (stuck and not self._may_pass(tenant, needed)) or not (roomy or self._make_way(tenant, needed)):
                self._fairness.pass_over()
                stuck += 1
            else:
                self._admit(assignment, needed, passed=bool(stuck))
                admitted.add(tenant)
        return admitted

    def _admit(self, assignment: Assignment, pages: int, *, passed: bool) -> None:
        holder, tenant = assignment.holder, assignment.request.tenant
        self._stop_waiting(holder)
        sequence = _Sequence(holder, assignment, assignment.tokens, list(assignment.generated), passed)
        self._resident[holder] = sequence
        self._loads.setdefault(tenant, _Load())
        for load in self._loads_with(sequence):
            load.sequences[holder] = sequence
        if len(self._loads[tenant].sequences) > 1:
            self._crowds[tenant] = self._loads[tenant]
        self._extend(sequence, pages)
        self._receiver.expect(assignment, sequence.table)
        self._fairness.charge(tenant, 0 if assignment.attempt else assignment.tokens)  # a retry is not charged again
        self._report(Reserved(holder))

    def _extend(self, sequence: _Sequence, pages: int) -> None:
        sequence.table = self._pool.extend(sequence.holder, sequence.tenant, sequence.table, pages)
        for load in self._loads_with(sequence):
            load.pages += pages

    def _loads_with(self, sequence: _Sequence) -> list[_Load]:
        return [self._loads[sequence.tenant], *([self._passers] if sequence.passed else [])]

    def _load(self, tenant: str) -> _Load:
        return self._loads.get(tenant) or _Load()

    def _is_over_quota(self, tenant: str, more_pages: int, others_than: int = 0) -> bool:
        """The gateway counts tokens, but each sequence holds whole pages. A tenant's only sequence always runs."""
        quota, load = self._fairness.policy(tenant).kv_tokens, self._load(tenant)
        is_over = quota is not None and (load.pages + more_pages) * self._pool.page_size > quota
        return is_over and len(load.sequences) > others_than

    def _may_pass(self, tenant: str, needed: int) -> bool:
        """Whether a light tenant may overtake one that does not fit. Overtaking stops once only overtakers remain."""
        light = needed + max(self._load(tenant).pages, self._passers.pages) <= _PASSING_PART * len(self._pool.pages)
        return light and len(self._passers.sequences) < len(self._resident)

    def _make_way(self, tenant: str, needed: int) -> bool:
        """Preempts sequences of a tenant that crowds this one out (see `_CROWDING`). Returns whether there is room."""
        while self._crowds:
            victim = self._youngest(max(self._crowds, key=self._part))
            if self._part(victim.tenant, -1, -len(victim.table)) < _CROWDING * self._part(tenant, 1, needed):
                break
            if len(self._resident) < self._batch.places and needed <= self._resources.scrubber.soon_free:
                return needed <= self._pool.free
            self._preempt(victim.holder)
        return False

    def _grow(self) -> None:
        """Gives a new page to each sequence that has filled its last page, preempting others if necessary."""
        unserved = 0
        for sequence in [sequence for sequence in self._resident.values() if self._needs_page(sequence)]:
            holder, tenant = sequence.holder, sequence.tenant
            while holder in self._resident and self._is_over_quota(tenant, 1, others_than=1):
                self._preempt(self._youngest(tenant).holder)
            # Released pages are free after this step has scrubbed them, so wait for those before preempting.
            while holder in self._resident and self._resources.scrubber.soon_free <= unserved:
                self._preempt((self._victim() or sequence).holder)
            if holder in self._resident:
                if self._pool.free:
                    self._extend(sequence, 1)
                else:
                    unserved += 1

    def _victim(self) -> _Sequence | None:
        """The sequence to preempt: the youngest of the tenant that holds most, but never the oldest resident."""
        oldest = next(iter(self._resident))
        tenants = [t for t, load in self._loads.items() if len(load.sequences) > 1 or oldest not in load.sequences]
        return self._youngest(max(tenants, key=self._part)) if tenants else None

    def _youngest(self, tenant: str) -> _Sequence:
        return next(reversed(self._loads[tenant].sequences.values()))

    def _part(self, tenant: str, more_places: int = 0, more_pages: int = 0) -> float:
        """The tenant's fraction of the batch or of the pool, whichever is greater, divided by its weight."""
        load = self._load(tenant)
        places, pages = len(load.sequences) + more_places, load.pages + more_pages
        return max(places / self._batch.places, pages / len(self._pool.pages)) / self._fairness.policy(tenant).weight

    def _preempt(self, holder: Holder) -> None:
        self._drop(holder)
        self._report(Preempted(holder))

    def _emit(self, holder: Holder, sample: Sample) -> None:
        sequence = self._resident[holder]
        request, index = sequence.assignment.request, len(sequence.generated)
        sequence.verified = True
        sequence.generated.append(sample.token)
        finish: FinishReason | None = None
        if sample.token in self._end_tokens and not request.sampling.ignore_eos:
            finish = "stop"
        elif index + 1 >= request.max_tokens:
            finish = "length"
        if finish:
            self._drop(holder)
        self._report(Output(holder, request.tenant, index, sample, finish, self._resources.recorder.evidence(holder)))

    def _fail(self, failure: Failure) -> None:
        self._drop(failure.holder)
        self._report(failure)

    def _stop_waiting(self, holder: Holder) -> None:
        if assignment := self._waiting.pop(holder, None):
            self._fairness.dequeue(assignment.request.tenant, holder)

    def _drop(self, holder: Holder) -> None:
        self._stop_waiting(holder)
        if sequence := self._resident.pop(holder, None):
            for load in self._loads_with(sequence):
                del load.sequences[holder]
                load.pages -= len(sequence.table)
            if not self._loads[sequence.tenant].sequences:
                del self._loads[sequence.tenant]
            elif len(self._loads[sequence.tenant].sequences) == 1:
                del self._crowds[sequence.tenant]
            transfer = sequence.assignment.transfer
            still_open = self._receiver.abandon(transfer)
            self._resources.scrubber.retire(self._pool.holding(holder), transfer if still_open else None)
