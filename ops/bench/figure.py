"""One measurement, and its target."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        """None if it has no target."""
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    @property
    def shown(self) -> str:
        if 0 < self.value < 1 and self.unit not in ("x", "s"):
            return f"{self.value:.3g}"
        return f"{self.value:,.{0 if self.value >= 100 or self.unit == '%' else 2}f}"

    def __str__(self) -> str:
        line = f"{self.name:<45}{self.shown:>14} {self.unit}"
        target = f"at most {self.at_most or 0:,.4g}" if self.at_least is None else f"at least {self.at_least}"
        return line if self.met is None else f"{line:<81}{'meets' if self.met else 'MISSES'} {target}"


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Each ratio is taken within one round, since a shared machine's speed drifts from one round to the next."""
    return statistics.median(own / other for own, other in zip(ours, theirs, strict=True))
