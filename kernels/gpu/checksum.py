"""CRC32C on the device.

A CRC is linear: it is the sum of each word times a power of x that depends only on the word's distance
from the end. So every word can be worked on at once. Polynomials are reflected, with x^0 in the top bit.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

_POLYNOMIAL = tl.constexpr(0x82F63B78)
_ONE, _ALL = 1 << 31, 0xFFFFFFFF
_BLOCK = 1024


class Crc32c:
    def __init__(self, max_words: int, device: torch.device) -> None:
        word = _POLYNOMIAL.value  # x^32
        in_block = _powers(word, word, _BLOCK)
        factors = np.append(in_block, _powers(_ONE, in_block[-1], triton.cdiv(max_words, _BLOCK)))
        self._factors = torch.from_numpy(factors.astype(np.uint32).view(np.int32)).to(device)

    def __call__(self, copies: Sequence[Tensor]) -> list[int]:
        """It waits for the device only once."""
        results = self._factors.new_zeros(len(copies))
        for place, words in enumerate(copies):
            _checksum[triton.cdiv(len(words), _BLOCK),](words, self._factors, results, place, len(words), _BLOCK)
        return [~result & _ALL for result in results.tolist()]


def _powers(first: int, step: int, count: int) -> NDArray[np.int64]:
    """The list is doubled each time, since a state needs a hundred thousand."""
    powers, factor = np.array([first], np.int64), np.array([step], np.int64)
    while len(powers) < count:
        powers, factor = np.append(powers, _times(factor, powers)), _times(factor, factor)
    return powers[:count]


def _times(a: NDArray[np.int64], b: NDArray[np.int64]) -> NDArray[np.int64]:
    product = np.zeros_like(b)
    for bit in reversed(range(32)):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ _POLYNOMIAL.value * (b & 1)
    return product


@triton.jit
def _multiplied(a, b):
    a, b = a.to(tl.uint32, bitcast=True), b.to(tl.uint32, bitcast=True)
    product = a ^ a
    for bit in tl.static_range(32):
        product ^= (a >> (31 - bit) & 1) * b
        b = b >> 1 ^ (b & 1) * _POLYNOMIAL
    return product.to(tl.int32, bitcast=True)


@triton.jit(do_not_specialize=["place", "count"])
def _checksum(words, factors, results, place, count, BLOCK: tl.constexpr):
    block, lane = tl.program_id(0), tl.arange(0, BLOCK)
    i = count - 1 - (block * BLOCK + lane)
    word = tl.load(words + i, i >= 0, other=0) ^ tl.where(i == 0, -1, 0)  # the register starts as all ones
    part = tl.xor_sum(_multiplied(word, tl.load(factors + lane)))
    tl.atomic_xor(results + place, _multiplied(part, tl.load(factors + BLOCK + block)))
