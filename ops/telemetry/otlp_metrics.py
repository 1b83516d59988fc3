"""Exports the SDK's metrics over OTLP, together with those that are labelled by tenant."""

import os
import time
from dataclasses import replace
from typing import Any

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import export as sdk

from tenure.gateway.telemetry.tenant_series import Buckets, MetricFamily, Point, TenantSeries

# The kinds of metric that each of OTLP's temporality preferences sends as the change since the last export.
_DELTAS = {"delta": {"counter", "histogram"}, "lowmemory": {"histogram"}}
_NO_EXTREME: Any = None  # OTLP's minimum and maximum are optional, but the SDK's types do not say so


class MetricExporter(OTLPMetricExporter):
    """A `MetricProducer` would need a scope of its own, because the encoder keeps only one of two equal scopes."""

    def __init__(self, series: TenantSeries) -> None:
        super().__init__()
        self._series = series
        preference = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "")
        self._deltas = _DELTAS.get(preference.strip().lower(), set())
        self._exported: dict[str, dict[object, Any]] = {}  # by metric, the last value of each of its series
        self._exported_ns = 0

    def export(
        self, metrics_data: sdk.MetricsData, timeout_millis: float | None = 10_000, **kwargs: Any
    ) -> sdk.MetricExportResult:
        [resource] = metrics_data.resource_metrics
        scopes = [
            replace(own, metrics=[*own.metrics, *self._by_tenant()]) if own.scope.name == "tenure" else own
            for own in resource.scope_metrics
        ]
        return super().export(sdk.MetricsData([replace(resource, scope_metrics=scopes)]), timeout_millis, **kwargs)

    def _by_tenant(self) -> list[sdk.Metric]:
        now_ns, metrics = time.time_ns(), []
        for family in self._series.families:
            points, temporality = list(self._series.points(family)), sdk.AggregationTemporality.CUMULATIVE
            if family.kind in self._deltas:
                points, temporality = self._changes(family, points), sdk.AggregationTemporality.DELTA
            if points:
                data = _data(family, points, temporality, now_ns)
                metrics.append(sdk.Metric(family.name, family.text, family.unit, data))
        self._exported_ns = now_ns
        return metrics

    def _changes(self, family: MetricFamily, points: list[Point]) -> list[Point]:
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
    family: MetricFamily, points: list[Point], temporality: sdk.AggregationTemporality, now_ns: int
) -> sdk.Sum | sdk.Gauge | sdk.Histogram:
    if family.kind != "histogram":
        numbers = [sdk.NumberDataPoint(labels, since_ns, now_ns, value) for labels, since_ns, value in points]
        return sdk.Gauge(numbers) if family.kind == "gauge" else sdk.Sum(numbers, temporality, is_monotonic=True)
    histograms = [
        sdk.HistogramDataPoint(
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
    return sdk.Histogram(histograms, temporality)
