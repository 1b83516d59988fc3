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
    return f32(np.where(abs(x) < 2**-55, 0, np.where(abs(rounded) >= 2**62, np.nan, rounded)))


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
    t = x * hexadecimal("0x1.715476p0")
    n, p = np.rint(t), hexadecimal("0x1.5bba14p-10")
    for c in ("0x1.3cea88p-7", "0x1.c6b752p-5", "0x1.ebf9bcp-3", "0x1.62e42ap-1", "1"):
        p = p * (t - n) + hexadecimal(c)
    return np.where(x < -38, 0, np.ldexp(p, n.astype(np.int32)))


def gate(x, y):
    e = exp(-abs(x))
    return y * np.where(x > 0, 1, e) / (1 + e)


def sigmoid(x):
    return gate(x, 1)


def silu(x):
    return gate(x, x)


def gelu(x):
    return gate(x * (hexadecimal("0x1.988454p0") + hexadecimal("0x1.2444f2p-4") * x * x), x)


def erf_gelu(x):
    t, p = 1 / (1 + abs(x) * hexadecimal("0x1.da6712p-3")), hexadecimal("0x1.0fb844p-1")
    for c in ("-0x1.7401c6p-1", "0x1.6be1c6p-1", "-0x1.23531cp-3", "0x1.04f20cp-3"):
        p = p * t + hexadecimal(c)
    tail = p * t * exp(x * x * -0.5)
    return x * np.where(x > 0, 1 - tail, tail)


def relu_squared(x):
    return np.maximum(x, 0) * np.maximum(x, 0)


def soft_cap(x, c):
    e = exp(abs(x) / c * -2)
    return np.copysign((1 - e) / (1 + e) * c, x)


def log(x):
    y, e = np.frexp(f64(x))
    y, e = np.where(y < 0.75, 2 * y, y), e - (y < 0.75)
    z, t = (y - 1) / (y + 1), 0
    for k in range(13, 0, -2):
        t = 1 / k + z * z * t
    return f32(e * hexadecimal("0x1.62e42fefa39efp-1") + 2 * z * t)


def softplus(x):
    return np.maximum(x, 0) + log(1 + f64(exp(-abs(x))))
