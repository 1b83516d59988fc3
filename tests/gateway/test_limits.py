import asyncio
import csv
import io
from collections import Counter

import anthropic
import pytest

from tenure.engine.api import Sampling
from tenure.engine.audit.times.clock import monotonic_ms, now_ms
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.request import Generation
from tenure.gateway.tenancy import accounts
from tenure.gateway.tenancy.controls import Caller
from tenure.gateway.tenancy.limits import BadLimit, parse_setting
from tenure.gateway.tenancy.meter import Meter
from tenure.gateway.tenancy.remote_usage import RemoteUsage
from tenure.gateway.tenancy.usage import month_of
from tests.gateway.test_metrics import scrape
from tests.support.servers import HELLO
from tests.support.system import eventually

PROMPT = list(range(10, 30))


def skip_ahead(server, milliseconds):
    server.service.meter.clock = lambda: now_ms() + milliseconds
    server.service.meter.monotonic = lambda: monotonic_ms() + milliseconds


async def burst(server, key, count, **body):
    """All are judged before any can end."""
    script = server.says([100] * 1000)
    script.allowed.clear()
    calls = [asyncio.create_task(server.complete(PROMPT, key=key, **body)) for _ in range(count)]
    await eventually(lambda: sum(call.done() for call in calls) + len(server.engine) == count)
    script.allowed.set()
    return await asyncio.gather(*calls)


@pytest.mark.parametrize(
    ("given", "value"),
    [("60", 60), (" 10,000 ", 10_000), ("1_000", 1000), ("50k", 50_000), ("1.5M", 1_500_000), ("1e6", 10**6), (7.0, 7)],
)
def test_a_limit_is_read_as_people_write_it(given, value):
    assert parse_setting("tpm", given) == value


@pytest.mark.parametrize(
    "given",
    ["0,500", "1234,567", "1.000,000", "0", "-1", "1.5", "1,5", "10.000,5", "lots", "", "nan", "1e99", True, [1]],
)
def test_a_limit_that_is_none_is_refused_by_name(given):
    with pytest.raises(BadLimit, match=r"tpm is .* Use a whole number"):
        parse_setting("tpm", given)


@pytest.mark.parametrize(
    ("limit", "header"),
    [
        ({"rpm": 3}, "requests"),
        ({"tpm": 100}, "tokens"),
        ({"max_concurrent": 3}, "concurrent"),
        ({"kv_tokens": 100}, "kv-tokens"),
        ({"monthly_tokens": 100}, "monthly-tokens"),
    ],
)
async def test_parallel_requests_cannot_overshoot(server, limit, header):
    replies = await burst(server, server.tenant("t", **limit), 12, max_tokens=10)

    assert Counter(reply.status for reply in replies) == {200: 3, 429: 9}
    refusal = next(reply for reply in replies if reply.status == 429)
    assert (refusal.error["type"], refusal.error["code"]) == ("rate_limit_error", "rate_limit_exceeded")
    assert 1 <= int(refusal.headers["retry-after"]) <= 60
    assert [int(refusal.headers[f"x-ratelimit-limit-{header}"])] == list(limit.values())
    assert (await server.complete()).status == 200
    await server.settle()
    assert server.sql("SELECT count(*) FROM responses WHERE tenant = 't'") == [(3,)]


async def test_a_rate_opens_again_when_retry_after_says(server):
    key = server.tenant("t", rpm=2, tpm=1000)
    first = await server.complete(PROMPT, key=key, max_tokens=5)
    assert (first.headers["x-ratelimit-remaining-requests"], first.headers["x-ratelimit-remaining-tokens"]) == (
        "1",
        "975",
    )
    skip_ahead(server, 40_000)
    assert (await server.complete(key=key)).status == 200
    wait = int((await server.complete(key=key)).headers["retry-after"])
    assert wait <= 20

    skip_ahead(server, 40_000 + 1000 * wait)
    assert [(await server.complete(key=key)).status for _ in range(2)] == [200, 429]
    server.key = key
    with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
        await server.anthropic().messages.create(model="weightless", messages=HELLO, max_tokens=1)


@pytest.mark.parametrize("limit", ["tpm", "kv_tokens", "monthly_tokens"])
async def test_what_could_never_fit_is_a_400_and_no_maximum_stops_at_the_allowance(server, limit):
    key = server.tenant("t", **{limit: 100})
    server.says([100] * 1000)
    reply = await server.complete(PROMPT, key=key, max_tokens=81)
    assert (reply.status, reply.error["code"]) == (400, "exceeds_tenant_limit")

    body = {"messages": HELLO, "n": 1 if limit == "kv_tokens" else 3}
    answer = (await server.call("POST", "/v1/chat/completions", key=key, json=body)).json
    assert {choice["finish_reason"] for choice in answer["choices"]} == {"length"}
    assert answer["usage"]["total_tokens"] == 100


