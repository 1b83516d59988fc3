"""Penalties, biases and grammars.

Each is a function of the request and its output so far. So nothing belongs to a batch row (G8), and
a worker that has never seen a sequence, as after preemption, steers it just the same.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tenure.engine.api import Cursor, Grammar, Sampling
from tenure.engine.audit.facts import Holder
from tenure.engine.guards.admission import Admitted
from tenure.engine.step import Run

_LARGEST = 1e30


class Steering:
    def __init__(self) -> None:
        self._cursors: dict[Holder, tuple[Cursor, int]] = {}  # kept from step to step only to save time

    def apply(self, logits: Tensor, rows: Sequence[tuple[Run, Admitted]]) -> tuple[Tensor, dict[Holder, str]]:
        """Leaves `logits` as they are. Also returns why any sequence's grammar is stuck."""
        kept, self._cursors = self._cursors, {}
        if not any(_steers(request.sampling) for _, request in rows):
            return logits, {}
        steered, stuck = logits.clone(), {}
        for row, (run, request) in zip(steered, rows, strict=True):
            _penalise(row, request, run.generated)
            if biases := dict(request.sampling.logit_bias):
                row[list(biases)] += row.new_tensor(list(biases.values()))
            if grammar := request.sampling.grammar:
                if isinstance(mask := self._mask(run, grammar, kept.get(run.holder)), str):
                    stuck[run.holder] = mask
                else:
                    banned = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(row), bitorder="little") == 0
                    row.masked_fill_(torch.from_numpy(banned).to(row.device), -torch.inf)
        return steered, stuck

    def _mask(self, run: Run, grammar: Grammar, kept: tuple[Cursor, int] | None) -> bytes | str:
        cursor, consumed = kept or (grammar.start(), 0)
        cursor.advance(run.generated[consumed:])
        self._cursors[run.holder] = cursor, len(run.generated)
        return cursor.allowed()


def _steers(sampling: Sampling) -> bool:
    penalised = sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1
    return bool(penalised or sampling.logit_bias or sampling.grammar)


def _penalise(row: Tensor, request: Admitted, generated: Sequence[int]) -> None:
    """The repetition penalty counts the prompt, as in transformers. The other two count the output, as at OpenAI."""
    sampling = request.sampling
    if sampling.repetition_penalty != 1:
        seen = torch.from_numpy(np.unique([*request.prompt, *generated])).to(row.device)
        values, penalty = row[seen].double(), min(max(sampling.repetition_penalty, 1 / _LARGEST), _LARGEST)
        row[seen] = torch.where(values > 0, values / penalty, values * penalty).float()
    if generated and (sampling.frequency_penalty or sampling.presence_penalty):
        tokens, counts = (torch.from_numpy(part).to(row.device) for part in np.unique(generated, return_counts=True))
        row[tokens] -= sampling.frequency_penalty * counts + sampling.presence_penalty
