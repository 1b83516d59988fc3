"""Reports one request to the metrics, the server's log, and a trace that has a span for each of its stages."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar

from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, Tracer, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tenure.engine.api import Progress, Sampling, State
from tenure.gateway.telemetry.metrics import Metrics
from tenure.gateway.tenancy.usage import Usage

log = logging.getLogger("tenure.requests")


# Fields added to every line logged during a request. Each request runs in its own task, and so has its own context.
LOG_FIELDS = ContextVar[Mapping[str, object]]("log_fields")

_PROPAGATOR = TraceContextTextMapPropagator()
_SPAN_NAMES = {
    State.QUEUED: "queue",
    State.PREFILLING: "prefill",
    State.TRANSFERRING: "transfer",
    State.DECODING: "decode",
}


class Observer:
    def __init__(
        self, tracer: Tracer, metrics: Metrics, headers: Mapping[str, str], operation: str, request_id: str, tenant: str
    ) -> None:
        self._metrics = metrics
        self._label = metrics.label(tenant)
        self._model: str | None = None
        self._canary = tenant.startswith("_")
        self._generates = operation not in ("embeddings", "rerank")
        self._gen_ai = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "tenure"}
        names = self._gen_ai | {"gen_ai.response.id": request_id, "tenure.tenant": tenant}
        self._tracer = tracer
        self._root = tracer.start_span(operation, _PROPAGATOR.extract(headers), SpanKind.SERVER, names)
        self._context = set_span_in_context(self._root)
        self._stages: dict[int, Span] = {}  # by sequence
        self.trace_id = format_trace_id(number) if (number := self._root.get_span_context().trace_id) else None
        self._started = time.monotonic()
        self._is_admitted = False
        self._queued: float | None = None
        self._first_output: float | None = None
        self._log_wait_ns = 0
        LOG_FIELDS.set({"request_id": request_id, "trace_id": self.trace_id, "tenant": tenant})

    def name_model(self, model: str, label: str | None) -> None:
        self._model = label
        names = {"gen_ai.request.model": model, "gen_ai.response.model": model}
        self._gen_ai |= names
        self._root.update_name(f"{self._gen_ai['gen_ai.operation.name']} {model}")
        self._root.set_attributes(names)

    def admitted(self, sampling: Sampling, max_tokens: int | None, choices: int) -> None:
        self._is_admitted = True
        self._queued = time.monotonic()
        if not self._generates:
            return
        asked = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": float(sampling.top_k)}
        asked |= {"choice.count": choices} | ({} if max_tokens is None else {"max_tokens": min(max_tokens, 1 << 62)})
        self._root.set_attributes({f"gen_ai.request.{name}": value for name, value in asked.items()})

    def progressed(self, progress: Progress) -> None:
        sequence, stage = progress.holder.sequence, _SPAN_NAMES[progress.state]
        if self._generates or not sequence:  # the first of a request's inputs stands for all, which may be thousands
            self._stages.get(sequence, INVALID_SPAN).end()
            attributes = {"tenure.sequence": sequence, "tenure.attempt": progress.holder.attempt}
            self._stages[sequence] = self._tracer.start_span(stage, self._context, attributes=attributes)
        if progress.state is not State.QUEUED and self._queued is not None:
            self._metrics.queue_wait.record(self._label.name, time.monotonic() - self._queued)
            self._queued = None
        if progress.state is State.DECODING:
            self._metrics.transfers["verified"] += 1
        elif progress.state is State.QUEUED and progress.holder.attempt:
            self._metrics.restarts[self._label.name] += 1

    def read_prompt(self, tokens: int, cached: int) -> None:
        self._metrics.tokens[self._label.name, "input", self._model] += tokens
        self._metrics.cache["hit"] += cached
        self._metrics.cache["miss"] += tokens - cached

    def generated(self, tokens: int) -> None:
        if not self._generates:
            return
        self._metrics.tokens[self._label.name, "output", self._model] += tokens
        if self._first_output is None:
            self._first_output = time.monotonic()
            if not self._canary:
                self._metrics.first_token(self._first_output - self._started, self._gen_ai)

    def waited_for_log(self, nanoseconds: int, *, first: bool) -> None:
        """The wait for the audit log before the first output gets its own span. Later waits only add to a total."""
        self._log_wait_ns += nanoseconds
        if first:
            self._tracer.start_span("log", self._context, start_time=time.time_ns() - nanoseconds).end()

    def refused(self, code: str) -> None:
        self._metrics.refusals[self._label.name, code] += 1
        self._end_trace("refused", code)

    def ended(self, outcome: str, code: str | None, usage: Usage, finishes: Sequence[str]) -> None:
        metrics, now = self._metrics, time.monotonic()
        self._root.set_attribute("tenure.log_wait", self._log_wait_ns / 1e9)
        if self._generates:
            self._root.set_attribute("gen_ai.response.finish_reasons", finishes)
        self._root.set_attribute("gen_ai.usage.input_tokens", usage.prompt_tokens)
        self._root.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)
        self._root.set_attribute("gen_ai.usage.output_tokens", usage.completion_tokens)
        self._end_trace(outcome, code)
        if self._canary:
            return
        metrics.requests[self._label.name, outcome] += 1
        if self._is_admitted:  # a refusal is quick, and would make the server look faster than it is
            metrics.duration.record(now - self._started, self._gen_ai | ({"error.type": code} if code else {}))
        if outcome == "completed" and self._first_output and usage.completion_tokens > len(finishes):
            later = usage.completion_tokens / len(finishes) - 1
            metrics.time_per_output_token.record((now - self._first_output) / later, self._gen_ai)
        fields = {"outcome": outcome, "code": code, "seconds": round(now - self._started, 3), **usage.shown()}
        del fields["requests"], fields["total_tokens"]
        log.info("Request %s", outcome, extra={"fields": fields | ({"model": self._model} if self._model else {})})

    def _end_trace(self, outcome: str, error_code: str | None) -> None:
        for stage in self._stages.values():
            stage.end()
        self._root.set_attribute("tenure.outcome", outcome)
        if error_code:
            self._root.set_attribute("error.type", error_code)
            self._root.set_status(StatusCode.ERROR)
        self._root.end()