async def test_requests_with_no_maximum_do_not_block_each_other(server):
    key = server.tenant("t", tpm=1000)
    server.says("Hi there")
    calls = [server.call("POST", "/v1/chat/completions", key=key, json={"messages": HELLO}) for _ in range(10)]
    assert {reply.json["choices"][0]["message"]["content"] for reply in await asyncio.gather(*calls)} == {"Hi there"}


async def test_a_spent_budget_survives_a_restart_and_renews_with_the_month(serve, database_url):
    server = await serve(database_url=database_url)
    key = server.tenant("t", monthly_tokens=50, rpm=5)
    for _ in range(2):
        assert (await server.complete(PROMPT, key=key, max_tokens=5, ignore_eos=True)).status == 200
    await server.settle()

    server.service.meter.accounts.clear()  # as after a restart
    RemoteUsage(server.database, server.service.meter, 0).restore()
    reply = await server.complete(key=key)
    assert (reply.status, reply.error["code"], reply.headers["x-should-retry"]) == (429, "insufficient_quota", "false")
    assert reply.headers["x-ratelimit-remaining-requests"] == "3"

    skip_ahead(server, month_of(now_ms())[1] - now_ms())
    assert (await server.complete(key=key)).status == 200


async def test_usage_is_what_was_used_and_agrees_with_the_log_and_the_export(serve, database_url):
    server = await serve(database_url=database_url)
    server.key = key = server.tenant("=t", tpm=100_000)
    billed = Counter()
    for body in ({"n": 3}, {"prompt": [PROMPT, PROMPT * 2]}, {"max_tokens": 0}, {"prompt": PROMPT * 2}):
        usage = (await server.complete(**{"prompt": PROMPT, "max_tokens": 7} | body)).json["usage"]
        billed.update(
            usage.pop("prompt_tokens_details") | {name: usage[name] for name in usage if name.endswith("tokens")}
        )
    assert (await server.complete([1] * 5000)).status == 400
    mine = (await server.call("GET", "/v1/usage")).json
    assert billed["cached_tokens"]
    assert {name: mine[name] for name in billed} == billed

    body = {"prompt": PROMPT, "max_tokens": 900, "stream": True, "ignore_eos": True}
    async with server.open("POST", "/v1/completions", key=key, json=body) as stream:
        await stream.content.readline()
        stream.close()
    await server.settle()
    mine = (await server.call("GET", "/v1/usage")).json
    assert billed["total_tokens"] + 20 < mine["total_tokens"] < billed["total_tokens"] + 920
    assert mine["remaining"] == {"tpm": 100_000 - mine["total_tokens"]}

    columns = ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"]
    sums = "count(*), sum(charged_prompt_tokens), sum(cached_tokens), sum(generated_tokens)"
    [logged] = server.sql(f"SELECT {sums} FROM responses WHERE tenant = '=t' AND outcome != 'rejected'")
    exported = list(csv.DictReader(io.StringIO((await server.ask("GET", "/admin/usage?format=csv")).text)))
    assert (
        [mine[name] for name in columns]
        == list(logged)
        == [sum(int(row[name]) for row in exported) for name in columns]
    )
    assert exported[0]["tenant"] == "'=t"


async def test_defaults_apply_where_a_tenant_sets_nothing(server):
    free, own = server.tenant("free", rpm="unlimited"), server.tenant("own", rpm=2)
    server.change(accounts.set_defaults, {"rpm": 1})
    await server.service.controls.reloaded()
    served = [[(await server.complete(key=key)).status for _ in range(3)].count(200) for key in (server.key, own, free)]
    assert served == [1, 2, 3]


async def test_floods_of_bad_keys_refusals_and_invalid_requests_add_little_to_the_log(server, monkeypatch):
    monkeypatch.setattr("tenure.gateway.tenancy.meter._UNADMITTED_A_MINUTE", 5)
    limited, small = server.tenant("limited", rpm=1), server.tenant("small", tpm=5)
    await server.complete(key=limited)
    await server.settle()
    before = server.service.audit.log.last_seq

    floods = [server.complete(PROMPT, key=key) for key in ("tnr_guess", limited, small) for _ in range(200)]
    assert Counter(reply.status for reply in await asyncio.gather(*floods)) == {401: 200, 429: 395, 400: 5}
    server.service.intake.refusals.flush()
    assert server.service.audit.log.last_seq - before < 20
    assert server.service.metrics.refusals["limited", "rate_limit_exceeded"] == 200


