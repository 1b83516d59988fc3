"""The section "Sampling", for one row of logits."""

import hashlib
import math
from collections import Counter

import numpy as np

from tests.arithmetic.plain.numbers import best, exp, f32, log, total


def penalised(logits, prompt, output, repetition_penalty=1, frequency_penalty=0, presence_penalty=0, logit_bias=()):
    logits, counts, penalty = logits.copy(), Counter(output), min(max(repetition_penalty, 1e-30), 1e30)
    for token in {*prompt, *output}:
        x = float(logits[token])
        x = x / penalty if x > 0 else x * penalty
        logits[token] = x - (frequency_penalty * counts[token] + presence_penalty) if counts[token] else x
    for token, bias in logit_bias:
        logits[token] = float(logits[token]) + bias
    return logits


def uniform(seed, choice, position):
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "big") >> 11) / 2**53


def token(logits, u, temperature=1, top_k=0, top_p=1, min_p=0):
    """None if the request fails."""
    if not np.isfinite(logits.max()):
        return None
    if temperature == 0:
        return int(best(logits)[0])
    t = f32(min(max(1 / temperature, 1e-30), 1e30))
    weights = np.floor(exp((logits - logits.max()) * t) * 2**30 + 0.5).astype(np.int64)
    if top_k:
        weights[logits < logits[best(logits)[:top_k][-1]]] = 0
    if top_p < 1:
        falling = np.sort(weights)[::-1]
        weights[weights < falling[np.argmax(falling.cumsum() >= top_p * weights.sum())]] = 0
    weights[weights < min_p * 2**30] = 0
    whole = int(weights.sum())
    return int(np.argmax(weights.cumsum() > min(math.floor(u * whole), whole - 1)))


def logprobs(logits, chosen, count):
    """The chosen token's, and the best tokens with theirs."""
    x = logits - logits.max()
    every = np.maximum(x - log(total(exp(x))), -9999)
    return float(every[chosen]), tuple((int(one), float(every[one])) for one in best(logits)[:count])
