from prometheus_client.parser import text_string_to_metric_families

from tenure.gateway.telemetry.disk import DiskWatch
from tests.support.system import eventually


async def scrape(server):
    families = text_string_to_metric_families((await server.ask("GET", "/metrics")).text)
    return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}


async def test_the_metrics_count_what_happened(server):
    for _ in range(2):
        await server.complete([5] * 40, max_tokens=6, ignore_eos=True)
    await eventually(lambda: server.service.audit.auditor.verdicts["clean"] == 2)
    found = await scrape(server)

    expected = {
        ("tenure_tokens_total", "acme", "input"): 80,
        ("tenure_tokens_total", "acme", "output"): 12,
        ("tenure_cache_tokens_total", "hit"): 32,
        ("tenure_transfers_total", "verified"): 2,
        ("tenure_verdicts_total", "clean"): 2,
        ("tenure_verdicts_total", "exposed"): 0,
        ("tenure_queue_wait_seconds_count", "acme"): 2,
        ("tenure_pages", "cached", "group_0", "prefill", "prefill-0"): 2,
        ("tenure_pool_tokens", "decode", "decode-0"): 2048,
        ("tenure_window_tokens",): 1024,
    }
    assert {key: found.get(key) for key in expected} == expected
    for name in ("request_duration", "time_to_first_token", "time_per_output_token"):
        assert (
            found[f"gen_ai_server_{name}_seconds_count", "tenure", "text_completion", "weightless", "weightless"] == 2
        )


async def test_many_tenants_make_a_bounded_number_of_labels(server):
    for key in [server.tenant(f"t{number}") for number in range(110)]:
        await server.complete([1], key=key, max_tokens=1)
    completed = {key[1:]: n for key, n in (await scrape(server)).items() if key[0] == "tenure_requests_total" and n}
    assert (len(completed), completed["_others", "completed"]) == (101, 10)


def test_the_forecast_follows_the_databases_growth(any_database):
    start = any_database.size()
    watch = DiskWatch(any_database, start + 50_000_000)
    watch.measure(0)
    assert watch.days_until_full == 3650

    with any_database.write() as connection:
        connection.exec_driver_sql(
            "CREATE TABLE ballast AS SELECT a.n AS a, b.n AS b FROM run_offsets a, run_offsets b"
        )
    watch.measure(86_400)
    grown = watch.size - start
    assert grown > 500_000
    assert abs(watch.days_until_full - (50_000_000 - grown) / grown) < 0.5
