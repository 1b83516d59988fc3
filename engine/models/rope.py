"""The angles by which rotary position embedding turns queries and keys."""

import math
from ctypes import c_float

from torch import Tensor

from tenure.engine.models import exact
from tenure.engine.models.architecture import Rope
from tenure.kernels import loading


def rotations(rope: Rope, positions: int, size: int) -> Tensor:
    """[positions, 2 (cos, sin), size / 2]."""
    pairs = size // 2
    return loading.rotations([_frequency(rope, pair, pairs) for pair in range(pairs)], positions, rope.magnitude)


def _frequency(rope: Rope, pair: int, pairs: int) -> float:
    """Each step is rounded to float32, as it was in training."""
    plain = _float32(1 / _float32(exact.power(rope.theta, _float32(pair / pairs))))
    slowed = min(max(_slowed(rope, plain, pair, pairs), 0), 1)
    return _float32(plain * (1 - slowed) + plain / rope.factor * slowed)


def _slowed(rope: Rope, frequency: float, pair: int, pairs: int) -> float:
    """How far a frequency is slowed: 0 is not at all, and 1 is by the whole factor."""
    if rope.scaling == "llama3":  # blends by the number of turns
        turns = frequency * rope.original_positions / math.tau
        return (rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns or 0.001)
    if rope.scaling == "yarn":  # blends by the frequency's index
        first, last = (
            pairs * exact.ln(rope.original_positions / (turns * math.tau)) / exact.ln(rope.theta)
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return (pair - first) / (last - first or 0.001)
    return rope.scaling == "linear"


def _float32(x: float) -> float:
    return c_float(x).value
