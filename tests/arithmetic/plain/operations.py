"""The section "Operations". The first axis of an activation is the token."""

import numpy as np

from tests.arithmetic.plain.integers import Integers
from tests.arithmetic.plain.numbers import added, best, dot, exp, f32, fma, gate, narrow, total


def rms_norm(x, weight, epsilon):
    q = total(x, lambda x, s: fma(x, x, s))
    return x * (1 / np.sqrt(q / x.shape[-1] + epsilon)) * weight


def layer_norm(x, weight, epsilon, bias):
    return rms_norm(x - total(x) / x.shape[-1], weight, epsilon) + bias


def product(w, x, dtype):
    x = narrow(x, dtype)
    return w.times(x) if isinstance(w, Integers) else dot(w, x[..., None, :], dtype)


def gated_product(gate_matrix, up_matrix, x, dtype):
    g = product(gate_matrix, x, dtype)
    return gate(g, g) * product(up_matrix, x, dtype)


def rope(x, cos, sin, interleaved):
    """x is [tokens, heads, size]. Its first numbers are turned, and each stays in its place."""
    n, cos, sin, x = cos.shape[-1], cos[:, None], sin[:, None], x.copy()
    a, b = (x[..., 0 : 2 * n : 2], x[..., 1 : 2 * n : 2]) if interleaved else (x[..., :n], x[..., n : 2 * n])
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return x


def attention(queries, keys, values, seen, scale, dtype):
    """The queries are [tokens, heads, size], keys and values [tokens or 1, heads or 1, keys, size], and `seen` is
    [tokens, 1, keys].
    """
    scores = np.where(seen, product(keys, queries * scale, dtype), -np.inf)
    peak = f32(np.full((*queries.shape[:2], 1), -np.inf))
    o, sums = f32(0), f32(np.zeros((*queries.shape[:2], 16)))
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


def routing(logits, bias, count, normalise, scale, groups, chosen_groups):
    """Each token's experts, best first, and their weights. Without a bias the scores are exponentials."""
    if bias is None:
        scores, merits = exp(logits - logits.max(-1, keepdims=True)), logits
    else:
        scores = gate(logits, 1)
        merits = scores + bias
    order = best(merits)
    if groups > 1:
        grouped = merits.reshape(len(merits), groups, -1)
        ranked = np.take_along_axis(grouped, best(grouped), -1)
        kept = best(ranked[..., 0] + ranked[..., 1])[:, :chosen_groups]
        order = np.array([row[np.isin(row // grouped.shape[-1], own)] for row, own in zip(order, kept, strict=True)])
    chosen = order[:, :count]
    own = np.take_along_axis(scores, chosen, -1)
    d = sum(own.T)[:, None] + 1e-20 if normalise else total(scores) if bias is None else 1
    return chosen, own / d * scale


def experts(x, chosen, weights, gates, ups, downs, dtype):
    results = f32(np.zeros((*chosen.shape, x.shape[-1])))
    for expert in np.unique(chosen):
        tokens, places = np.nonzero(chosen == expert)
        inner = gated_product(gates[expert], ups[expert], x[tokens], dtype)
        results[tokens, places] = product(downs[expert], inner, dtype)
    s = f32(0)
    for place in range(chosen.shape[1]):
        s = fma(results[:, place], weights[:, place, None], s)
    return s
