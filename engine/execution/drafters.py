"""The models that draft tokens.

A draft's KV is tenant data, so it lies in cache groups of its own after the model's, and only in slots that the step
may write. The guards, scrubbing, transfer and the log therefore cover it without knowing of it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tenure.engine.api import Holder
from tenure.engine.execution.sampling import draw
from tenure.engine.execution.step import Run, RunResult
from tenure.kernels.interface import Kernels, Program, Span


@dataclass(eq=False)
class Drafter:
    """A low-bit copy of the model. It reads the model's own KV, and the model then writes over the draft's.

    Drafting changes no state. So with states, each of its steps runs all the drafts so far again, as tentative tokens.
    """

    program: Program
    kernels: Kernels
    pools: Sequence[Tensor]  # of the last cache groups
    vocabulary: int
    has_states: bool

    def extended(self, runs: Sequence[Run], spans: Sequence[Span]) -> list[Span]:
        """The spans with their drafts. A draft is sampled with the model's own random number, so they often agree."""
        tokens = [list(run.tokens) for run in runs]
        for depth in range(max(run.by_model for run in runs)):
            rows = [
                (row, run, run.sample_for) for row, run in enumerate(runs) if run.by_model > depth and run.sample_for
            ]
            self._before_drafting([run for _, run, _ in rows], depth)
            step = [self._drafting_span(spans[row], tokens[row]) for row, _, _ in rows]
            logits = self._run(step)[:, : self.vocabulary]
            drafts = self.kernels.sample(logits, [draw(request, run.start + depth + 1) for _, run, request in rows])
            for (row, _, _), token in zip(rows, drafts, strict=True):
                tokens[row].append(token or 0)  # None means that the draft's logits were not finite
        return [span._replace(tokens=own) for span, own in zip(spans, tokens, strict=True)]

    def follow(self, runs: Sequence[Run], spans: Sequence[Span], results: Mapping[Holder, RunResult]) -> None:
        """Called after each step of the model, drafted or not."""

    def _before_drafting(self, runs: Sequence[Run], depth: int) -> None:
        pass

    def _drafting_span(self, span: Span, tokens: Sequence[int]) -> Span:
        if self.has_states:
            return Span(tuple(tokens), span.start, span.tables, 1, tentative=len(tokens))
        return Span(tokens[-1:], span.start + len(tokens) - 1, span.tables, 1)

    def _run(self, spans: Sequence[Span]) -> Tensor:
        own = [span._replace(tables=span.tables[-len(self.pools) :]) for span in spans]
        return self.program.run(own, self.pools)


class DraftModel(Drafter):
    """A smaller model with the same tokenizer. It has KV of its own, so it must see every token that is kept."""

    def follow(self, runs: Sequence[Run], spans: Sequence[Span], results: Mapping[Holder, RunResult]) -> None:
        unseen = [
            Span(span.tokens[seen:kept], run.start + seen, span.tables, 0)
            for run, span in zip(runs, spans, strict=True)
            if (seen := 0 if self.has_states else run.by_model) < (kept := _kept(run, results))
        ]
        if unseen:
            self._run(unseen)


@dataclass(eq=False, kw_only=True)
class NextTokenLayer(Drafter):
    """A checkpoint's own extra layer (MTP). It takes a token together with the model's hidden state for the one before.

    Its KV for that pair lies in the token's slot, so a page depends on no later token, and can be shared as a prefix.
    Where the earlier hidden state is gone, as after a cache hit, zeros stand in. That can only make a draft miss.
    """

    model_hidden: Tensor  # the model's output, with a row for each token
    hidden: Tensor  # the layer's input and output, likewise
    _drafting: Sequence[Holder] = field(default=(), init=False)

    def follow(self, runs: Sequence[Run], spans: Sequence[Span], results: Mapping[Holder, RunResult]) -> None:
        inputs, kept_spans, first = list[Tensor](), [], 0
        for run, span in zip(runs, spans, strict=True):
            kept = _kept(run, results)
            inputs += self._earlier(run), self.model_hidden[first : first + kept - 1]
            kept_spans.append(Span(span.tokens[:kept], run.start, span.tables, 0))
            if run.memo:
                run.memo.hidden = self.model_hidden[first + kept - 1 : first + kept].clone()
            first += len(span.tokens)
        self._put(inputs)
        self._run(kept_spans)

    def _before_drafting(self, runs: Sequence[Run], depth: int) -> None:
        rows = {holder: self.hidden[row : row + 1] for row, holder in enumerate(self._drafting)}
        self._put([rows[run.holder] if depth else self._earlier(run) for run in runs])
        self._drafting = [run.holder for run in runs]

    def _earlier(self, run: Run) -> Tensor:
        known: Tensor | None = run.memo.hidden if run.memo else None
        return torch.zeros_like(self.hidden[:1]) if known is None else known

    def _put(self, rows: Sequence[Tensor]) -> None:
        joined = torch.cat(list(rows))
        self.hidden[: len(joined)] = joined


def _kept(run: Run, results: Mapping[Holder, RunResult]) -> int:
    """How many of the run's tokens stand."""
    return run.end - run.start - run.tentative + run.drafts_kept(results)
