"""A prefill worker's side of rechecks: it computes a prompt and its output in one prefill, and samples each position.

It uses no cached page, leaves none in the cache, and sends nothing to a decode worker. It has the lowest priority: its
steps are brief, it gives its pages up to any request that needs them, and it is slow while there is other work.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from tenure.engine.api import Failure, Holder, Preempted
from tenure.engine.execution.step import Memo, Run, Step, StepResult
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.admission import Assignment
from tenure.engine.kv.tables import PageTables
from tenure.engine.protocol.messages import Recomputed, Report, Score, score_of
from tenure.engine.scheduling.chunks import LOGITS_COST, ChunkBudget
from tenure.engine.scheduling.prefill_pages import PagedContext, PrefillPages

# The seconds between two steps of a recheck. With no steps at all under load, a fault that needs load would go unseen.
_PAUSE_BESIDE_DECODING, _PAUSE_BESIDE_PROMPTS = 1, 3
_REMEMBERED_SEQUENCES = 1024


@dataclass
class _Recheck:
    assignment: Assignment
    context: tuple[int, ...]
    paged: PagedContext | None = None
    scores: list[Score] = field(default_factory=list)
    memo: Memo = field(default_factory=Memo)


class Recomputer:
    def __init__(
        self, pages: PrefillPages, chunk: ChunkBudget, is_idle: Callable[[], bool], report: Callable[[Report], None]
    ) -> None:
        """`is_idle` says whether no request would have to wait for a step of this worker."""
        self._pages = pages
        self._chunk = chunk
        self._is_idle = is_idle
        self._report = report
        self._rechecks: dict[Holder, _Recheck] = {}  # only the first one runs
        self._first_pages = OrderedDict[tuple[int, int], list[set[int]]]()  # of watched sequences, by cache group
        self._paused = 0  # the ticks since the last step

    def add(self, assignment: Assignment) -> None:
        self._rechecks[assignment.holder] = _Recheck(assignment, assignment.context)

    def remember_pages(self, holder: Holder, tables: PageTables) -> None:
        """A recheck keeps away from these pages, since bad memory would give it the same wrong answer."""
        for pages, table in zip(self._first_pages.setdefault(holder[:2], [set() for _ in tables]), tables, strict=True):
            pages.update(ref.page for ref in table.pages)
        if len(self._first_pages) > _REMEMBERED_SEQUENCES:
            self._first_pages.popitem(last=False)

    def tick(self) -> None:
        self._paused += 1

    def plan(self, step: Step, *, prompts_wait: bool) -> None:
        pause = _PAUSE_BESIDE_PROMPTS if prompts_wait else 0 if self._is_idle() else _PAUSE_BESIDE_DECODING
        if self._paused < pause or not (recheck := next(iter(self._rechecks.values()), None)):
            return
        avoid = self._first_pages.get(recheck.assignment.holder[:2], ())
        paged = recheck.paged = recheck.paged or self._pages.begin(recheck.assignment, most_cached=None, avoid=avoid)
        if paged and (room := self._pages.prepare(paged)):
            self._paused = 0
            try:
                self._pages.add_run(paged, self._next_run(recheck, paged, room), step)
            except GuardTripped as error:
                self._end(error.failure(paged.holder))

    def apply(self, run: Run, result: StepResult) -> None:
        if failure := result.errors.get(run.holder):
            self._end(failure)
            return
        recheck, samples = self._rechecks[run.holder], result.samples.get(run.holder, [])
        self._pages.ran(run)
        found = [*(samples[0].prompt if run.score_for else ()), *(samples if run.sample_for else ())]
        recheck.scores += map(score_of, found)
        has_diverged = run.sample_for and len(samples) <= run.resampled
        if has_diverged or run.end == len(recheck.context):
            self._end(Recomputed(run.holder, tuple(recheck.scores)))

    def give_way(self) -> None:
        for holder in [holder for holder, recheck in self._rechecks.items() if recheck.paged]:
            self._end(Preempted(holder))

    def drop(self, holder: Holder) -> None:
        self._rechecks.pop(holder, None)
        self._pages.end(holder, donate=False)

    def _end(self, report: Recomputed | Preempted | Failure) -> None:
        self.drop(report.holder)
        self._report(report)

    def _next_run(self, recheck: _Recheck, paged: PagedContext, room: int) -> Run:
        assignment, request, start = recheck.assignment, recheck.assignment.request, paged.computed
        last_of_prompt = len(request.prompt) - 1
        scoring = request.sampling.score_prompt and start < last_of_prompt
        count = self._chunk.brief_tokens / self._chunk.cost(start, scored=scoring)
        if not scoring and start + count > last_of_prompt:  # each position from there on has logits to compute
            plain = max(0, last_of_prompt - start)
            count = plain + (count - plain) / (1 + LOGITS_COST)
        tokens = recheck.context[start : start + self._pages.next_chunk(room, count)]
        first_sampled = max(start, last_of_prompt)
        sampled = start + len(tokens) - first_sampled
        place = assignment.holder, request.tenant, paged.tables, start, tokens
        output = assignment.generated[: first_sampled - last_of_prompt]
        wants = request if sampled > 0 else None, output, request if scoring else None
        return Run(*place, *wants, recheck.memo, resampled=max(0, sampled - 1))
