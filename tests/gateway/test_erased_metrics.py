"""An erased tenant's name leaves a running server's metrics and status."""

import asyncio

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from tests.end_to_end.test_operating import receiver  # noqa: F401
from tests.gateway.test_metrics import scrape
from tests.support.system import eventually, wait_for

NAME = "marigold"
PROMPT = list(range(100, 140))


async def erase(server, tenure):
    await asyncio.to_thread(tenure, "tenants", "erase", NAME)
    await server.service.controls.reloaded()


async def shown(server):
    return "".join([(await server.ask("GET", path)).text for path in ("/metrics", "/admin/workers", "/admin/history")])


async def test_the_name_goes_even_while_its_requests_are_ending_and_a_new_tenant_starts_from_zero(server, tenure):
    key, script = server.tenant(NAME), server.says("one two")
    for own in (key, key, server.key):
        await server.complete(PROMPT, key=own)
    script.allowed.clear()
    running = asyncio.create_task(server.complete(PROMPT, key=key))  # its step holds its pages until it is allowed
    await eventually(lambda: len(server.engine))
    try:
        assert {key[0] for key in await scrape(server) if NAME in key} == {
            *("tenure_tokens_total", "tenure_requests_total", "tenure_refusals_total", "tenure_restarts_total"),
            *("tenure_running", *(f"tenure_queue_wait_seconds_{part}" for part in ("bucket", "count", "sum"))),
        }
        assert NAME in (await server.ask("GET", "/admin/workers")).text
        await erase(server, tenure)
        assert NAME not in await shown(server)
    finally:
        script.allowed.set()
    assert (await running).status == 403
    await eventually(lambda: not any(run[1] == NAME for worker in server.engine.workers() for run in worker.runs))
    assert NAME not in await shown(server)

    await server.complete(PROMPT, key=server.tenant(NAME))
    found = await scrape(server)
    for tenant in (NAME, "acme"):
        assert found["tenure_tokens_total", *sorted([tenant, "input"])] == 40
        assert found["tenure_queue_wait_seconds_count", tenant] == 1
    seconds = (await server.ask("GET", "/admin/history")).json["seconds"]
    assert all(second["input"] >= 0 for second in seconds)


async def test_an_erased_tenant_frees_its_label(server, tenure):
    keys = [server.tenant(name) for name in [NAME, *(f"t{number}" for number in range(100))]]
    for key in keys:
        await server.complete([1], key=key, max_tokens=1)
    assert ("tenure_restarts_total", "t99") not in await scrape(server)
    await erase(server, tenure)
    await server.complete([1], key=keys[-1], max_tokens=1)
    assert (await scrape(server))["tenure_requests_total", "completed", "t99"] == 1


@pytest.mark.parametrize("temporality", ["cumulative", "delta"])
def test_otlp_exports_follow(launch, tenure, tiny_model, receiver, temporality):  # noqa: F811
    key, exports = tenure.json("tenants", "create", NAME)["api_key"], receiver.bodies["/v1/metrics"]
    server = launch(
        *("--model", tiny_model),
        OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=f"http://127.0.0.1:{receiver.server_port}/v1/metrics",
        OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE=temporality,
        OTEL_METRIC_EXPORT_INTERVAL="100",
    )

    def counts(body):
        scopes = ExportMetricsServiceRequest.FromString(body).resource_metrics[0].scope_metrics
        metrics = {metric.name: metric for scope in scopes for metric in scope.metrics}
        if not {"tenure.requests", "tenure.queue.wait"} <= metrics.keys():
            return 0, 0
        assert "tenure.transfers" in metrics
        requests, waits = metrics["tenure.requests"].sum, metrics["tenure.queue.wait"].histogram
        assert requests.aggregation_temporality == waits.aggregation_temporality == (1 if temporality == "delta" else 2)
        own = [[point for point in data.data_points if NAME in str(point.attributes)] for data in (requests, waits)]
        return sum(point.as_int for point in own[0]), sum(point.count for point in own[1])

    def ask(key, times):
        """Returns the requests and the waits that the collector has since been told of."""
        start = len(exports)
        with server.sdk(key) as sdk:
            for _ in range(times):
                sdk.completions.create(model=str(tiny_model), prompt="Hi", max_tokens=1, seed=1)
        end = len(exports) + 3
        wait_for(lambda: len(exports) >= end)
        return tuple(
            map(sum, zip(*map(counts, exports[start if temporality == "delta" else end - 1 : end]), strict=True))
        )

    assert ask(key, 3) == (3, 3)
    tenure("tenants", "erase", NAME)
    wait_for(lambda: NAME.encode() not in exports[-1])
    assert ask(tenure.json("tenants", "create", NAME)["api_key"], 1) == (1, 1)
