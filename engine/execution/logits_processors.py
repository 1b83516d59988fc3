"""Logits processors: penalties, biases and grammars.

Each is a function of the request and its output so far. So no state belongs to a batch row (G8), and a worker that has
never seen a sequence, as after preemption, gives it the same logits.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tenure.engine.api import Holder, Sampling
from tenure.engine.execution.step import Memo, Run
from tenure.engine.guards.admission import Admitted
from tenure.kernels.interface import Kernels, Penalties

_LARGEST = 1e30


class Wanted(NamedTuple):
    """A run to sample for."""

    run: Run
    request: Admitted
    row: int  # of the step's logits, for the position before the drafts
    drafted: Sequence[int]


def process(kernels: Kernels, logits: Tensor, wanted: Sequence[Wanted], kept: int) -> tuple[Tensor, dict[Holder, str]]:
    """Returns the processed logits, without changing `logits`, and the reason for each grammar that is stuck.

    Each row follows the first `kept` of its run's drafts. They have been sampled too, so no state is ever taken back.
    """
    active = [(index, one) for index, one in enumerate(wanted) if _has_processors(one.request.sampling)]
    processed, stuck = logits.clone() if active else logits, {}
    for index, (run, request, _, drafted) in active:
        memo = run.memo or Memo()
        state, memo.processors = memo.processors, None  # if it raises halfway, a retry must not go on from there
        # The state is ahead of the output only when a step is retried.
        if not state or state.consumed > run.output_length + kept:
            state = _ProcessorState(request)
        if problem := state.apply(kernels, processed[index], run, drafted[:kept]):
            stuck[run.holder] = problem
        memo.processors = state
    return processed, stuck


def _has_processors(sampling: Sampling) -> bool:
    return _penalises(sampling) or bool(sampling.logit_bias or sampling.grammar)


def _penalises(sampling: Sampling) -> bool:
    return bool(sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1)


class _ProcessorState:
    """One sequence's processor state. It is incremental: each token of the prompt and the output is read only once."""

    def __init__(self, request: Admitted) -> None:
        self._sampling = sampling = request.sampling
        self.consumed = 0  # how many output tokens have been read
        self._grammar = sampling.grammar.start() if sampling.grammar else None
        # The repetition penalty counts the prompt, as in transformers. The other two count the output, as at OpenAI.
        seen = array("q", dict.fromkeys(request.prompt) if sampling.repetition_penalty != 1 else ())
        biases = dict(sampling.logit_bias)
        self._penalties = Penalties(
            repetition=min(max(sampling.repetition_penalty, 1 / _LARGEST), _LARGEST),
            frequency=sampling.frequency_penalty,
            presence=sampling.presence_penalty,
            seen=seen,
            counts=array("q", [0]) * len(seen),
            biased=array("q", biases),
            biases=array("d", biases.values()),
        )
        self._places = {token: place for place, token in enumerate(seen)}

    def apply(self, kernels: Kernels, row: Tensor, run: Run, kept: Sequence[int]) -> str | None:
        """Changes the row of logits in place. Returns why the grammar cannot go on, if it cannot."""
        new = [*run.output_from(self.consumed), *kept[max(0, self.consumed - run.output_length) :]]
        self.consumed += len(new)
        if self._grammar:
            self._grammar.advance(new)
        if _penalises(self._sampling):
            self._count(new)
        if self._penalties.seen or self._penalties.biased:
            kernels.penalise(row, self._penalties)
        if self._grammar and (mask := self._grammar.allowed()) is not None:
            if isinstance(mask, str):
                return mask
            banned = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(row), bitorder="little") == 0
            row.masked_fill_(torch.from_numpy(banned).to(row.device), -torch.inf)
        return None

    def _count(self, tokens: Sequence[int]) -> None:
        seen, counts = self._penalties.seen, self._penalties.counts
        for token in tokens:
            if self._places.setdefault(token, len(seen)) == len(seen):
                seen.append(token)
                counts.append(0)
            counts[self._places[token]] += 1
