"""Hands the metrics that are labelled by tenant to Prometheus, under the names that the SDK would give."""

import itertools
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.registry import Collector

from tenure.gateway.telemetry.tenant_series import TenantSeries


class TenantCollector(Collector):
    def __init__(self, series: TenantSeries) -> None:
        self._series = series

    def collect(self) -> Iterator[Metric]:
        for family in self._series.families:
            name = family.name.replace(".", "_") + ("_seconds" if family.unit == "s" else "")
            metric = Metric(name, family.text, family.kind)
            for labels, _, value in self._series.points(family):
                if family.kind != "histogram":
                    metric.add_sample(f"{name}_total" if family.kind == "counter" else name, labels, value)
                    continue
                for bound, count in zip([*family.bounds, "+Inf"], itertools.accumulate(value.counts), strict=True):
                    metric.add_sample(f"{name}_bucket", labels | {"le": str(bound)}, count)
                metric.add_sample(f"{name}_count", labels, sum(value.counts))
                metric.add_sample(f"{name}_sum", labels, value.total)
            if metric.samples:
                yield metric
