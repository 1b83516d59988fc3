"""Penalties and log-probabilities in torch, for the reference and for a GPU, whose logits stay on the device."""

from array import array

import numpy as np
import torch
from torch import Tensor

from tenure.kernels.interface import Logprobs, Penalties

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def penalise(logits: Tensor, penalties: Penalties) -> None:
    repetition, frequency, presence = penalties[:3]
    if penalties.seen:
        seen, counts = _tensor(penalties.seen, logits), _tensor(penalties.counts, logits)
        values = logits[seen].double()
        scaled = torch.where(values > 0, values / repetition, values * repetition)
        logits[seen] = torch.where(counts > 0, scaled - (frequency * counts.double() + presence), scaled).float()
    if penalties.biased:
        biased, biases = _tensor(penalties.biased, logits), _tensor(penalties.biases, logits)
        logits[biased] = (logits[biased].double() + biases).float()


def logprobs(logits: Tensor, token: int, count: int) -> Logprobs:
    values = logits.log_softmax(0).clamp_(min=_LOWEST_LOGPROB)
    best = logits.sort(descending=True, stable=True).indices[:count] if count else torch.arange(0)
    return Logprobs(float(values[token]), tuple(zip(best.tolist(), values[best].tolist(), strict=True)))


def _tensor(numbers: "array[int] | array[float]", beside: Tensor) -> Tensor:
    return torch.from_numpy(np.array(numbers)).to(beside.device)
