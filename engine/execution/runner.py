"""Runs the model on one pool: drafts if it is asked to, computes the logits, and samples."""

import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from tenure.engine.api import Holder, Sample
from tenure.engine.execution.drafters import Drafter
from tenure.engine.execution.logits_processors import Wanted
from tenure.engine.execution.sampling import not_finite, sample, with_logprobs
from tenure.engine.execution.step import Memo, Run, RunResult
from tenure.engine.guards.admission import Admitted
from tenure.engine.kv.tables import PageTable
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
    ) -> None:
        self._program = program
        self._kernels = kernels
        self._pools = pools  # of the model's own cache groups
        self._vocabulary = vocabulary
        self._drafter = drafter
        self.on_launch: Callable[[], None] = lambda: None

    def run(self, runs: Sequence[Run]) -> dict[Holder, RunResult]:
        spans = [Span(run.tokens, run.start, _pages(run), _outputs(run)) for run in runs]
        if self._drafter and any(run.by_model for run in runs):
            spans = self._drafter.extended(runs, spans)
        logits = self._program.run(spans, self._pools)
        self.on_launch()
        if logits.shape[1] > self._vocabulary:  # the rest of the table is padding
            logits = logits[:, : self._vocabulary]

        ends = list(itertools.accumulate(span.outputs for span in spans))
        wanted = [
            Wanted(run, run.sample_for, end - 1 - run.guesses, span.tokens[len(span.tokens) - run.guesses :])
            for run, span, end in zip(runs, spans, ends, strict=True)
            if run.sample_for
        ]
        results = sample(self._kernels, logits, wanted)
        for run, end in zip(runs, ends, strict=True):
            if run.score_for and isinstance(samples := results.get(run.holder, [Sample(0)]), list):
                rows = logits[end - len(run.tokens) : end]
                scored = samples[0]._replace(prompt=_scores(self._kernels, run, run.score_for, rows))
                results[run.holder] = [scored, *samples[1:]] if rows.isfinite().all() else not_finite(run)
        if self._drafter:
            self._drafter.follow(runs, spans, results)
        return results


def _pages(run: Run) -> list[PageList]:
    """Exactly the tables that G4 has checked. They are immutable, so the same object still has the same pages."""
    memo = run.memo or Memo()
    if memo.tables is not run.tables:
        known = itertools.zip_longest(run.tables, memo.tables, memo.pages)
        memo.tables, memo.pages = run.tables, [_listed(*each) for each in known]
    pages: list[PageList] = memo.pages
    return pages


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
