"""One trace for each request, with a span for each stage. Attributes are ids and counts, never content (A5)."""

from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tenure.engine.api import Progress
from tenure.engine.lifecycle import State

_SPAN_NAMES = {
    State.QUEUED: "queue",
    State.PREFILLING: "prefill",
    State.TRANSFERRING: "transfer",
    State.DECODING: "decode",
}


class RequestTrace:
    def __init__(
        self, tracer: trace.Tracer, headers: Mapping[str, str], operation: str, model: str, request_id: str, tenant: str
    ) -> None:
        self._tracer = tracer
        self._stages: dict[int, trace.Span] = {}  # by sequence
        self._root = tracer.start_span(
            f"{operation} {model}",
            TraceContextTextMapPropagator().extract(headers),
            trace.SpanKind.SERVER,
            {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": "tenure",
                "gen_ai.request.model": model,
                "gen_ai.response.id": request_id,
                "tenure.tenant": tenant,
            },
        )

    @property
    def trace_id(self) -> str | None:
        number = self._root.get_span_context().trace_id
        return trace.format_trace_id(number) if number else None

    def enter(self, progress: Progress) -> None:
        sequence = progress.holder.sequence
        self._stages.get(sequence, trace.INVALID_SPAN).end()
        self._stages[sequence] = self._tracer.start_span(
            _SPAN_NAMES[progress.state],
            trace.set_span_in_context(self._root),
            attributes={"tenure.sequence": sequence, "tenure.attempt": progress.holder.attempt},
        )

    def end(self, outcome: str, error_code: str | None, input_tokens: int, output_tokens: int) -> None:
        for stage in self._stages.values():
            stage.end()
        self._root.set_attributes(
            {
                "tenure.outcome": outcome,
                "gen_ai.usage.input_tokens": input_tokens,
                "gen_ai.usage.output_tokens": output_tokens,
            }
        )
        if error_code:
            self._root.set_attribute("error.type", error_code)
            self._root.set_status(trace.StatusCode.ERROR)
        self._root.end()
