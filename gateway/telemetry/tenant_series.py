"""The metrics that are labelled by tenant.

The OpenTelemetry SDK never forgets a set of labels, and an erased tenant's name must go. So these series are kept here,
and exporters read them from their own threads.
"""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

_MOST_TENANTS = 100  # bounds label cardinality: tenants seen later all get the label below
OTHERS = "_others"


@dataclass
class Label:
    """A request keeps this while it runs. If its tenant is erased meanwhile, the rest of it counts among the others."""

    name: str
    since_ns: int = field(default_factory=time.time_ns)


class Buckets(NamedTuple):
    counts: tuple[int, ...]  # one for each bound, and one for what lies above them all
    total: float


@dataclass
class MetricFamily:
    """One metric. A key of `values` is a tenant's label, or a tuple of that and a value for each of `labels`."""

    kind: Literal["counter", "gauge", "histogram"]
    name: str
    unit: str
    text: str
    labels: Sequence[str] = ()
    bounds: Sequence[float] = ()
    values: Any = field(default_factory=Counter)  # numbers, or a histogram's Buckets

    def record(self, label: str, amount: float) -> None:
        """Adds to a histogram. Its buckets are replaced and not changed, so an exporter never sees half of that."""
        counts, total = self.values.get(label) or Buckets((0,) * (len(self.bounds) + 1), 0)
        index = bisect_left(self.bounds, amount)
        self.values[label] = Buckets((*counts[:index], counts[index] + 1, *counts[index + 1 :]), total + amount)


class Point(NamedTuple):
    labels: dict[str, str]
    since_ns: int
    value: Any


class TenantSeries:
    def __init__(self) -> None:
        self.families: list[MetricFamily] = []
        self.others = Label(OTHERS)
        self.labels: dict[str, Label] = {}

    def add(self, family: MetricFamily) -> MetricFamily:
        self.families.append(family)
        return family

    def new_label(self, tenant: str) -> Label | None:
        """Returns None if every place is taken."""
        return self.labels.setdefault(tenant, Label(tenant)) if len(self.labels) < _MOST_TENANTS else None

    def forget(self, tenants: Container[str]) -> None:
        for tenant in [tenant for tenant in self.labels if tenant in tenants]:
            self.labels.pop(tenant).name = OTHERS
        for family in self.families:
            for key in [key for key in family.values if _parts(key)[0] in tenants]:
                del family.values[key]

    def points(self, family: MetricFamily) -> Iterator[Point]:
        """A label whose value is None is left out."""
        for key, value in dict(family.values).items():
            named = zip(("tenant", *family.labels), parts := _parts(key), strict=True)
            since_ns = self.labels.get(parts[0], self.others).since_ns
            yield Point({name: label for name, label in named if label is not None}, since_ns, value)


def _parts(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)
