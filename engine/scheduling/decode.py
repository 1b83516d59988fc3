"""The decode scheduler: reserves pages, receives their KV from prefill, and generates tokens.

A sequence that holds pages here is a resident. The scheduler cannot deadlock: any one request fits the pools, and the
oldest resident is never preempted, so it always advances. Only small requests may overtake the tenant whose turn it is,
and not for ever. The cost of planning a step grows with the residents, not with the requests or tenants that wait.
"""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from tenure.engine.api import Failure, FinishReason, Holder, Output, Preempted, Progress, Sample, State
from tenure.engine.execution.step import Run, Step, StepResult
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.admission import Assignment
from tenure.engine.guards.transfer import TransferVerifier
from tenure.engine.kv.pools import PageCounts
from tenure.engine.kv.tables import PageTables
from tenure.engine.kv.transfer import Frame, Halted, PageFrame, Seal, Waiting
from tenure.engine.protocol.messages import Order, Policies, Report, Reserved, Tick, Withdraw
from tenure.engine.scheduling.fairness import Fairness
from tenure.engine.scheduling.receiver import Receiver
from tenure.engine.scheduling.residents import Resident, Residents
from tenure.engine.scheduling.resources import WorkerResources
from tenure.engine.scheduling.speculation import Draft, Speculator, StepCosts

_MOST_STUCK = 8  # a step stops admitting requests once this many tenants have been tried and did not fit
_NO_DRAFT = Draft()


