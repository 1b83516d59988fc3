"""The angles by which rotary position embedding turns queries and keys."""

import functools
import math
from typing import Any, NamedTuple

from tenure.engine.models import exact
from tenure.engine.models.exact import float32


class Rope(NamedTuple):
    """Every scaling slows some of the frequencies by `factor`. They differ in which."""

    size: int  # how many of a head's numbers it turns
    theta: float = 10_000
    scaling: str = "default"
    factor: float = 1
    original_positions: int = 0
    slow_turns: float = 1  # a frequency that turns fewer times than this, over the original positions, is slowed
    fast_turns: float = 1  # one that turns more often is kept, and those in between are blended
    truncate: bool = True
    magnitude: float = 1
    still_pairs: int = 0  # the slowest pairs do not turn at all
    query_growth: float = 0  # how fast queries grow, each time that the original positions have passed

    @property
    def frequencies(self) -> tuple[float, ...]:
        return _frequencies(self)

    @property
    def settings(self) -> dict[str, Any]:
        growth = (self.query_growth, self.original_positions) if self.query_growth else None
        return {"frequencies": self.frequencies, "magnitude": self.magnitude, "query_growth": growth}

    def query_scale(self, periods: int) -> float:
        """Of a query that comes after that many times the original positions."""
        return float32(1 + self.query_growth * exact.ln(1 + periods))


@functools.cache
def _frequencies(rope: Rope) -> tuple[float, ...]:
    pairs = rope.size // 2
    return tuple(_frequency(rope, pair, pairs) if pair < pairs - rope.still_pairs else 0 for pair in range(pairs))


def _frequency(rope: Rope, pair: int, pairs: int) -> float:
    """Each step is rounded to float32, as it was in training."""
    plain = float32(1 / float32(exact.power(rope.theta, float32(pair / pairs))))
    slowed = min(max(_slowed(rope, plain, pair, pairs), 0), 1)
    return float32(plain * (1 - slowed) + plain / rope.factor * slowed)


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
