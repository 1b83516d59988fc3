"""The section "Products of integers"."""

from typing import NamedTuple

import numpy as np

from tests.arithmetic.plain.numbers import bf16, f32, f64, fma, total

LEVELS = f32([-64, -50, -39, -30, -22, -15, -8, -2, 3, 9, 15, 22, 30, 38, 48, 59])


class Integers(NamedTuple):
    integers: np.ndarray  # [outputs, parts, numbers]. A part is a group, or its half or quarter.
    b: np.ndarray  # [outputs, parts]
    balance: np.ndarray | None = None  # [depth], or None for a checkpoint's own integers
    is_e2m1: bool = False

    def times(self, x):
        x = groups(x) if self.balance is None else hadamard(groups(x * self.balance))
        a = np.maximum(1e-30, np.maximum(abs(x).max(-1), abs(x[..., 0::2] + x[..., 1::2]).max(-1))) / 127
        integers = np.rint(x * (1 / a)[..., None]).reshape(len(x), *self.integers.shape[1:])
        s, a = f32(0), a / 2 if self.is_e2m1 else a
        for part in range(integers.shape[1]):
            d = f32(f64(integers[:, part]) @ f64(self.integers[:, part]).T)  # exact, in whatever order
            s = fma(d * self.b[:, part], a[:, part * integers.shape[2] // 64, None], s)
        return s

    @property
    def spread(self):
        return np.sqrt(total(self.b * self.b))[:, 0]


def of_four_bits(numbers, scales, group_size, is_e2m1):
    numbers, scales = (groups(w).reshape(len(w), -1, min(group_size, 64)) for w in (numbers, scales))
    return Integers(numbers * (2 if is_e2m1 else 1), scales[..., 0], None, is_e2m1)


def groups(rows):
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % 64))).reshape(len(rows), -1, 64)


def hadamard(x):
    i = np.arange(64)
    for h in (32, 16, 8, 4, 2, 1):
        low, high = x[..., i & ~h], x[..., i | h]
        x = np.where(i & h, low - high, low + high)
    return x


def quantised(matrices, spread, width):
    """All the matrices of one product. `spread` is that of its input, or None."""
    squares = [np.floor(np.fmin(w * w * 2**36, 2**40)).astype(np.int64).sum(0) for w in matrices]
    size = np.sqrt(f32(sum(squares)))
    balance = np.sqrt(relative(size) / (1 if spread is None else relative(spread)))
    return [Integers(*_rounded(hadamard(groups(w / balance)) / 64, width), balance) for w in matrices]


def relative(v):
    return np.maximum(v / np.maximum(total(v) / len(v), 1e-30), 1 / 16)


def _rounded(x, width):
    highest, lowest = x.max(-1, keepdims=True), x.min(-1, keepdims=True)
    p = np.where(highest > -lowest, highest, lowest)
    p = np.where(abs(p) < 2**-40, -(2**-40), p)
    if width == "int8":
        b = bf16(abs(p) / 126.5)
        return np.rint(x / b), b[..., 0]
    levels = LEVELS[np.searchsorted((LEVELS[:-1] + LEVELS[1:]) / 2, x * (-64 / p), side="right")]
    return levels, bf16(total(x * levels) / total(levels * levels))[..., 0]
