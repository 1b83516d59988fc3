"""Samples from a step's logits, and checks drafts against what it samples.

Each position is sampled just as it would be in a step of its own, and a drafted token is kept only if it is the one
that was sampled. So the output and its log-probabilities are the same bits with speculation on or off.
"""

import hashlib
from collections.abc import Sequence

from torch import Tensor

from tenure.engine.api import Failure, Holder, Sample
from tenure.engine.execution.logits_processors import Wanted, process
from tenure.engine.execution.step import Run, RunResult
from tenure.engine.guards.admission import Admitted
from tenure.kernels.interface import Draw, Kernels


def sample(kernels: Kernels, logits: Tensor, wanted: Sequence[Wanted]) -> dict[Holder, RunResult]:
    """Each round samples one more position of every run whose drafts have been right so far."""
    samples = _sample_once(kernels, logits, wanted, 0) if wanted else []
    results: dict[Holder, RunResult] = {
        one.run.holder: first if isinstance(first, Failure) else [first]
        for one, first in zip(wanted, samples, strict=True)
    }
    kept = 0
    while wanted := [
        one for one, last in zip(wanted, samples, strict=True) if one.drafted and _is_kept(one, kept, last)
    ]:
        kept += 1
        samples = _sample_once(kernels, logits, wanted, kept)
        for one, result in zip(wanted, samples, strict=True):
            # After a kept draft a failure waits for the next step, since the sequence may end before it.
            if isinstance(result, Sample) and isinstance(earlier := results[one.run.holder], list):
                earlier.append(result)
    return results


def _is_kept(one: Wanted, index: int, result: Sample | Failure) -> bool:
    return isinstance(result, Sample) and index < len(one.drafted) and result.token == one.drafted[index]


def _sample_once(kernels: Kernels, logits: Tensor, wanted: Sequence[Wanted], kept: int) -> list[Sample | Failure]:
    first, last = wanted[0].row + kept, wanted[-1].row + kept
    rows = logits  # The weights leave every cache cold, so even a needless slice costs a hundredth of a lone token.
    if len(wanted) < logits.shape[0]:
        rows = logits[first : last + 1] if last - first < len(wanted) else logits[[one.row + kept for one in wanted]]
    processed, stuck = process(kernels, rows, wanted, kept)
    draws = [draw(one.request, one.run.end - len(one.drafted) + kept) for one in wanted]
    samples: list[Sample | Failure] = []
    for (run, request, row, _), token in zip(wanted, kernels.sample(processed, draws), strict=True):
        if stuck and run.holder in stuck:
            samples.append(Failure(run.holder, "unsupported_schema", stuck[run.holder]))
        elif token is None:
            samples.append(not_finite(run))
        else:
            count = request.sampling.logprobs
            samples.append(Sample(token) if count is None else with_logprobs(kernels, logits[row + kept], token, count))
    return samples


def draw(request: Admitted, position: int) -> Draw:
    """Randomness is a function of seed, choice and position (G8), so there is no generator to mix up."""
    bits = hashlib.blake2b(f"{request.seed} {request.choice} {position}".encode(), digest_size=8).digest()
    sampling, uniform = request.sampling, (int.from_bytes(bits) >> 11) / 2**53
    return Draw(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, uniform)


def with_logprobs(kernels: Kernels, logits: Tensor, token: int, count: int) -> Sample:
    """The model's own probabilities, before penalties, temperature and filters."""
    return Sample(token, *kernels.logprobs(logits, token, count))


def not_finite(run: Run) -> Failure:
    return Failure(run.holder, "model_error", "the logits are not finite")
