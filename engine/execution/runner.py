"""Runs the model on one pool: drafts if it is asked to, computes the logits, and samples."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor

from tenure.engine.api import Holder, Preempted, Sample
from tenure.engine.execution.culprits import Results, blame, failing_only_culprits
from tenure.engine.execution.drafters import Drafter
from tenure.engine.execution.logits_processors import Wanted
from tenure.engine.execution.sampling import not_finite, sample, with_logprobs
from tenure.engine.execution.step import Memo, Run
from tenure.engine.guards.admission import Admitted
from tenure.engine.kv.tables import PageTable
from tenure.engine.ranks.group import GroupFailed
from tenure.kernels.interface import Kernels, Program, Span
from tenure.kernels.page_list import PageList


class ModelRunner:
    def __init__(
        self,
        program: Program,
        kernels: Kernels,
        pools: Sequence[Tensor],
        vocabulary: int,
        drafter: Drafter | None = None,
        *,
        has_states: bool,
        adapters: Tensor | None = None,
    ) -> None:
        self._program = program
        self._kernels = kernels
        self._pools = pools  # of the model's own cache groups
        self._adapters = adapters  # their pool
        self._vocabulary = vocabulary
        self._drafter = drafter
        self._has_states = has_states
        self._may_repeat = not (has_states or (drafter and drafter.has_states))
        self.on_launch: Callable[[], None] = lambda: None

    def run(self, runs: Sequence[Run]) -> Results:
        spans = [Span(run.tokens, run.start, _pages(run), _outputs(run), run.tentative, _adapter(run)) for run in runs]
        if self._drafter and any(run.by_model for run in runs):
            spans = self._drafter.extended(runs, spans)
        try:
            return self._step(runs, spans)
        except Exception as error:
            if self._may_repeat or len(runs) == 1 or isinstance(error, GroupFailed):
                raise
            return self._abandon(runs, spans, error)

    def _step(self, runs: Sequence[Run], spans: Sequence[Span]) -> Results:
        """States change in place, so if sampling raises, only the sampling is repeated."""
        logits = self._program.run(spans, self._pools, self._adapters)
        self.on_launch()
        if logits.shape[1] > self._vocabulary:  # the rest of the table is padding
            logits = logits[:, : self._vocabulary]
        ends = itertools.accumulate(span.outputs for span in spans)
        places = {run.holder: (span, end) for run, span, end in zip(runs, spans, ends, strict=True)}
        results = failing_only_culprits(partial(self._sample, logits, places), runs)
        if self._has_states and any(kept := [run.drafts_kept(results) for run in runs]):
            self._program.settle(spans, kept, self._pools)
        if self._drafter:
            self._drafter.follow(runs, spans, results)
        return results

    def _sample(self, logits: Tensor, places: Mapping[Holder, tuple[Span, int]], runs: Sequence[Run]) -> Results:
        """`places` has each run's span, and the end of its rows in `logits`."""
        wanted = [
            Wanted(run, run.sample_for, end - 1 - run.guesses, span.tokens[len(span.tokens) - run.guesses :])
            for run in runs
            if run.sample_for
            for span, end in [places[run.holder]]
        ]
        results = sample(self._kernels, logits, wanted)
        for run in runs:
            if run.score_for and isinstance(samples := results.get(run.holder, [Sample(0)]), list):
                _, end = places[run.holder]
                rows = logits[end - len(run.tokens) : end]
                scored = samples[0]._replace(prompt=_scores(self._kernels, run, run.score_for, rows))
                results[run.holder] = [scored, *samples[1:]] if rows.isfinite().all() else not_finite(run)
        return results

    def _abandon(self, runs: Sequence[Run], spans: Sequence[Span], error: Exception) -> Results:
        """A program has stopped halfway, and no state can be trusted. Those runs fail that raise alone too.

        The others are preempted, so it does no harm that their states take in the same tokens again. If none raises
        alone, the longest is blamed once it has been tried before, or the same step could raise for ever.
        """
        span_of = {run.holder: span for run, span in zip(runs, spans, strict=True)}

        def probe(own: Sequence[Run]) -> Results:
            self._program.run([span_of[run.holder] for run in own], self._pools, self._adapters)
            return {}

        failures = {holder: failure for run in runs for holder, failure in failing_only_culprits(probe, [run]).items()}
        if not failures:
            longest = max(runs, key=lambda run: run.end - run.start)
            failure = blame(longest, error)
            failures = {longest.holder: failure} if longest.holder.attempt else {}
        return {run.holder: failures.get(run.holder) or Preempted(run.holder) for run in runs}


def _pages(run: Run) -> list[PageList]:
    """Exactly the tables that G4 has checked. They are immutable, so the same object still has the same pages."""
    memo = run.memo or Memo()
    if memo.tables is not run.tables:
        known = itertools.zip_longest(run.tables, memo.tables, memo.pages)
        memo.tables, memo.pages = run.tables, [_listed(*each) for each in known]
    pages: list[PageList] = memo.pages
    return pages


def _adapter(run: Run) -> Sequence[int]:
    return [ref.page for ref in run.adapter_pages] if run.adapter_pages else ()


def _listed(table: PageTable, earlier: PageTable | None, listed: PageList | None) -> PageList:
    if earlier is None or listed is None or table.first != earlier.first or not table.continues(earlier):
        listed = PageList(first=table.first)
    listed.extend(ref.page for ref in table.pages[len(listed) :])
    return listed


def _outputs(run: Run) -> int:
    return len(run.tokens) if run.score_for else 1 + run.guesses if run.sample_for else 0


def _scores(kernels: Kernels, run: Run, request: Admitted, rows: Tensor) -> tuple[Sample, ...]:
    """Each row predicts the prompt's next token."""
    following, count = request.prompt[run.start + 1 : run.end + 1], request.sampling.logprobs or 0
    return tuple(with_logprobs(kernels, row, token, count) for row, token in zip(rows, following, strict=False))