async def test_a_flood_of_hang_ups_adds_little_to_the_log(server, monkeypatch):
    monkeypatch.setattr("tenure.gateway.tenancy.meter._UNADMITTED_A_MINUTE", 5)
    for _ in range(20):
        _, writer = await asyncio.open_connection("127.0.0.1", server.url.rpartition(":")[2])
        writer.write(
            f"POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-api-key: {server.key}\r\ncontent-length: 9\r\n\r\n".encode()
        )
        await eventually(lambda: server.service.intake.in_flight)
        writer.close()
        await server.settle()
    assert server.sql("SELECT count(*) FROM responses") == [(5,)]


async def test_a_client_that_does_not_read_is_still_held_to_its_allowance_and_charged(server):
    server.tenant("t", kv_tokens=300)
    await server.service.controls.reloaded()
    generation = Generation([PROMPT], None, Sampling(ignore_eos=True), choices=4)
    with pytest.raises(ConnectionError), Exchange(server.service, Caller("key", "t"), "chat", {}) as exchange:  # noqa: PT012
        await exchange.admit(generation)
        await eventually(lambda: not len(server.engine))
        raise ConnectionError
    await server.settle()
    assert server.outcome(exchange.id) == ("cancelled", None, 300 - 4 * len(PROMPT), 0)


async def test_what_the_kill_switch_refuses_or_ends_before_any_output_is_not_billed(server):
    script = server.says([100] * 10)
    script.allowed.clear()
    running = asyncio.create_task(server.complete(PROMPT))
    await eventually(lambda: len(server.engine))
    await server.ask("POST", "/admin/models/disable")
    script.allowed.set()
    assert [(await running).status, (await server.complete(PROMPT)).status] == [503, 503]

    own = (await server.call("GET", "/v1/usage")).json
    assert (own["requests"], own["total_tokens"]) == (0, 0)
    assert (await server.ask("GET", "/admin/usage")).json["rows"] == []


async def test_a_refused_request_is_neither_usage_nor_latency_here_or_at_other_gateways(server):
    server.key = server.tenant("t", rpm=10, tpm=500)
    await server.service.controls.reloaded()
    live, restarted = Meter(server.service.controls.limits), Meter(server.service.controls.limits)
    elsewhere = RemoteUsage(server.database, live, 0)
    elsewhere.restore()

    invalid = {"temperature": "warm"}, {"model": "other"}, {"prompt": []}, {"prompt": [10**8]}, {"max_tokens": 600}
    assert [(await server.complete(**body)).status for body in invalid] == [400, 404, 400, 400, 400]
    assert (await server.complete()).status == 200
    await server.ask("POST", "/admin/models/disable")
    assert (await server.complete()).status == 503
    await server.settle()

    elsewhere._apply(*elsewhere._read_new())
    RemoteUsage(server.database, restarted, 0).restore()
    for meter in (server.service.meter, live, restarted):
        assert (meter.this_month("t").requests, meter.remaining("t")["rpm"]) == (1, 9)
    assert (await server.call("GET", "/v1/usage?by=key")).json["requests"] == 1
    assert (await server.ask("GET", "/admin/usage")).json["requests"] == 1
    metrics = await scrape(server)
    for name in ("request_duration", "time_to_first_token"):
        assert sum(count for key, count in metrics.items() if key[0] == f"gen_ai_server_{name}_seconds_count") == 1
    assert metrics["tenure_requests_total", "rejected", "t"] == len(invalid)


async def test_kv_tokens_counts_a_prompt_for_every_choice_here_and_at_other_gateways(server):
    key = server.tenant("t", kv_tokens=100)
    assert (await server.complete(PROMPT, key=key, n=4, max_tokens=10)).error["code"] == "exceeds_tenant_limit"
    script = server.says([100] * 10)
    script.allowed.clear()
    running = asyncio.create_task(server.complete(PROMPT, key=key, n=3, max_tokens=10))
    await eventually(lambda: server.sql("SELECT 1 FROM responses WHERE outcome IS NULL"))
    elsewhere = Meter(server.service.controls.limits)
    RemoteUsage(server.database, elsewhere, 0).restore()
    assert [meter.remaining("t")["kv_tokens"] for meter in (server.service.meter, elsewhere)] == [10, 10]
    script.allowed.set()
    assert (await running).status == 200
