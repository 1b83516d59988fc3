"""The prefill scheduler: computes contexts in chunks, and sends each page on as it fills."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tenure.engine.api import Failure, Holder, Progress, Sample, State
from tenure.engine.execution.step import Departure, Run, Step, StepResult
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.admission import Assignment
from tenure.engine.kv.prefix_cache import Entry, PrefixCache
from tenure.engine.kv.tables import PageTable
from tenure.engine.kv.transfer import Frame, Halted, Manifest, Seal, Waiting
from tenure.engine.protocol.messages import Order, Policies, Purge, Report, Tick, Withdraw
from tenure.engine.scheduling.chunks import LOGITS_COST, ChunkBudget
from tenure.engine.scheduling.fairness import Fairness
from tenure.engine.scheduling.recomputing import Recomputer
from tenure.engine.scheduling.resources import WorkerResources

_BACKLOG = 8  # a tenant with this many queued sequences has a backlog, and one with fewer is light


@dataclass
class _Sequence:
    assignment: Assignment
    context: tuple[int, ...]
    manifest: Manifest
    cached: Sequence[Entry] = ()
    table: PageTable = ()
    computed: int = 0
    sent: int = 0
    first: Sample | None = None  # the first output token, once the whole context is computed
    scores: list[Sample] = field(default_factory=list)
    silent: bool = True  # no frame has been sent since the last tick

    @property
    def scoring(self) -> bool:
        return self.assignment.request.sampling.score_prompt and not self.assignment.generated


class PrefillScheduler:
    def __init__(
        self,
        resources: WorkerResources,
        cache: PrefixCache,
        chunk: ChunkBudget,
        recomputer: Recomputer,
        report: Callable[[Report], None],
        send: Callable[[Frame], None],
    ) -> None:
        self._resources = resources
        self._pool = resources.pool
        self._cache = cache
        self._chunk = chunk
        self._recomputer = recomputer
        self._report = report
        self._send = send
        self._fairness = Fairness()
        self._sequences: dict[Holder, _Sequence] = {}
        self._started: dict[Holder, _Sequence] = {}  # the sequences that have been given their pages
        self._short_of_pages = False  # a sequence could not get its pages in the step being planned

    def receive(self, order: Order | Frame) -> None:
        match order:
            case Assignment():
                try:
                    assignment = self._resources.admission.confirm(order, self._pool.tokens)
                except GuardTripped as error:
                    self._report(error.failure(order.holder))
                    return
                if assignment.holder.is_recheck:
                    self._recomputer.add(assignment)
                    return
                manifest = Manifest.of(assignment, self._resources.fingerprint)
                self._sequences[assignment.holder] = _Sequence(assignment, assignment.context, manifest)
                self._fairness.enqueue(manifest.tenant, assignment.holder)
            case Withdraw(holder) if holder.is_recheck:
                self._recomputer.drop(holder)
            case Withdraw(holder, transfer):
                self._drop(holder, donate=True)
                self._send(Halted(transfer))
            case Tick():
                self._cache.tick()
                self._recomputer.tick()
                for sequence in self._sequences.values():
                    if sequence.silent:
                        self._send(Waiting(sequence.assignment.transfer))
                    sequence.silent = True
            case Purge():
                self._cache.purge()
            case Policies(policies):
                self._fairness.policies = policies
                self._cache.set_quotas({t: p.cache_tokens for t, p in policies.items() if p.cache_tokens is not None})

    def prepare(self) -> None:
        """No other worker waits for anything that prefill could do before its next step."""

    def look_past(self, running: Step) -> bool:
        """A prefill step is long and has few sequences, so planning ahead would gain nothing."""
        return False

    def plan(self) -> Step:
        may_recheck = not (self._short_of_pages and self._sequences)
        recheck = self._recomputer.plan(prompts_wait=bool(self._sequences)) if may_recheck else None
        step = Step(runs=[recheck]) if recheck else self._plan_prompts()
        step.scrubs = self._resources.scrubber.take_due()
        return step

    def _plan_prompts(self) -> Step:
        step, budget, failures = Step(), float(self._chunk.tokens()), []
        for holder, sequence in self._in_turn():
            if self._would_delay_a_light_tenant(sequence.manifest.tenant, step):
                break
            if budget < 1 or len(step.departures) * self._pool.page_size >= self._chunk.sent_tokens:
                break
            if not sequence.table and (
                self._follows_a_twin(sequence, step) or not self._provide_pages(holder, sequence)
            ):
                continue
            if sequence.first:
                step.departures += self._filled_pages(sequence, sequence.computed)
                continue
            request, start = sequence.assignment.request, sequence.computed
            cost = self._chunk.cost(start, scored=sequence.scoring)
            tokens = sequence.context[start : start + max(1, int(budget / cost))]
            last = start + len(tokens) == len(sequence.context)
            wants = request if last else None, sequence.assignment.generated, request if sequence.scoring else None
            run = Run(holder, request.tenant, sequence.table, start, tokens, *wants)
            try:
                self._resources.access.check(self._pool, run)
            except GuardTripped as error:
                failures.append(error.failure(holder))
                continue
            step.runs.append(run)
            step.departures += self._filled_pages(sequence, run.end)
            spent = len(tokens) * cost + last * LOGITS_COST
            budget -= spent
            self._fairness.charge(request.tenant, spent)
        for failure in failures:
            self._fail(failure)
        return step

    def apply(self, step: Step, result: StepResult) -> None:
        self._resources.scrubber.zeroed(result.facts.scrubbed)
        for frame in result.frames:
            sender = self._sequences[frame.manifest.holder]
            sender.sent, sender.silent = sender.sent + frame.slots, False
            self._send(frame)
        for run in step.runs:
            if run.holder.is_recheck:
                self._recomputer.apply(run, result)
                continue
            if run.holder in result.errors:
                self._fail(result.errors[run.holder])
                continue
            sequence = self._sequences[run.holder]
            self._pool.mark_written(run.table, run.start, run.end)
            sequence.computed = run.end
            if run.score_for:
                sequence.scores += result.samples[run.holder][0].prompt
            if run.sample_for:
                sequence.first = result.samples[run.holder][0]._replace(prompt=tuple(sequence.scores))
                self._report(Progress(run.holder, State.TRANSFERRING))
        for holder in dict.fromkeys(frame.manifest.holder for frame in result.frames):
            if (done := self._sequences.get(holder)) and done.first and done.sent == len(done.context):
                cached_tokens = len(done.cached) * self._pool.page_size
                self._send(Seal.of(done.assignment.transfer, done.manifest, done.first, cached_tokens))
                self._drop(holder, donate=True)

    def _in_turn(self) -> Iterator[tuple[Holder, _Sequence]]:
        """Yields the sequences in fair order.

        Once a sequence cannot get its pages, only sequences that already hold pages follow, since they will free them.
        """
        self._fairness.begin_step()
        self._short_of_pages, offered = False, set[Holder]()
        while not self._short_of_pages and (tenant := self._fairness.whose_turn()) is not None:
            self._fairness.pass_over()
            for holder in self._fairness.queued(tenant):
                offered.add(holder)
                yield holder, self._sequences[holder]
                if self._short_of_pages:
                    break
        rest = (item for item in self._started.items() if item[0] not in offered)
        yield from sorted(rest, key=lambda item: self._fairness.served(item[1].manifest.tenant))

    def _would_delay_a_light_tenant(self, tenant: str, step: Step) -> bool:
        """A step that ends a light tenant's prompt takes no work from a backlog, which would delay that first token."""
        if not step.runs or not step.runs[0].sample_for:
            return False
        return len(self._fairness.queued(step.runs[0].tenant)) < _BACKLOG <= len(self._fairness.queued(tenant))

    def _follows_a_twin(self, sequence: _Sequence, step: Step) -> bool:
        """A request's other choices wait for the first, and then share the pages that it leaves in the prefix cache."""
        if not step.runs:
            return False
        ahead = self._sequences[step.runs[-1].holder]
        same_request = ahead.manifest.holder.request == sequence.manifest.holder.request
        twins = same_request and ahead.manifest.prompt_digest == sequence.manifest.prompt_digest
        return twins and ahead.assignment.request.choice == 0

    def _provide_pages(self, holder: Holder, sequence: _Sequence) -> bool:
        """Allocates all of a context's pages or none, so that two half-served prompts cannot deadlock."""
        request, tokens = sequence.assignment.request, len(sequence.context)
        # Cached tokens give no logits, so the last token is always computed, and so is all of a prompt that is scored.
        found = self._cache.find(request, 0 if sequence.scoring else tokens - 1)
        needed = self._pool.pages_for(tokens) - len(found)
        if needed > self._pool.free:
            self._cache.make_room(max(0, needed - self._pool.soon_free), keep=found)
            if needed > self._pool.soon_free:
                self._recomputer.give_way()
            self._short_of_pages = True
            return False
        self._started[holder] = sequence
        sequence.cached, sequence.computed = found, len(found) * self._pool.page_size
        sequence.table = self._pool.extend(holder, request.tenant, self._cache.share(holder, request, found), needed)
        if request.is_watched:
            self._recomputer.remember_pages(holder, sequence.table)
        self._report(Progress(holder, State.PREFILLING, sequence.computed))
        return True

    def _filled_pages(self, sequence: _Sequence, computed: int) -> list[Departure]:
        size, transfer, table = self._pool.page_size, sequence.assignment.transfer, sequence.table
        end = computed if computed == len(sequence.context) else computed - computed % size
        return [
            Departure(transfer, sequence.manifest, table[position // size], position, min(size, end - position))
            for position in range(sequence.sent, min(end, sequence.sent + self._chunk.sent_tokens), size)
        ]

    def _fail(self, failure: Failure) -> None:
        self._drop(failure.holder, donate=False)
        self._report(failure)

    def _drop(self, holder: Holder, *, donate: bool) -> None:
        if sequence := self._sequences.pop(holder, None):
            self._fairness.dequeue(sequence.manifest.tenant, holder)
        if sequence := self._started.pop(holder, None):
            self._cache.leave(holder, sequence.assignment.request, sequence.cached, donate=donate)
            self._resources.scrubber.retire(self._pool.holding(holder))
