"""The models that draft tokens.

A draft's KV is tenant data, so it lies in the sequence's own pages, and only in slots that the step may write.
The guards, scrubbing, transfer and the log therefore cover it without knowing of it.
"""

from collections.abc import Mapping, Sequence
from typing import SupportsBytes

import torch
from torch import Tensor

from tenure.engine.api import Holder
from tenure.engine.execution.sampling import draw
from tenure.engine.execution.step import Run, RunResult
from tenure.kernels.interface import Kernels, Pages, Program, Span


class Drafter:
    """A low-bit copy of the model. It reads the model's own KV, and the model then writes over the draft's."""

    def __init__(self, program: Program, kernels: Kernels, kv: Tensor, vocabulary: int) -> None:
        self._program, self._kernels, self._kv, self._vocabulary = program, kernels, kv, vocabulary

    def extended(self, runs: Sequence[Run], spans: Sequence[Span]) -> list[Span]:
        """The spans with their drafts. A draft is sampled with the model's own random number, so they often agree."""
        tokens = [list(run.tokens) for run in runs]
        for depth in range(max(run.by_model for run in runs)):
            rows = [
                (row, run, run.sample_for) for row, run in enumerate(runs) if run.by_model > depth and run.sample_for
            ]
            self._before_drafting([run for _, run, _ in rows], depth)
            step = [Span(tokens[row][-1:], run.start + depth, spans[row].pages, 1) for row, run, _ in rows]
            logits = self._program.run(step, self._kv)[:, : self._vocabulary]
            drafts = self._kernels.sample(logits, [draw(request, run.start + depth + 1) for _, run, request in rows])
            for (row, _, _), token in zip(rows, drafts, strict=True):
                tokens[row].append(token or 0)  # None means that the draft's logits were not finite
        return [span._replace(tokens=own) for span, own in zip(spans, tokens, strict=True)]

    def follow(self, runs: Sequence[Run], spans: Sequence[Span], results: Mapping[Holder, RunResult]) -> None:
        """Called after each step of the model, drafted or not."""

    def _before_drafting(self, runs: Sequence[Run], depth: int) -> None:
        pass


class DraftModel(Drafter):
    """A smaller model with the same tokenizer. It has KV of its own, so it must see every token that is kept."""

    def follow(self, runs: Sequence[Run], spans: Sequence[Span], results: Mapping[Holder, RunResult]) -> None:
        unseen = [
            Span(span.tokens[run.by_model : _kept(run, results)], run.start + run.by_model, span.pages, 0)
            for run, span in zip(runs, spans, strict=True)
            if run.by_model < _kept(run, results)
        ]
        if unseen:
            self._program.run(unseen, self._kv)


class NextTokenLayer(Drafter):
    """A checkpoint's own extra layer (MTP). It takes a token together with the model's hidden state for the one before.

    Its KV for that pair lies in the token's slot, so a page depends on no later token, and can be shared as a prefix.
    Where the earlier hidden state is gone, as after a cache hit, zeros stand in. That can only make a draft miss.
    """

    def __init__(
        self, program: Program, kernels: Kernels, kv: Tensor, vocabulary: int, *, model_hidden: Tensor, hidden: Tensor
    ) -> None:
        """`hidden` is the layer's input and output, and `model_hidden` is the model's output. A row is a token."""
        super().__init__(program, kernels, kv, vocabulary)
        self._model_hidden, self._hidden = model_hidden, hidden
        self._drafting: list[Holder] = []

    def follow(self, runs: Sequence[Run], spans: Sequence[Span], results: Mapping[Holder, RunResult]) -> None:
        inputs, kept_spans, first = list[Tensor](), [], 0
        for run, span in zip(runs, spans, strict=True):
            kept = _kept(run, results)
            inputs += self._earlier(run), self._model_hidden[first : first + kept - 1]
            kept_spans.append(Span(span.tokens[:kept], run.start, span.pages, 0))
            if run.memo:
                run.memo.hidden = self._model_hidden[first + kept - 1 : first + kept].clone()
            first += len(span.tokens)
        self._put(inputs)
        self._program.run(kept_spans, self._kv)

    def _before_drafting(self, runs: Sequence[Run], depth: int) -> None:
        rows = {holder: self._hidden[row : row + 1] for row, holder in enumerate(self._drafting)}
        self._put([rows[run.holder] if depth else self._earlier(run) for run in runs])
        self._drafting = [run.holder for run in runs]

    def _earlier(self, run: Run) -> Tensor:
        known: Tensor | None = run.memo.hidden if run.memo else None
        return torch.zeros_like(self._hidden[:1]) if known is None else known

    def _put(self, rows: Sequence[Tensor]) -> None:
        joined = torch.cat(list(rows))
        self._hidden[: len(joined)] = joined


class PairedMemory:
    """A pool whose every page has two parts: the model's KV, and then the draft's."""

    def __init__(self, model: Pages, draft: Pages, model_token_bytes: int) -> None:
        self.pages, self.page_size = min(model.pages, draft.pages), model.page_size
        self.parts, self._model_token_bytes = (model, draft), model_token_bytes

    def gather(self, page: int, slots: int) -> bytes:
        return b"".join(bytes(part.gather(page, slots)) for part in self.parts)

    def scatter(self, page: int, slots: int, payload: SupportsBytes) -> None:
        (model, draft), both, edge = self.parts, bytes(payload), slots * self._model_token_bytes
        model.scatter(page, slots, both[:edge])
        draft.scatter(page, slots, both[edge:])

    def zero(self, page: int) -> None:
        for part in self.parts:
            part.zero(page)

    def finish(self) -> None:
        for part in self.parts:
            part.finish()


def _kept(run: Run, results: Mapping[Holder, RunResult]) -> int:
    """How many of the run's tokens stand."""
    samples = results.get(run.holder)
    return len(samples) if run.tentative and isinstance(samples, list) else run.end - run.start - run.tentative
