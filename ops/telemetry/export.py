"""Sets up OpenTelemetry from the standard OTEL_* environment variables. Nothing is exported unless they ask for it.

Exporters run on their own threads with bounded queues, so a dead collector never delays a request.
"""

import itertools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from opentelemetry import metrics, trace
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from tenure import __version__
from tenure.gateway.telemetry.tenant_series import TenantSeries
from tenure.ops.settings import BadSettings

_SHUTDOWN_SECONDS = 3  # how long shutdown waits for the last export
_EXPORTERS = {"TRACES": {"otlp", "none"}, "METRICS": {"otlp", "prometheus", "none"}}


class TenantCollector(Collector):
    """Hands the metrics that are labelled by tenant to Prometheus, under the names that the SDK would give."""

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


@dataclass(frozen=True)
class Telemetry:
    """The defaults record and export nothing."""

    tracer: trace.Tracer = field(default_factory=trace.NoOpTracer)
    meter: metrics.Meter = field(default_factory=lambda: metrics.NoOpMeter("tenure"))
    registry: CollectorRegistry = field(default_factory=CollectorRegistry)
    tenants: TenantSeries = field(default_factory=TenantSeries)

    def __post_init__(self) -> None:
        self.registry.register(TenantCollector(self.tenants))

    def scrape(self) -> bytes:
        return generate_latest(self.registry)


@contextmanager
def from_environment() -> Iterator[Telemetry]:
    resource = Resource.create({SERVICE_NAME: "tenure", SERVICE_VERSION: __version__})
    resource, registry = resource.merge(OTELResourceDetector().detect()), CollectorRegistry()
    tenants = TenantSeries()
    tracing = TracerProvider(resource=resource, shutdown_on_exit=False)
    readers: list[MetricReader] = [PrometheusMetricReader(scope_info_enabled=False, registry=registry)]
    if _exports("TRACES"):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    if _exports("METRICS"):
        from tenure.ops.telemetry.otlp_metrics import MetricExporter

        readers.append(PeriodicExportingMetricReader(MetricExporter(tenants)))
    metering = MeterProvider(readers, resource, shutdown_on_exit=False)
    try:
        tracer, meter = tracing.get_tracer("tenure", __version__), metering.get_meter("tenure", __version__)
        yield Telemetry(tracer, meter, registry, tenants)
    finally:
        threads = [threading.Thread(target=provider.shutdown, daemon=True) for provider in (tracing, metering)]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


def _exports(signal: str) -> bool:
    given = os.environ.get(variable := f"OTEL_{signal}_EXPORTER", "")
    exporters = {name.strip().lower() for name in given.split(",")} - {""}
    if exporters - _EXPORTERS[signal]:
        raise BadSettings(f"{variable} is {given!r}. Use {' or '.join(sorted(_EXPORTERS[signal]))}.")
    variable, endpoint = _otlp_setting(signal, "ENDPOINT")
    if not ("otlp" in exporters if exporters else endpoint):
        return False
    if endpoint and urlsplit(endpoint).scheme not in ("http", "https"):
        raise BadSettings(f"{variable} is {endpoint!r}. Use a URL, such as http://127.0.0.1:4318.")
    variable, protocol = _otlp_setting(signal, "PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        raise BadSettings(f"{variable} is {protocol!r}. Use http/protobuf, usually on port 4318.")
    return True


def _otlp_setting(signal: str, name: str) -> tuple[str, str]:
    own = f"OTEL_EXPORTER_OTLP_{signal}_{name}"
    variable = own if os.environ.get(own) else f"OTEL_EXPORTER_OTLP_{name}"
    return variable, os.environ.get(variable, "")
