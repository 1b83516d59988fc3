"""Hands the metrics that are labelled by tenant to Prometheus and to OTLP, as the SDK would."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from prometheus_client import Metric
from prometheus_client.registry import Collector

from tenure import __version__
from tenure.gateway.telemetry.tenant_series import Buckets, Family, Point, TenantSeries

# The kinds of metric that each of OTLP's temporality preferences sends as the change since the last export.
_DELTAS = {"delta": {"counter", "histogram"}, "lowmemory": {"histogram"}}
_NO_EXTREME: Any = None  # OTLP's minimum and maximum are optional, but the SDK's types do not say so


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


class TenantProducer(export.MetricProducer):
    def __init__(self, series: TenantSeries, temporality_preference: str) -> None:
        self._series = series
        self._deltas = _DELTAS.get(temporality_preference.strip().lower(), set())
        self._exported: dict[str, dict[object, Any]] = {}  # by metric, the last value of each of its series
        self._exported_ns = 0

    def produce(self, timeout_millis: float = 10_000) -> Iterable[export.ScopeMetrics]:
        now_ns, metrics = time.time_ns(), []
        for family in self._series.families:
            points, temporality = list(self._series.points(family)), export.AggregationTemporality.CUMULATIVE
            if family.kind in self._deltas:
                points, temporality = self._changes(family, points), export.AggregationTemporality.DELTA
            if points:
                data = _data(family, points, temporality, now_ns)
                metrics.append(export.Metric(family.name, family.text, family.unit, data))
        self._exported_ns = now_ns
        return [export.ScopeMetrics(InstrumentationScope("tenure", __version__), metrics, "")] if metrics else []

    def _changes(self, family: Family, points: list[Point]) -> list[Point]:
        """A series is known by its start too, so a new tenant's is not compared with an erased one's of that name."""
        before, changes = self._exported.get(family.name, {}), []
        self._exported[family.name] = latest = {}
        for labels, since_ns, value in points:
            latest[key := (since_ns, *labels.items())] = value
            change = _minus(value, before[key]) if key in before else value
            changes.append(Point(labels, max(since_ns, self._exported_ns), change))
        return changes


def _minus(value: Any, before: Any) -> Any:
    if isinstance(value, Buckets):
        return Buckets(tuple(map(int.__sub__, value.counts, before.counts)), value.total - before.total)
    return value - before


def _data(
    family: Family, points: list[Point], temporality: export.AggregationTemporality, now_ns: int
) -> export.Sum | export.Gauge | export.Histogram:
    if family.kind != "histogram":
        numbers = [export.NumberDataPoint(labels, since_ns, now_ns, value) for labels, since_ns, value in points]
        return export.Gauge(numbers) if family.kind == "gauge" else export.Sum(numbers, temporality, is_monotonic=True)
    histograms = [
        export.HistogramDataPoint(
            attributes=labels,
            start_time_unix_nano=since_ns,
            time_unix_nano=now_ns,
            count=sum(value.counts),
            sum=value.total,
            bucket_counts=value.counts,
            explicit_bounds=family.bounds,
            min=_NO_EXTREME,
            max=_NO_EXTREME,
        )
        for labels, since_ns, value in points
    ]
    return export.Histogram(histograms, temporality)
