"""Runs the model on one pool, and samples from its logits."""

import hashlib
from collections.abc import Sequence

from torch import Tensor

from tenure.engine.api import Sample
from tenure.engine.audit.facts import Holder
from tenure.engine.guards.admission import Admitted
from tenure.engine.step import Run
from tenure.kernels.interface import Draw, Kernels, Program, Span

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class ModelRunner:
    def __init__(self, program: Program, kernels: Kernels, kv: Tensor, vocabulary: int) -> None:
        self._program = program
        self._kernels = kernels
        self._kv = kv
        self._vocabulary = vocabulary

    def run(self, runs: Sequence[Run]) -> dict[Holder, Sample]:
        spans = [Span(r.tokens, r.start, [ref.page for ref in r.table], int(bool(r.sample_for))) for r in runs]
        logits = self._program.run(spans, self._kv)[:, : self._vocabulary]  # past that, the table is padding
        wanted = [(run, run.sample_for) for run in runs if run.sample_for]
        if not wanted:
            return {}
        tokens = self._kernels.sample(logits, [_draw(request, run.holder.sequence, run.end) for run, request in wanted])

        samples = {}
        for row, ((run, request), token) in enumerate(zip(wanted, tokens, strict=True)):
            if token is not None:
                count = request.sampling.logprobs
                samples[run.holder] = Sample(token) if count is None else _with_logprobs(logits[row], token, count)
        return samples


def _draw(request: Admitted, choice: int, position: int) -> Draw:
    """Randomness is a function of seed, choice and position (G8), so there is no generator to mix up."""
    bits = hashlib.blake2b(f"{request.seed} {choice} {position}".encode(), digest_size=8).digest()
    sampling = request.sampling
    return Draw(
        sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, (int.from_bytes(bits) >> 11) / 2**53
    )


def _with_logprobs(logits: Tensor, token: int, count: int) -> Sample:
    """The model's own probabilities, before temperature and filters."""
    logprobs = logits.log_softmax(0).clamp_(min=_LOWEST_LOGPROB)
    best = logprobs.topk(min(count, len(logprobs)))
    return Sample(token, float(logprobs[token]), tuple(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
