"""A prefill worker's side of rechecks: it computes a prompt and its output in one prefill, and samples each position.

It uses no cached page, leaves none in the cache, and sends nothing to a decode worker. It has the lowest priority: its
steps are brief, it gives its pages up to any request that needs them, and it is slow while there is other work.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from tenure.engine.api import Failure, Holder
from tenure.engine.execution.step import Memo, Run, StepResult
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.admission import Assignment
from tenure.engine.kv.prefix_cache import PrefixCache
from tenure.engine.kv.tables import PageTable
from tenure.engine.protocol.messages import Preempted, Recomputed, Report, Score
from tenure.engine.scheduling.chunks import LOGITS_COST, ChunkBudget
from tenure.engine.scheduling.resources import WorkerResources

# The seconds between two steps of a recheck. With no steps at all under load, a fault that needs load would go unseen.
_PAUSE_BESIDE_DECODING, _PAUSE_BESIDE_PROMPTS = 1, 3
_REMEMBERED_SEQUENCES = 1024


@dataclass
class _Recheck:
    assignment: Assignment
    context: tuple[int, ...]
    table: PageTable = ()
    computed: int = 0
    scores: list[Score] = field(default_factory=list)
    memo: Memo = field(default_factory=Memo)


class Recomputer:
    def __init__(
        self,
        resources: WorkerResources,
        cache: PrefixCache,
        chunk: ChunkBudget,
        is_idle: Callable[[], bool],
        report: Callable[[Report], None],
    ) -> None:
        """`is_idle` says whether no request would have to wait for a step of this worker."""
        self._resources = resources
        self._pool = resources.pool
        self._cache = cache
        self._chunk = chunk
        self._is_idle = is_idle
        self._report = report
        self._rechecks: dict[Holder, _Recheck] = {}  # only the first one runs
        self._first_pages = OrderedDict[tuple[int, int], frozenset[int]]()  # where watched sequences were computed
        self._paused = 0  # the ticks since the last step

    def add(self, assignment: Assignment) -> None:
        self._rechecks[assignment.holder] = _Recheck(assignment, assignment.context)

    def remember_pages(self, holder: Holder, table: PageTable) -> None:
        """A recheck keeps away from these pages, since bad memory would give it the same wrong answer."""
        self._first_pages[holder[:2]] = self._first_pages.get(holder[:2], frozenset()) | {ref.page for ref in table}
        if len(self._first_pages) > _REMEMBERED_SEQUENCES:
            self._first_pages.popitem(last=False)

    def tick(self) -> None:
        self._paused += 1

    def plan(self, *, prompts_wait: bool) -> Run | None:
        if not (recheck := next(iter(self._rechecks.values()), None)):
            return None
        pause = _PAUSE_BESIDE_PROMPTS if prompts_wait else 0 if self._is_idle() else _PAUSE_BESIDE_DECODING
        if self._paused < pause or not (recheck.table or self._provide_pages(recheck)):
            return None
        self._paused, run = 0, self._next_run(recheck)
        try:
            self._resources.access.check(self._pool, run)
        except GuardTripped as error:
            self._end(error.failure(run.holder))
            return None
        return run

    def apply(self, run: Run, result: StepResult) -> None:
        if failure := result.errors.get(run.holder):
            self._end(failure)
            return
        recheck, samples = self._rechecks[run.holder], result.samples.get(run.holder, [])
        self._pool.mark_written(run.table, run.start, run.end)
        recheck.computed = run.end
        found = [*(samples[0].prompt if run.score_for else ()), *(samples if run.sample_for else ())]
        recheck.scores += [(sample.token, sample.logprob) for sample in found]
        has_diverged = run.sample_for and len(samples) <= run.resampled
        if has_diverged or run.end == len(recheck.context):
            self._end(Recomputed(run.holder, tuple(recheck.scores)))

    def give_way(self) -> None:
        for holder in [holder for holder, recheck in self._rechecks.items() if recheck.table]:
            self._end(Preempted(holder))

    def drop(self, holder: Holder) -> None:
        if (recheck := self._rechecks.pop(holder, None)) and recheck.table:
            self._resources.scrubber.retire(self._pool.holding(holder))

    def _end(self, report: Recomputed | Preempted | Failure) -> None:
        self.drop(report.holder)
        self._report(report)

    def _provide_pages(self, recheck: _Recheck) -> bool:
        holder, pool = recheck.assignment.holder, self._pool
        needed, avoid = pool.pages_for(len(recheck.context)), self._first_pages.get(holder[:2], frozenset())
        if needed + len(avoid) > len(pool.pages):  # the pool has no room for it anywhere else
            avoid = frozenset()
        if (missing := needed - pool.free_outside(avoid)) > 0:
            if pool.soon_free == pool.free:
                self._cache.make_room(missing, keep=())
            return False
        recheck.table = pool.extend(holder, recheck.assignment.request.tenant, (), needed, avoid)
        return True

    def _next_run(self, recheck: _Recheck) -> Run:
        assignment, request, start = recheck.assignment, recheck.assignment.request, recheck.computed
        last_of_prompt = len(request.prompt) - 1
        scoring = request.sampling.score_prompt and start < last_of_prompt
        count = self._chunk.brief_tokens / self._chunk.cost(start, scored=scoring)
        if not scoring and start + count > last_of_prompt:  # each position from there on has logits to compute
            plain = max(0, last_of_prompt - start)
            count = plain + (count - plain) / (1 + LOGITS_COST)
        tokens = recheck.context[start : start + max(1, int(count))]
        first_sampled = max(start, last_of_prompt)
        sampled = start + len(tokens) - first_sampled
        place = assignment.holder, request.tenant, recheck.table, start, tokens
        output = assignment.generated[: first_sampled - last_of_prompt]
        wants = request if sampled > 0 else None, output, request if scoring else None
        return Run(*place, *wants, recheck.memo, resampled=max(0, sampled - 1))
