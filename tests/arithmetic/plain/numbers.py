"""The section "Numbers"."""

import numpy as np

hexadecimal = float.fromhex


def f32(x):
    return np.asarray(x, np.float32)


def f64(x):
    return np.asarray(x, np.float64)


def fma(a, b, c):
    """The product is exact in float64. If the sum is not, it is rounded to an odd last bit, which is never a tie."""
    product, c = f64(f32(a)) * f64(f32(b)), f64(f32(c))
    rounded = product + c
    part = rounded - product
    lost = (product - (rounded - part)) + (c - part)  # Knuth's two-sum
    too_far, is_inexact = lost * rounded < 0, abs(lost) > 0
    return f32(((rounded.view(np.int64) - too_far) | is_inexact).view(np.float64))


def bf16(x):
    fraction, exponent = np.frexp(x)
    rounded = np.ldexp(np.rint(fraction * 256), exponent - 8)
    return f32(np.where(abs(x) < 2**-55, 0, np.where(abs(x) >= 2**62, np.nan, rounded)))


def narrow(x, dtype):
    return bf16(x) if dtype == "bfloat16" else x


def best(x):
    """The indices of the last axis, best first."""
    return np.argsort(-np.where(np.isnan(x), np.inf, x), kind="stable")


def added(sums, x, add=np.add):
    """The 16 running sums, after they have taken in x."""
    sums = sums.copy()
    for start in range(0, x.shape[-1], 16):
        part = x[..., start : start + 16]
        sums[..., : part.shape[-1]] = add(part, sums[..., : part.shape[-1]])
    return sums


def total(x, add=np.add):
    """Over the last axis, which is kept."""
    s = added(f32(np.zeros((*x.shape[:-1], 16))), x, add)
    for h in (8, 4, 2, 1):
        s = s[..., :h] + s[..., h : 2 * h]
    return s


def dot(w, x, dtype):
    """Over the last axis. The others are broadcast."""
    s = f32(0)
    for k in sorted(range(w.shape[-1]), key=lambda k: k ^ 1 if dtype == "bfloat16" else k):
        s = fma(w[..., k], x[..., k], s)
    return s


def exp(x):
    n = fma(x, hexadecimal("0x1.715476p0"), 12583039) - 12583039
    r = fma(n, hexadecimal("0x1.bd0106p-13"), fma(n, hexadecimal("-0x1.63p-1"), x))
    p = hexadecimal("0x1.0fa83p-7")
    for c in ("0x1.573a58p-5", "0x1.555a6ap-3", "0x1.fffdc6p-2", "0x1.fffff6p-1", "1"):
        p = fma(p, r, hexadecimal(c))
    return np.where(x < -38, 0, np.ldexp(p, n.astype(np.int32)))


def gate(x, y):
    e = exp(-abs(x))
    return y * np.where(x > 0, 1, e) / (1 + e)
