"""Numbers at the edges of float32 and bfloat16, and the comparison that the page asks for."""

import numpy as np

# Products of the first four miss a tie of float32 by a hair. The others are at or beside a tie of bfloat16.
FRACTIONS = [0, 1, 0x7FFFFE, 0x7FFFFF, 0x7FFF, 0x8000, 0x8001, 0x18000, 0x7F8000]


def awkward(chance, shape, powers):
    """Numbers of either sign, from these powers of two up to the next. One in eight is a zero."""
    any_fraction = chance.integers(1 << 23, size=shape)
    fractions = np.where(chance.random(shape) < 0.8, chance.choice(FRACTIONS, shape), any_fraction)
    sizes = np.ldexp(1 + fractions / 2**23, chance.choice(powers, shape)) * (chance.random(shape) > 1 / 8)
    return (sizes * chance.choice([-1, 1], shape)).astype(np.float32)


def spoilt(chance, numbers, count):
    """That many of the numbers become infinite or NaN, with any bits."""
    codes = [0x7F800000, 0xFF800000, 0x7FC00000, 0xFFFFFFFF, 0x7FFFFFFF, 0x7F800001]
    numbers.view(np.uint32).flat[chance.choice(numbers.size, count)] = chance.choice(codes, count)
    return numbers


def assert_same(found, expected, where=""):
    """The sign of a zero and the bits of a NaN decide nothing."""
    np.testing.assert_array_equal(found, expected, err_msg=str(where), strict=True)
