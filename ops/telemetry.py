"""OpenTelemetry, set up by the standard OTEL_* variables. Nothing is exported unless an endpoint is given."""

import os

from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tenure import __version__
from tenure.ops.settings import BadSettings


def tracer_provider() -> TracerProvider:
    resource = Resource.create({SERVICE_NAME: "tenure", SERVICE_VERSION: __version__})
    provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    if _otlp_setting("ENDPOINT") and os.environ.get("OTEL_TRACES_EXPORTER") != "none":
        if (protocol := _otlp_setting("PROTOCOL")) not in (None, "http/protobuf"):
            raise BadSettings(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}. Use http/protobuf, usually on port 4318.")
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


def _otlp_setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") or None
