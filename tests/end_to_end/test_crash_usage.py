"""What the log and the bill say of the requests that a crash cut off, and of those that it only just missed."""

import asyncio
import itertools
import json
import sqlite3
import time
from contextlib import closing, contextmanager

import aiohttp
import pytest

from tenure.engine.audit.errors import Fenced
from tenure.engine.audit.log import control, switch
from tenure.engine.audit.log.store import read_head
from tenure.engine.audit.records.facts import DeliveryFact, OutcomeFact, RequestFact
from tenure.engine.audit.records.notes import RunningUsage
from tenure.engine.audit.replay.recovery import DeadChain, fence_dead_chains
from tenure.engine.audit.times.period import Period
from tenure.gateway.http.response_writer import ResponseWriter
from tenure.gateway.tenancy.usage import usage_report
from tests.cluster.test_serving import hold
from tests.support.bodies import ROUTES, served
from tests.support.databases import query, store_chain
from tests.support.system import eventually

PROMPT = list(range(100, 140))
ENDLESS = {"prompt": PROMPT, "max_tokens": 2000, "stream": True, "ignore_eos": True, "logprobs": 0}
ENDING = """SELECT outcome, (SELECT count(*) FROM audit_notes n WHERE n.request = o.request AND kind = 'binding')
            FROM audit_outcomes o JOIN audit_requests r ON r.request = o.request WHERE request_id = :id"""


class Listener:
    """Reads a stream until it breaks, and notes when each token came."""

    def __init__(self, request):
        self.times = []
        self.task = asyncio.create_task(self._read(request))

    async def _read(self, request):
        try:
            async with request as response:
                self.id = response.headers["x-request-id"]
                async for line in response.content:
                    self.times += [time.monotonic()] if line.startswith(b'data: {"id"') else []
        except aiohttp.ClientError:
            pass


def speaking(server, before_step):
    """The model goes on for as long as it may. `before_step` is given the script and the step's number."""
    script, steps = server.says(" a" * 2000), itertools.count()
    run = script.run
    script.run = lambda runs: before_step(script, next(steps)) or run(runs)
    return script


def pausing(server):
    return speaking(server, lambda script, step: script.allowed.clear() if step == 10 else None)


@contextmanager
def locked(database):
    with closing(sqlite3.connect(database.file, isolation_level=None)) as intruder:
        intruder.execute("BEGIN IMMEDIATE")
        yield


