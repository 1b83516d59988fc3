"""The section "From config.json", and a scan's rates. `rope` is the file's `rope_parameters`."""

import math
from decimal import Context, Decimal

import numpy as np

from tests.arithmetic.plain.numbers import f32, f64, hexadecimal

DIGITS = Context(prec=50)


def ln(x):
    return float(DIGITS.ln(Decimal(x)))


def sqrt(x):
    return float(DIGITS.sqrt(Decimal(x)))


def rates(a_log):
    return f32([float(DIGITS.exp(Decimal(x))) for x in a_log.tolist()])


def gain(rope, m):
    return 1 if rope["rope_type"] == "default" else 1 + 0.1 * m * ln(max(rope["factor"], 1))


def magnitude(rope):
    if rope["rope_type"] != "yarn":
        return 1
    if "attention_factor" in rope:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope, rope["mscale"]) / gain(rope, rope["mscale_all_dim"])
    return gain(rope, 1)


def frequencies(rope, n):
    theta, original, i = rope["rope_theta"], rope.get("original_max_position_embeddings"), np.arange(n)
    powers = [float(DIGITS.power(Decimal(theta), Decimal(exponent))) for exponent in f32(i / n).tolist()]
    f = f64(f32(1 / f64(f32(powers))))
    s = rope["rope_type"] in ("linear", "proportional")
    if rope["rope_type"] == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        s = (high - f * original / math.tau) / (high - low or 0.001)
    if rope["rope_type"] == "yarn":
        betas = rope.get("beta_fast", 32), rope.get("beta_slow", 1)
        first, last = (n * ln(original / (beta * math.tau)) / ln(theta) for beta in betas)
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * n - 1)
        s = (i - first) / (last - first or 0.001)
    s = np.clip(f64(s), 0, 1)
    if rope["rope_type"] == "proportional":
        f[int(2 * n * rope["partial_rotary_factor"]) // 2 :] = 0
    return f32(f * (1 - s) + f / rope.get("factor", 1) * s)


def query_scales(rope, positions):
    periods = positions // rope["original_max_position_embeddings"]
    return f32([1 + rope["llama_4_scaling_beta"] * ln(1 + count) for count in periods.tolist()])


def rotations(rope, n, positions):
    """The cosines and the sines, each [positions, n]."""
    a = f64(f32(f64(positions)[:, None] * f64(frequencies(rope, n))))
    q = np.rint(a * hexadecimal("0x1.45f306dc9c883p-1"))
    r = a - q * hexadecimal("0x1.921fb6p0") + q * hexadecimal("0x1.777a5cf72cecep-25")
    cos, sin = _series(r, 11), r * _series(r, 12)
    quarters = (q % 4).astype(int)
    turned = np.choose(quarters, [cos, -sin, -cos, sin]), np.choose(quarters, [sin, cos, -sin, -cos])
    return [f32(one * magnitude(rope)) for one in turned]


def _series(r, highest):
    t = 1
    for k in range(highest, 0, -2):
        t = 1 - r * r / (k * (k + 1)) * t
    return t
