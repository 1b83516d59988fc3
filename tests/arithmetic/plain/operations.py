"""The section "Operations". The first axis of an activation is the token."""

from typing import NamedTuple

import numpy as np

from tests.arithmetic.plain.integers import Integers
from tests.arithmetic.plain.numbers import added, best, dot, exp, f32, fma, gate, narrow, sigmoid, silu, softplus, total


def squares(x):
    return total(x, lambda x, s: fma(x, x, s))


def rms_norm(x, weight, epsilon):
    return x * (1 / np.sqrt(squares(x) / x.shape[-1] + epsilon)) * weight


def layer_norm(x, weight, epsilon, bias):
    return rms_norm(x - total(x) / x.shape[-1], weight, epsilon) + bias


class Reordered(NamedTuple):
    matrix: np.ndarray | Integers
    order: np.ndarray


class Adapted(NamedTuple):
    matrix: np.ndarray | Integers | Reordered
    a: np.ndarray
    b: np.ndarray

    @property
    def spread(self):
        return self.matrix.spread


def update(a, b, x, dtype):
    x, u = narrow(x, dtype)[..., None, :], 0
    turn = np.arange(x.shape[-1]) // (2 if dtype == "bfloat16" else 1) % 4
    s = [dot(a[..., turn == i], x[..., turn == i], dtype) for i in range(4)]
    low = narrow((s[0] + s[2]) + (s[1] + s[3]), dtype)
    for first in range(0, low.shape[-1], 16):
        u = u + dot(b[..., first : first + 16], low[..., None, first : first + 16], dtype)
    return u


def product(w, x, dtype):
    if isinstance(w, Adapted):
        return product(w.matrix, x, dtype) + update(w.a, w.b, x, dtype)
    if isinstance(w, Reordered):
        return product(w.matrix, x[..., w.order], dtype)
    x = narrow(x, dtype)
    return w.times(x) if isinstance(w, Integers) else dot(w, x[..., None, :], dtype)


def gated_product(gate_matrix, up_matrix, x, dtype, f=silu):
    return f(product(gate_matrix, x, dtype)) * product(up_matrix, x, dtype)


def clamped_gating(g, u, limit, alpha):
    g, u = np.minimum(g, limit), np.clip(u, -limit, limit)
    return gate(g * alpha, g) * (u + 1)


def convolution(x, weight, bias):
    """The weight is [channels, 1, taps]. Before the first token there are zeros."""
    s, taps = bias, weight.shape[-1]
    padded = np.pad(x, ((taps - 1, 0), (0, 0)))
    for tap in range(taps):
        s = s + weight[:, 0, tap] * padded[tap : tap + len(x)]
    return s


def scan(queries, keys, values, a, dt_bias, rates, *, b=None, scale=1, skip=0, limits=(0, np.inf)):
    """Queries, keys and values are [tokens, heads, size]. With b it is the gated delta rule, and otherwise Mamba-2."""
    if b is not None:
        queries, keys = (x * (1 / np.sqrt(squares(x) + 1e-6)) for x in (queries, keys))
    queries, keys = (x.repeat(values.shape[1] // x.shape[1], 1)[:, :, None] for x in (queries * scale, keys))
    steps = np.clip(softplus(a + dt_bias), *f32(limits))
    decays = exp(-rates * steps)[..., None]
    state, results = f32(np.zeros((*values.shape[1:], keys.shape[-1]))), []  # [heads, value size, key size]
    for token, (query, key, value, decay) in enumerate(zip(queries, keys, values, decays, strict=True)):
        if b is None:
            change = value * steps[token, :, None]
        else:
            change = (value - dot(key, state, "float32") * decay) * sigmoid(b[token, :, None])
        state = fma(key, change[..., None], state * decay[..., None])
        results.append(dot(query, state, "float32") + value * skip)
    return np.stack(results)


def rope(x, cos, sin, interleaved):
    """x is [tokens, heads, size]. Its first numbers are turned, and each stays in its place."""
    n, cos, sin, x = cos.shape[-1], cos[:, None], sin[:, None], x.copy()
    a, b = (x[..., 0 : 2 * n : 2], x[..., 1 : 2 * n : 2]) if interleaved else (x[..., :n], x[..., n : 2 * n])
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return x


def attention(queries, keys, values, seen, scale, dtype, sinks=None):
    """The queries are [tokens, heads, size], keys and values [tokens or 1, heads or 1, keys, size], and `seen` is
    [tokens, 1, keys].
    """
    scores = np.where(seen, product(keys, queries * scale, dtype), -np.inf)
    peak = f32(np.full((*queries.shape[:2], 1), -np.inf))
    o, sums = f32(0), f32(np.zeros((*queries.shape[:2], 16)))
    if sinks is not None:
        peak[..., 0], sums[..., 0] = sinks, 1
    for start in range(0, seen.shape[-1], 128):
        block = slice(start, start + 128)
        m = scores[..., block].max(-1, keepdims=True)
        shrink = np.where(m > peak, exp(peak - m), 1)
        o, sums, peak = o * shrink, sums * shrink, np.maximum(peak, m)
        weights = np.where(seen[..., block], exp(scores[..., block] - peak), 0)
        sums = added(sums, weights)
        o = o + product(np.where(seen[..., block, None], values[:, :, block], 0).swapaxes(-1, -2), weights, dtype)
    return o / total(sums)


def indexer(queries, weights, keys, count, dtype):
    """Each token's ascending list of positions. Where it has too few, the list goes on with positions after its own."""
    s = f32(0)
    for head in range(queries.shape[1]):
        s = fma(np.maximum(product(keys, queries[:, head], dtype), 0), weights[:, head, None], s)
    return np.sort(best(np.where(np.tri(len(keys), dtype=bool), s, -np.inf))[:, :count])


def routing(logits, bias, count, normalise, scale, groups, chosen_groups, epsilon):
    """Each token's experts, best first, and their weights. Without a bias the scores are exponentials."""
    if bias is None:
        scores, merits = exp(logits - logits.max(-1, keepdims=True)), logits
    else:
        scores = sigmoid(logits)
        merits = scores + bias
    order = best(merits)
    if groups > 1:
        grouped = merits.reshape(len(merits), groups, -1)
        ranked = np.take_along_axis(grouped, best(grouped), -1)
        kept = best(ranked[..., 0] + ranked[..., 1])[:, :chosen_groups]
        order = np.array([row[np.isin(row // grouped.shape[-1], own)] for row, own in zip(order, kept, strict=True)])
    chosen = order[:, :count]
    own = np.take_along_axis(scores, chosen, -1)
    d = sum(own.T)[:, None] + epsilon if normalise else total(scores) if bias is None else 1
    return chosen, own / d * scale


def experts(x, chosen, weights, network):
    """`network(expert, rows)` is one expert's result."""
    results = f32(np.zeros((*chosen.shape, x.shape[-1])))
    for expert in np.unique(chosen):
        tokens, places = np.nonzero(chosen == expert)
        results[tokens, places] = network(expert, x[tokens])
    s = f32(0)
    for place in range(chosen.shape[1]):
        s = fma(results[:, place], weights[:, place, None], s)
    return s