class BatchLimits(NamedTuple):
    places: int  # the most sequences that may hold pages at once
    least_rows: int  # a step has at least about this many rows, if that many sequences are ready
    most_rows: int
    costs: StepCosts | None = None  # None turns speculation off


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
        self._pools = resources.pools
        self._scrubber = resources.scrubber
        self._receiver = Receiver(resources, verifier, patience_ticks, self._fail)
        self._end_tokens = end_tokens
        self._batch = batch
        self._report = report
        self._fairness = Fairness()
        self._steps = 0
        self._is_batch_full = False  # the latest step had no row for some sequence that was ready
        self._may_draft = False  # the latest step had room for drafts
        self._waiting: dict[Holder, Assignment] = {}
        self._residents = Residents(self._pools, self._fairness, batch.places)

    def receive(self, message: Order | Frame) -> None:
        match message:
            case Assignment():
                try:
                    assignment = self._resources.admission.confirm(message, self._pools.longest_sequence)
                except GuardTripped as error:
                    self._report(error.failure(message.holder))
                else:
                    self._waiting[message.holder] = assignment
                    self._fairness.enqueue(message.request.tenant, message.holder, first=bool(message.attempt))
            case Withdraw(holder):
                self._drop(holder)
            case Tick():
                self._scrubber.tick()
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
        self._scrubber.unapplied = running
        for run in running.runs:
            if sequence := self._residents.get(run.holder):
                sequence.length, sequence.awaits_token = run.end, True
                self._pools.mark_written(run.tables, run.start, run.end)
        return True

    def plan(self) -> Step:
        self._start_verified()
        newcomers = self._reserve() | self._receiver.sealed_tenants()
        self._grow()
        step = Step(arrivals=self._receiver.take_arrivals(), end_tokens=self._end_tokens)
        step.state_groups = self._pools.state_groups
        rows, costs, is_ahead = self._rows(newcomers), self._batch.costs, self._scrubber.unapplied is not None
        # Drafts use only rows that nobody else wants.
        self._may_draft = bool(rows and costs and costs.has_room(len(rows)) and not self._is_batch_full)
        for sequence in rows:
            holder, request, output = sequence.holder, sequence.assignment.request, sequence.generated
            draft = self._draft(sequence, len(rows), costs) if self._may_draft and costs and not is_ahead else _NO_DRAFT
            place, tokens = (holder, request.tenant, sequence.tables, sequence.length), [output[-1], *draft.tokens]
            run = Run(
                *place, tokens, request, output, None, sequence.memo, tentative=draft.length, by_model=draft.by_model
            )
            if sequence.awaits_token:
                run.follows = len(output)
            if request.adapter:
                run.adapter = request.adapter
                run.adapter_pages = self._resources.adapter_pages[holder]
            try:
                self._resources.access.check(self._pools, run)
            except GuardTripped as error:
                self._fail(error.failure(holder))
            else:
                step.runs.append(run)
        step.scrubs = self._scrubber.take_due()
        if is_ahead and step:
            self._scrubber.unapplied = step
        return step

    def apply(self, step: Step, result: StepResult) -> None:
        self._scrubber.zeroed(result.facts.scrubbed, failed=result.facts.unscrubbed)
        self._scrubber.applied(step)
        for arrival in step.arrivals:
            self._receiver.landed(arrival)
        for run in step.runs:
            if not (sequence := self._residents.get(run.holder)):  # it ended while the step was on its way
                continue
            if not (samples := result.samples.get(run.holder)):
                self._fail(result.errors[run.holder])
                continue
            if sequence.awaits_token:
                sequence.awaits_token = False
            else:
                # A rejected token's slot does not count as written, so G4 lets no step read it until it is rewritten.
                sequence.length = run.start + len(samples)
                self._pools.mark_written(run.tables, run.start, sequence.length)
            if sequence.speculator:
                sequence.speculator.learn(run.by_model, [sample.token for sample in samples])
                self._resources.counts.update(drafted=run.tentative, drafts_kept=len(samples) - 1)
            for sample in samples:
                if self._residents.get(run.holder):  # an end token may come before the last
                    self._emit(sequence, sample)
        self._start_verified()

    def _draft(self, sequence: Resident, sequences: int, costs: StepCosts) -> Draft:
        """Also gives the sequence the pages that its draft needs, but only if they are spare."""
        request = sequence.assignment.request
        if not request.sampling.speculate or (most := request.max_tokens - len(sequence.generated) - 1) < 1:
            return _NO_DRAFT
        sequence.speculator = sequence.speculator or Speculator(costs, request.prompt)
        draft = sequence.speculator.draft(sequence.generated, sequences, most)
        if (end := sequence.length + 1 + draft.length) > sequence.reach:
            needed = self._slide(sequence, end)
            are_spare = not self._waiting and self._residents.can_spare(needed)
            if are_spare and not self._residents.is_over_quota(request.tenant, needed, others_than=1):
                self._extend(sequence, needed)
            else:
                draft = draft.cut_to(sequence.reach - sequence.length - 1)
        self._fairness.charge(request.tenant, draft.length)
        return draft

    def _start_verified(self) -> None:
        for holder, seal in self._receiver.take_complete():
            if sequence := self._residents.get(holder):
                self._report(Progress(holder, State.DECODING, seal.cached_tokens))
                self._emit(sequence, seal.first)

    def _rows(self, newcomers: set[str]) -> list[Resident]:
        """Chooses the step's sequences. Each tenant gets its fair number of rows, and its sequences take turns.

        `newcomers` are tenants with a sequence whose first token waits for this step. They count as wanting a row.
        """
        self._steps += 1
        ready = defaultdict(list)
        for sequence in self._residents:
            if sequence.wants_row and sequence.length < sequence.reach:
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
        admitted, stuck, residents = set[str](), 0, self._residents
        self._fairness.begin_step()
        while stuck < _MOST_STUCK and (tenant := self._fairness.whose_turn()) is not None:
            assignment = self._waiting[next(iter(self._fairness.queued(tenant)))]
            tables = self._pools.empty_tables(assignment.tokens)
            needed = self._pools.lacking(tables, assignment.tokens)
            roomy = residents.has_place and residents.can_spare(needed)  # so a newcomer is not preempted at once
            if residents.is_over_quota(tenant, needed):  # it waits only for its own sequences, so it blocks nobody
                self._fairness.pass_over()
            elif (stuck and not residents.may_pass(tenant, needed)) or not (roomy or self._make_way(tenant, needed)):
                self._fairness.pass_over()
                stuck += 1
            else:
                self._admit(assignment, tables, needed, passed=bool(stuck))
                admitted.add(tenant)
        return admitted

    def _admit(self, assignment: Assignment, tables: PageTables, needed: PageCounts, *, passed: bool) -> None:
        holder, tenant, generated = assignment.holder, assignment.request.tenant, list(assignment.generated)
        self._stop_waiting(holder)
        sequence = Resident(holder, assignment, assignment.tokens, generated, passed, tables, [0] * len(tables))
        self._residents.add(sequence)
        self._extend(sequence, needed)
        self._receiver.expect(assignment, sequence.tables)
        self._fairness.charge(tenant, 0 if assignment.attempt else assignment.tokens)  # a retry is not charged again
        self._report(Reserved(holder))

    def _make_way(self, tenant: str, needed: PageCounts) -> bool:
        """Preempts sequences of a tenant that crowds this one out. Returns whether there is room."""
        while victim := self._residents.crowding_out(tenant, needed):
            if self._residents.has_place and self._are_soon_free(needed):
                return self._pools.have_free(needed)
            self._preempt(victim.holder)
        return False

    def _grow(self) -> None:
        """Gives new pages to each sequence that has filled its last ones, preempting others if necessary."""
        residents, unserved = self._residents, [0 for _ in self._pools]
        full = [sequence for sequence in residents if sequence.length >= sequence.reach and sequence.wants_row]
        for sequence, needed in [(sequence, self._slide(sequence, sequence.length + 1)) for sequence in full]:
            holder, tenant = sequence.holder, sequence.tenant
            while residents.get(holder) and residents.is_over_quota(tenant, needed, others_than=1):
                self._preempt(residents.youngest(tenant).holder)
            # Released pages are free after this step has scrubbed them, so wait for those before preempting.
            awaited = [count + more for count, more in zip(unserved, needed, strict=True)]
            while residents.get(holder) and not self._are_soon_free(awaited):
                self._preempt((residents.victim() or sequence).holder)
            if residents.get(holder):
                if self._pools.have_free(needed):
                    self._extend(sequence, needed)
                else:
                    unserved = awaited

    def _slide(self, sequence: Resident, end: int) -> PageCounts:
        """Releases the pages behind the sequence's windows. Returns the new ones that it needs to reach `end`."""
        sequence.tables, behind = self._pools.slide(sequence.holder, sequence.tables, sequence.length)
        if behind:
            self._scrubber.retire(*behind)
            released = {holding.group: len(holding.pages) for holding in behind}
            self._residents.count_pages(sequence, [-released.get(pool.index, 0) for pool in self._pools])
        return self._pools.lacking(sequence.tables, end)

    def _extend(self, sequence: Resident, pages: PageCounts) -> None:
        sequence.tables = self._pools.extend(sequence.holder, sequence.tenant, sequence.tables, pages)
        sequence.reach = self._pools.reach(sequence.tables)
        self._residents.count_pages(sequence, pages)

    def _are_soon_free(self, pages: PageCounts) -> bool:
        return all(count <= self._scrubber.soon_free(group) for group, count in enumerate(pages))

    def _preempt(self, holder: Holder) -> None:
        self._drop(holder)
        self._report(Preempted(holder))

    def _emit(self, sequence: Resident, sample: Sample) -> None:
        holder, request, index = sequence.holder, sequence.assignment.request, len(sequence.generated)
        sequence.verified = True
        sequence.generated.append(sample.token)
        finish: FinishReason | None = None
        if sample.token in self._end_tokens and not request.sampling.ignore_eos:
            finish = "stop"
        elif index + 1 >= request.max_tokens:
            finish = "length"
        if finish:
            self._drop(holder)
        self._report(Output(holder, request.tenant, index, sample, finish, self._pools.evidence(holder)))

    def _fail(self, failure: Failure | Preempted) -> None:
        self._drop(failure.holder)
        self._report(failure)

    def _stop_waiting(self, holder: Holder) -> None:
        if assignment := self._waiting.pop(holder, None):
            self._fairness.dequeue(assignment.request.tenant, holder)

    def _drop(self, holder: Holder) -> None:
        self._stop_waiting(holder)
        if sequence := self._residents.get(holder):
            self._residents.remove(sequence)
            transfer = sequence.assignment.transfer
            open_transfer = transfer if self._receiver.abandon(transfer) else None
            self._scrubber.retire(*self._pools.take_all(holder), open_transfer=open_transfer)