async def test_after_a_kill_streams_are_charged_what_they_had_received_a_second_before(launch, tenure, tiny_model):
    key = tenure.json("tenants", "create", "acme", "--monthly-tokens", 10**6)["api_key"]
    flags = "--model", tiny_model, "--kernels", "reference", "--page-size", 16, "--decode-pool-tokens", 1 << 15
    server = launch(*flags)
    async with aiohttp.ClientSession(headers={"x-api-key": key}) as http:

        async def whole():
            async with http.post(f"{server.url}/v1/completions", json=ENDLESS | {"max_tokens": 3}) as response:
                assert (await response.text()).endswith("[DONE]\n\n")
                return response.headers["x-request-id"]

        await whole()  # from now on, two pages of the prompt are cached
        streams = [Listener(http.post(f"{server.url}/v1/completions", json=ENDLESS)) for _ in range(4)]
        silent = Listener(http.post(f"{server.url}/v1/completions", json=ENDLESS | {"stream": False}))
        await eventually(lambda: all(len(s.times) > 10 and s.times[-1] > s.times[10] + 1 for s in streams))
        last = await whole()
        server.kill()
        await asyncio.gather(*(listener.task for listener in [*streams, silent]))

        server = launch(*flags)
        async with http.get(f"{server.url}/v1/usage") as response:
            usage = await response.json()
        async with http.get(f"{server.url}/v1/receipts/{last}") as response:
            receipt = await response.json()

    assert (receipt["outcome"], receipt["delivered_tokens"], bool(receipt["response_digest"])) == ("completed", 3, True)
    written = (
        "SELECT max(position + slot_count) FROM page_events e WHERE e.request_id = r.request_id AND kind = 'write'"
    )
    rows = tenure.json("audit", "sql", f"SELECT *, ({written}) AS written FROM responses r WHERE tenant = 'acme'")[
        "rows"
    ]
    charges = {row["request_id"]: row for row in rows}
    for stream in streams:
        row = charges[stream.id]
        assert (row["outcome"], row["delivered_tokens"]) == ("lost", None)
        assert (row["charged_prompt_tokens"], row["cached_tokens"]) == (40, 32)
        earlier = sum(moment < stream.times[-1] - 1 for moment in stream.times)
        assert 10 < earlier <= row["generated_tokens"] <= row["written"] + 1 - len(PROMPT)
    completion = sum(row["generated_tokens"] for row in rows)
    counts = [usage[name] for name in ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")]
    assert (len(rows), counts) == (7, [7, 6 * 40, 5 * 32, completion])
    assert usage["remaining"]["monthly_tokens"] == 10**6 - 6 * 40 - completion
    assert tenure.json("audit", "verify")["problems"] == []


async def test_a_gateway_that_is_fenced_from_outside_leaves_its_exact_usage_to_the_others(cluster):
    for pool in ("prefill", "decode"):
        await cluster.add(pool)
    one, two = await cluster.gateway(), await cluster.gateway()
    steps, chain = hold(cluster, "decode-0", after_steps=20), one.service.audit.log.head.chain
    stream = Listener(one.open("POST", "/v1/completions", json=ENDLESS))
    await eventually(lambda: len(stream.times) == 21)
    noted = "SELECT detail FROM audit_notes WHERE kind = :kind"
    await eventually(lambda: any("[40, 0, 21]" in detail for (detail,) in cluster.sql(noted, kind=RunningUsage.kind)))

    with control.change(cluster.database, "watchdog") as change:
        change.connection.exec_driver_sql("LOCK TABLE audit_links IN EXCLUSIVE MODE")  # the gateway is not really dead
        DeadChain.of(change.connection, read_head(change.connection, chain)).fence(change)
    await eventually(lambda: two.service.meter.this_month("acme")[:4] == (1, 40, 0, 21))
    assert two.outcome(stream.id) == ("lost", None, 21, None)
    stream.task.cancel()
    steps.set()
    assert (await asyncio.gather(cluster.gateways.pop(0), return_exceptions=True))[0].subgroup(Fenced)


@pytest.fixture
def at_last_write(server, monkeypatch):
    """Lists what a crash would have left of each response just before its last bytes were written."""
    endings, send = [], ResponseWriter._send

    def watched(writer, data, *, last):
        if last:
            [(request_id,)] = server.sql("SELECT request_id FROM audit_requests ORDER BY seq DESC LIMIT 1")
            endings.extend(server.sql(ENDING, id=request_id) or [None])
        return send(writer, data, last=last)

    monkeypatch.setattr(ResponseWriter, "_send", watched)
    return endings


@pytest.mark.parametrize("stream", [False, True])
async def test_the_outcome_and_the_binding_are_durable_before_the_last_byte(server, at_last_write, stream):
    bodies = [*ROUTES.items(), ("/v1/completions", {"prompt": "Hi", "max_tokens": 0})]
    for route, body in bodies:
        await served(server, route, body | {"stream": stream})
    assert at_last_write == [("completed", 1)] * len(bodies)


async def test_so_they_are_before_an_error_frame(server, at_last_write):
    script = pausing(server)
    async with server.open("POST", "/v1/completions", json=ENDLESS) as response:
        server.engine.interrupt("shutting_down", "a test")
        assert "shutting_down" in await response.text()
    script.allowed.set()
    assert at_last_write == [("failed", 1)]


async def test_the_outcome_of_a_whole_response_shares_the_commit_of_its_delivery(server):
    await server.complete()
    shared = """SELECT count(*) FROM audit_links l, audit_deliveries d, audit_outcomes o
                WHERE l.chain = o.chain AND l.first_seq <= d.seq AND o.seq <= l.last_seq"""
    assert server.sql(shared) == [(1,)]
    assert server.sql("SELECT 1 FROM audit_notes WHERE kind = :kind", kind=RunningUsage.kind) == []


async def test_a_stream_that_does_not_advance_adds_nothing_to_the_log(server):
    script = pausing(server)
    stream = Listener(server.open("POST", "/v1/completions", json=ENDLESS))

    def noted():
        details = server.sql("SELECT detail FROM audit_notes WHERE kind = :kind ORDER BY seq", kind=RunningUsage.kind)
        return [used for (detail,) in details for used in json.loads(detail)["requests"].values()]

    try:
        await eventually(lambda: len(noted()) > 1 and noted()[-1] == [40, 0, 10] and len(stream.times) == 10)
        before = noted()
        await asyncio.sleep(1)
        assert noted() == before
    finally:
        script.allowed.set()
    await stream.task


async def test_a_stream_is_held_once_its_usage_is_overdue_though_its_page_needs_no_record(serve):
    server = await serve(page_size=1024)
    speaking(server, lambda *_: time.sleep(0.01))
    stream = Listener(server.open("POST", "/v1/completions", json=ENDLESS))
    await eventually(lambda: len(stream.times) > 10)
    with locked(server.database):
        await asyncio.sleep(1.5)
        received = len(stream.times)
        await asyncio.sleep(0.5)
        assert len(stream.times) == received
    await eventually(lambda: len(stream.times) > received)
    stream.task.cancel()


async def test_the_kill_switch_still_stops_a_last_output_that_has_waited_long_for_the_log(server):
    script = server.says("withheld")
    script.allowed.clear()
    asking = asyncio.create_task(server.complete())
    await eventually(lambda: server.sql("SELECT 1 FROM audit_requests"))
    with locked(server.database):
        script.allowed.set()
        await eventually(lambda: not len(server.engine))
        await asyncio.sleep(0.5)
        server.service.models.find().switch.disablings = [switch.Disabling(*["a test"] * len(switch.Disabling._fields))]
    assert (await asking).error["code"] == "model_disabled"
    assert server.sql("SELECT count(*) FROM audit_notes WHERE kind = 'output_withheld'") == [(1,)]


def test_what_an_older_release_logged_of_a_crash_is_charged_as_it_was(any_database):
    facts = [RequestFact(key, f"req_{key}", 0, "acme", "key", None, None, "model", 10) for key in (1, 2, 3)]
    facts += [OutcomeFact(1, "lost", None, None, 0, 0), OutcomeFact(2, "lost", None, None, None, 10)]
    store_chain(any_database, [*facts, DeliveryFact(3, 3, 0, 0)])
    with control.change(any_database, "server") as change:
        fence_dead_chains(change, "here")
        usage = usage_report(change.connection, Period())
    assert (usage["requests"], usage["total_tokens"]) == (2, 20)
    assert query(any_database, "SELECT delivered_tokens FROM responses WHERE request_id = 'req_3'") == [(None,)]
