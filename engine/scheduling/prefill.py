"""The prefill scheduler: computes contexts in chunks, and sends each page on as it fills."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tenure.engine.api import Failure, Holder, Output, Preempted, Progress, Sample, State
from tenure.engine.execution.step import Departure, Run, Step, StepResult
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.admission import Assignment
from tenure.engine.kv.prefix_cache import PrefixCache
from tenure.engine.kv.tables import PageTables
from tenure.engine.kv.transfer import Frame, Halted, Manifest, Seal, Waiting
from tenure.engine.offload.offloader import Offloader
from tenure.engine.protocol.messages import Order, Policies, Purge, Report, Tick, Withdraw
from tenure.engine.scheduling.chunks import LOGITS_COST, ChunkBudget
from tenure.engine.scheduling.fairness import Fairness
from tenure.engine.scheduling.prefill_pages import PagedContext, PrefillPages
from tenure.engine.scheduling.recomputing import Recomputer
from tenure.engine.scheduling.resources import WorkerResources

_BACKLOG = 8  # a tenant with this many queued sequences has a backlog, and one with fewer is light


@dataclass
class _Prompt:
    assignment: Assignment
    context: tuple[int, ...]
    manifest: Manifest
    unsent: list[range]  # for each cache group, the first position of each page that decode still needs
    paged: PagedContext | None = None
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
        offloader: Offloader,
        pages: PrefillPages,
        chunk: ChunkBudget,
        recomputer: Recomputer,
        report: Callable[[Report], None],
        send: Callable[[Frame], None],
    ) -> None:
        self._resources = resources
        self._pools = resources.pools
        self._cache = cache
        self._offloader = offloader
        self._pages = pages
        self._chunk = chunk
        self._recomputer = recomputer
        self._report = report
        self._send = send
        kv_page_bytes = sum(pool.group.page_bytes for pool in self._pools if not pool.group.is_state)
        self._most_sent = -(-chunk.sent_bytes // max(1, kv_page_bytes))  # of one sequence's pages in each cache group
        self._fairness = Fairness()
        self._sequences: dict[Holder, _Prompt] = {}
        self._started: dict[Holder, _Prompt] = {}  # the sequences that have been given their pages
        self._short_of_pages = False  # a sequence could not get its pages in the step being planned

    def receive(self, order: Order | Frame) -> None:
        match order:
            case Assignment():
                self._enqueue(order)
            case Withdraw(holder) if holder.is_recheck:
                self._recomputer.drop(holder)
            case Withdraw(holder, transfer):
                self._drop(holder, donate=True)
                self._send(Halted(transfer))
            case Tick():
                self._resources.scrubber.tick()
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
                self._offloader.set_policies(policies)
                self._cache.set_quotas({t: p.cache_tokens for t, p in policies.items() if p.cache_tokens is not None})

    def prepare(self) -> None:
        """No other worker waits for anything that prefill could do before its next step."""

    def look_past(self, running: Step) -> bool:
        """A prefill step is long and has few sequences, so planning ahead would gain nothing."""
        return False

    def plan(self) -> Step:
        step = Step(state_groups=self._pools.state_groups)
        self._follow_loads(step)
        if not (self._short_of_pages and self._sequences):
            self._recomputer.plan(step, prompts_wait=bool(self._sequences))
        if not step.runs:
            self._plan_prompts(step)
        self._offloader.plan_departures(step)
        step.scrubs = self._resources.scrubber.take_due()
        return step

    def apply(self, step: Step, result: StepResult) -> None:
        self._resources.scrubber.zeroed(result.facts.scrubbed, failed=result.facts.unscrubbed)
        self._offloader.apply(result)
        for frame in result.frames:
            sender = self._sequences[frame.manifest.holder]
            sender.unsent[frame.group], sender.silent = sender.unsent[frame.group][1:], False
            self._send(frame)
        for run in step.runs:
            if run.holder.is_recheck:
                self._recomputer.apply(run, result)
            elif run.holder in result.errors:
                self._fail(result.errors[run.holder])
            else:
                self._apply_run(run, result)
        for holder in dict.fromkeys(frame.manifest.holder for frame in result.frames):
            if (done := self._sequences.get(holder)) and done.paged and done.first and not any(done.unsent):
                self._send(Seal.of(done.assignment.transfer, done.manifest, done.first, done.paged.cached))
                self._drop(holder, donate=True)

    def _enqueue(self, order: Assignment) -> None:
        try:
            assignment = self._resources.admission.confirm(order, self._pools.longest_sequence)
        except GuardTripped as error:
            self._report(error.failure(order.holder))
            return
        if assignment.is_recheck:
            self._recomputer.add(assignment)
            return
        manifest, is_sent = assignment.manifest(self._resources.fingerprint), not assignment.request.ends_at_prefill
        unsent = [pool.group.kept(assignment.tokens) for pool in self._pools if is_sent]
        self._sequences[assignment.holder] = _Prompt(assignment, assignment.context, manifest, unsent)
        self._fairness.enqueue(manifest.tenant, assignment.holder)

    def _follow_loads(self, step: Step) -> None:
        """A prompt whose pages could not all come back from a tier begins again, with those that did."""
        for holder, is_whole in self._offloader.loader.plan(step).items():
            if not (sequence := self._started.get(holder)):
                continue
            if is_whole and sequence.paged:
                self._report(Progress(holder, State.PREFILLING, sequence.paged.cached))
            else:
                sequence.paged = None
                del self._started[holder]
                self._pages.end(holder, donate=True)

    def _plan_prompts(self, step: Step) -> None:
        budget, failures = float(self._chunk.tokens()), []
        for holder, sequence in self._in_turn():
            if self._would_delay_a_light_tenant(sequence.manifest.tenant, step):
                break
            sent_bytes = sum(self._pools[one.group].group.page_bytes for one in step.departures)
            if budget < 1 or sent_bytes >= self._chunk.sent_bytes:
                break
            if self._pages.is_bidirectional and step.runs and len(sequence.context) > budget:
                break  # it goes first in a later step, where it may take more than the budget
            if paged := sequence.paged or self._begin(sequence, step):
                try:
                    budget -= self._advance(sequence, paged, step, budget)
                except GuardTripped as error:
                    failures.append(error.failure(holder))
        for failure in failures:
            self._fail(failure)

    def _advance(self, sequence: _Prompt, paged: PagedContext, step: Step, budget: float) -> float:
        """Adds the sequence's next chunk to the step, and the pages that are then ready to send. Returns the cost."""
        if sequence.first:
            step.departures += self._departures(sequence, paged.tables, paged.computed)
            return 0
        if paged.holder in self._offloader.loader or not (room := self._pages.prepare(paged)):
            return 0
        request, start = sequence.assignment.request, paged.computed
        cost = self._chunk.cost(start, scored=sequence.scoring)
        tokens = sequence.context[start : start + self._pages.next_chunk(room, budget / cost)]
        last = start + len(tokens) == len(sequence.context)
        wants = request if last else None, sequence.assignment.generated, request if sequence.scoring else None
        run = Run(paged.holder, request.tenant, paged.tables, start, tokens, *wants)
        departures = self._departures(sequence, run.tables, run.end)
        self._pages.add_run(paged, run, step)
        step.departures += departures
        spent = len(tokens) * cost + last * LOGITS_COST
        self._fairness.charge(request.tenant, spent)
        return spent

    def _apply_run(self, run: Run, result: StepResult) -> None:
        holder, sequence = run.holder, self._sequences[run.holder]
        self._pages.ran(run)
        if run.score_for:
            sequence.scores += result.samples[holder][0].prompt
        if not run.sample_for:
            return
        sequence.first = result.samples[holder][0]._replace(prompt=tuple(sequence.scores))
        if run.sample_for.ends_at_prefill:
            self._drop(holder, donate=True)
            self._report(Output(holder, run.tenant, 0, sequence.first, "length", self._pools.evidence(holder)))
        else:
            self._report(Progress(holder, State.TRANSFERRING))

    def _in_turn(self) -> Iterator[tuple[Holder, _Prompt]]:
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

    def _follows_a_twin(self, sequence: _Prompt, step: Step) -> bool:
        """A request's other choices wait for the first, and then share the pages that it leaves in the prefix cache."""
        if self._pages.is_bidirectional:
            return False
        own, holders = sequence.manifest, [*(run.holder for run in step.runs[-1:]), *self._offloader.loader]
        ahead = (self._sequences[holder] for holder in holders if holder.request == own.holder.request)
        return any(
            one.manifest.prompt_digest == own.prompt_digest and not one.assignment.request.choice for one in ahead
        )

    def _begin(self, sequence: _Prompt, step: Step) -> PagedContext | None:
        if self._follows_a_twin(sequence, step):
            return None
        # Cached tokens give no logits, so the last token is always computed, and so is all of a prompt that is scored.
        most_cached = 0 if sequence.scoring else len(sequence.context) - 1
        paged = self._pages.begin(sequence.assignment, most_cached=most_cached, on_full=self._recomputer.give_way)
        if not paged:
            self._short_of_pages = True
            return None
        sequence.paged, self._started[paged.holder] = paged, sequence
        if sequence.assignment.request.is_watched:
            self._recomputer.remember_pages(paged.holder, paged.tables)
        if paged.holder not in self._offloader.loader:
            self._report(Progress(paged.holder, State.PREFILLING, paged.cached))
        return paged

    def _departures(self, sequence: _Prompt, tables: PageTables, computed: int) -> list[Departure]:
        transfer, manifest, departures = sequence.assignment.transfer, sequence.manifest, []
        for index, unsent in enumerate(sequence.unsent):
            pool = self._pools[index]
            for position in unsent[: self._most_sent]:
                if position + (slots := min(pool.group.slots, manifest.tokens - position)) > computed:
                    break
                ref = tables[index][pool.group.index_of(position)]
                self._resources.access.check_source(pool, manifest.holder, manifest.tenant, ref)
                departures.append(Departure(transfer, manifest, index, ref, position, slots))
        return departures

    def _fail(self, failure: Failure | Preempted) -> None:
        self._drop(failure.holder, donate=False)
        self._report(failure)

    def _drop(self, holder: Holder, *, donate: bool) -> None:
        if sequence := self._sequences.pop(holder, None):
            self._fairness.dequeue(sequence.manifest.tenant, holder)
        self._started.pop(holder, None)
        self._offloader.loader.cancel(holder)
        self._pages.end(holder, donate=donate)
