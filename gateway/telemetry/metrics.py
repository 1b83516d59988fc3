"""Per-request metrics.

Counts are kept in plain Counters, which exporters read when they collect. That is cheap enough to update at every
token, and lets a series start at zero, so that an alert sees its first increase.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from opentelemetry.metrics import CallbackOptions, Meter, NoOpMeter, Observation

from tenure.engine.api import TierStatus, WorkerStatus
from tenure.gateway.telemetry.tenant_series import Label, MetricFamily, TenantSeries

# Histogram buckets from OpenTelemetry's GenAI semantic conventions.
_DURATIONS = [0.01 * 2**n for n in range(14)]
_FIRST_TOKEN = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0]
_PER_TOKEN = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5]

Reading = Callable[[], Mapping[Any, float]]


def observed(read: Reading, *labels: str) -> list[Callable[[CallbackOptions], Iterable[Observation]]]:
    """Makes an SDK callback of `read`, which maps a label or tuple of labels to a value, on an exporter's thread.

    A label that is None is left out.
    """

    def callback(_: CallbackOptions) -> Iterable[Observation]:
        for key, value in dict(read()).items():
            named = zip(labels, key if isinstance(key, tuple) else [key], strict=True)
            yield Observation(value, {name: label for name, label in named if label is not None})

    return [callback]


def watch_pools(meter: Meter, workers: Callable[[], Sequence[WorkerStatus]]) -> None:
    def pages() -> dict[tuple[str | None, ...], int]:
        pools = [(w, w.pool, w.cache_groups) for w in workers()] + [(w, p, t.cache_groups) for w, p, t in tiers()]
        censuses = [(w, pool, group, census) for w, pool, groups in pools for group, census in groups.items()]
        return {(w.name, p, g, state, w.model): n for w, p, g, census in censuses for state, n in census.items()}

    def tiers() -> list[tuple[WorkerStatus, str, TierStatus]]:
        return [(w, pool, tier) for w in workers() for pool, tier in w.tiers.items()]

    def of_tiers(field: str) -> Reading:
        return lambda: {(w.name, pool, w.model): getattr(tier, field) for w, pool, tier in tiers()}

    def offloaded() -> dict[tuple[str | None, ...], int]:
        return {(w.name, pool, w.model, result): n for w, pool, tier in tiers() for result, n in tier.pages.items()}

    def sizes() -> dict[tuple[str | None, ...], int]:
        return {(w.name, w.pool, w.model): sum(w.pages.values()) * w.page_size for w in workers()}

    def drafts() -> dict[tuple[str, ...], int]:
        decoding = [w for w in workers() if w.pool == "decode"]
        kept = {(w.name, "kept"): w.drafts_kept for w in decoding}
        return kept | {(w.name, "rejected"): w.drafted - w.drafts_kept for w in decoding}

    meter.create_observable_counter("tenure.drafts", observed(drafts, "worker", "result"), "{token}", "Drafted tokens")
    gauge = meter.create_observable_gauge
    labels = "worker", "pool", "cache_group", "state", "model"
    gauge("tenure.pages", observed(pages, *labels), "{page}", "Each cache group's pages, by state")
    gauge("tenure.pool.tokens", observed(sizes, "worker", "pool", "model"), "{token}", "The size of each KV pool")
    of_a_tier = "worker", "pool", "model"
    gauge("tenure.offload.size", observed(of_tiers("size_bytes"), *of_a_tier), "By", "The size of each offload tier")
    gauge("tenure.offload.used", observed(of_tiers("used_bytes"), *of_a_tier), "By", "What a worker has in each tier")
    text = "Pages that went to a tier or came back, or could not"
    meter.create_observable_counter("tenure.offload.pages", observed(offloaded, *of_a_tier, "result"), "{page}", text)


class Metrics:
    def __init__(self, meter: Meter, tenants: TenantSeries, may_name: Callable[[str], bool]) -> None:
        self._may_name = may_name
        self.recent_first_tokens = deque[tuple[float, float]](maxlen=2000)  # (monotonic time, time to first token)
        # With OTEL_SDK_DISABLED there is no meter, and no exporter may be given the tenants' series either.
        self.tenants = TenantSeries() if isinstance(meter, NoOpMeter) else tenants
        self._forgotten_tokens = Counter[str]()

        def by_tenant(name: str, unit: str, text: str, *labels: str) -> Counter[Any]:
            counts = Counter[Any]()
            self.tenants.add(MetricFamily("counter", f"tenure.{name}", unit, text, labels, values=counts))
            return counts

        def counter(name: str, unit: str, text: str, *labels: str, zeros: Iterable[object] = ()) -> Counter[Any]:
            counts = Counter(dict.fromkeys(zeros, 0))
            meter.create_observable_counter(f"tenure.{name}", observed(lambda: counts, *labels), unit, text)
            return counts

        self.tokens = by_tenant("tokens", "{token}", "Tokens read and generated", "type", "model")
        self.requests = by_tenant("requests", "{request}", "Requests that have ended", "outcome")
        self.refusals = by_tenant("refusals", "{request}", "Refusals for rate or overload", "code")
        self.restarts = by_tenant("restarts", "{sequence}", "Sequences restarted, as after preemption")
        text = "Requests running or queued"
        self.running = self.tenants.add(MetricFamily("gauge", "tenure.running", "{request}", text))
        self.cache = counter("cache.tokens", "{token}", "Prefix cache hits and misses", "result", zeros=["hit", "miss"])
        self.transfers = counter("transfers", "{transfer}", "KV transfers", "result", zeros=["verified", "failed"])
        guards = ["G2", "G3", "G4", "G7"]  # the guards that can stop a request
        self.guard_trips = counter("guard.trips", "{request}", "Requests that a guard stopped", "guard", zeros=guards)
        results = ["matched", "mismatched", "unanswered"]
        self.canary_results = counter("canary.results", "{answer}", "The canaries' answers", "result", zeros=results)
        results = ["matched", "differed", "skipped"]
        self.recheck_results = counter(
            "rechecks", "{sequence}", "Sequences chosen for a recheck", "result", zeros=results
        )

        def histogram(name: str, text: str, bounds: list[float]) -> Any:
            return meter.create_histogram(name, "s", text, explicit_bucket_boundaries_advisory=bounds)

        self.duration = histogram("gen_ai.server.request.duration", "From arrival to the last byte", _DURATIONS)
        self._first_token = histogram("gen_ai.server.time_to_first_token", "From arrival to first token", _FIRST_TOKEN)
        self.time_per_output_token = histogram(
            "gen_ai.server.time_per_output_token", "Time per output token after the first", _PER_TOKEN
        )
        text = "From admission to the start of prefill"
        self.queue_wait = self.tenants.add(MetricFamily("histogram", "tenure.queue.wait", "s", text, bounds=_DURATIONS))

    def label(self, tenant: str) -> Label:
        if not self._may_name(tenant):
            return self.tenants.others
        if label := self.tenants.labels.get(tenant):
            return label
        if label := self.tenants.new_label(tenant):
            self.restarts[tenant] = self.requests[tenant, "failed"] = self.refusals[tenant, "overloaded"] = 0
        return label or self.tenants.others

    def forget(self, tenants: Collection[str]) -> None:
        """Drops these tenants' series, and frees their labels."""
        for (tenant, kind, _), count in self.tokens.items():
            self._forgotten_tokens[kind] += count if tenant in tenants else 0
        self.tenants.forget(tenants)

    def total_tokens(self) -> Counter[str]:
        """By type, since the server started. It does not fall when a tenant is forgotten."""
        totals = self._forgotten_tokens.copy()
        for (_, kind, _), count in self.tokens.items():
            totals[kind] += count
        return totals

    def first_token(self, seconds: float, attributes: Mapping[str, str]) -> None:
        self._first_token.record(seconds, attributes)
        self.recent_first_tokens.append((time.monotonic(), seconds))
