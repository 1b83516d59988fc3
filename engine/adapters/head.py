"""PEFT saves a copy of lm_head when that is a target, and computes with the copy. So it must be the model's own."""

from collections.abc import Iterable

import numpy as np
import xxhash
from numpy.typing import NDArray

CHUNK_NUMBERS = 1 << 15  # few enough to stay in a cache, and for torch to use one thread
_LEAST_FLOAT16 = 113 << 7  # the bits, in bfloat16, of the least number that a float16 holds in full


def head_digest(chunks: Iterable[NDArray[np.float32 | np.uint16]]) -> str:
    """Training may have changed the dtype, so this takes in only what survives both bfloat16 and float16.

    A chunk holds float32, or the bits of bfloat16.
    """
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        halves = chunk.view(np.uint16) if chunk.dtype == np.uint16 else _rounded(chunk.view(np.uint32))
        digest.update((halves * (halves & 0x7FFF >= _LEAST_FLOAT16)).data)
    return digest.hexdigest()


def _rounded(bits: NDArray[np.uint32]) -> NDArray[np.uint16]:
    """To the nearest bfloat16, with ties to even."""
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
