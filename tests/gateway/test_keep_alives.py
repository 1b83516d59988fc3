"""A stream that has nothing to say still sends bytes, and they change nothing else."""

import asyncio
import json
import sqlite3
import threading
from contextlib import AsyncExitStack, closing

import anthropic
import openai
import pytest

from tenure.gateway.chat.prompting import Prompter
from tenure.gateway.http.response_writer import ResponseWriter
from tenure.gateway.protocols import answering
from tenure.verify.documents import SignedReceipt, read_as
from tenure.verify.errors import OtherResponse
from tenure.verify.transcripts import checked_response
from tests.gateway.test_receipts import DOCUMENTED, public_key
from tests.support.bodies import ROUTES, Served, receipt_of, served
from tests.support.reproducing import kinds, reproduced
from tests.support.servers import HELLO
from tests.support.streams import HELPERS
from tests.support.system import eventually

KEEP_ALIVE = dict.fromkeys(ROUTES, ": keep-alive\n\n") | {"/v1/messages": 'event: ping\ndata: {"type":"ping"}\n\n'}


@pytest.fixture
async def server(serve, monkeypatch):
    monkeypatch.setattr(answering, "KEEP_ALIVE_SECONDS", 0.02)
    return await serve()


@pytest.fixture
def begun(monkeypatch):
    """The streams on which anything has been sent."""
    writers, send = set(), ResponseWriter.send_event
    monkeypatch.setattr(ResponseWriter, "send_event", lambda *a, **k: writers.add(a[0]) or send(*a, **k))
    return writers


async def frame_of(response):
    return (await response.content.readuntil(b"\n\n")).decode()


async def kept_waiting(server, script, route, body):
    """A stream whose first token comes only after two keep-alives."""
    script.allowed.clear()
    try:
        async with server.open("POST", route, json=body) as response:
            start = await frame_of(response) + await frame_of(response)
            script.allowed.set()
            assert start == 2 * KEEP_ALIVE[route]
            return response.headers, Served(response.headers["x-request-id"], body, start + await response.text())
    finally:
        script.allowed.set()


async def test_keep_alives_bring_the_usual_headers_and_change_no_receipt_and_no_reproduction(server, tenure, tmp_path):
    script, key = server.says("Good morning"), await public_key(server)
    server.key = server.tenant("limited", rpm=100)
    streams = []
    for route, body in ROUTES.items():
        headers, one = await kept_waiting(server, script, route, body | {"stream": True})
        assert (headers["content-type"], headers["x-accel-buffering"]) == ("text/event-stream; charset=utf-8", "no")
        assert (headers["request-id"], headers["x-ratelimit-limit-requests"]) == (one.id, "100")
        assert one.id in one.text
        streams.append(one)
        assert not one.text.endswith(KEEP_ALIVE[route])

        receipt, bare = await receipt_of(server, one.id), one.text.replace(KEEP_ALIVE[route], "")
        assert receipt["events"] == bare.count("data: {")
        assert DOCUMENTED["verify"](receipt, key, one.request, one.events)
        for saved in (one.text, bare, json.dumps(one.events)):
            assert (
                len(checked_response(read_as(SignedReceipt, receipt), saved.encode(), one.request)) == receipt["events"]
            )

    with pytest.raises(OtherResponse):
        checked_response(
            read_as(SignedReceipt, receipt), one.text.replace('"ping"}', '"ping","text":"Hi"}').encode(), one.request
        )
    (tmp_path / "receipt.json").write_text(json.dumps(receipt))
    shown = await asyncio.to_thread(tenure, "audit", "verify-receipt", tmp_path / "receipt.json", *one.save(tmp_path))
    assert "The response is the one that was sent" in shown.stdout
    assert kinds(await reproduced(server, streams, server.parts.loaded[0])) == ["identical"] * len(ROUTES)


async def test_the_sdks_helpers_accept_streams_that_begin_with_keep_alives(server, begun):
    script = server.says("Good morning")
    script.allowed.clear()
    try:
        texts = asyncio.gather(*(helper(server.url, server.key) for helper in HELPERS))
        await eventually(lambda: len(begun) == len(HELPERS))
    finally:
        script.allowed.set()
    assert await texts == ["Good morning"] * len(HELPERS)


async def test_a_stream_is_kept_alive_while_its_tokens_are_held_back(server):
    script, hurry = server.says(" a" * 400), threading.Event()
    run, answering.KEEP_ALIVE_SECONDS = script.run, 0.1
    script.run = lambda runs: (hurry.wait(0.02), run(runs))[1]
    body = {"messages": HELLO, "stream": True, "stop": "a " * 450, "speculate": False}
    async with server.open("POST", "/v1/chat/completions", json=body) as response:
        while '"role"' not in await frame_of(response):
            pass
        held = [await frame_of(response) for _ in range(2)]
        hurry.set()
        assert held == [": keep-alive\n\n"] * 2
        assert " a" * 399 in await response.text()


async def test_while_the_log_is_locked_a_stream_gets_keep_alives_and_no_output(server):
    script = server.says("held back")
    script.allowed.clear()
    async with server.open("POST", "/v1/completions", json={"prompt": "Hi", "stream": True}) as response:
        await eventually(lambda: server.sql("SELECT * FROM audit_requests"))
        with closing(sqlite3.connect(server.database.file, isolation_level=None, timeout=30)) as other:
            other.execute("BEGIN IMMEDIATE")
            script.allowed.set()
            await eventually(lambda: not len(server.engine))
            waiting = response.content.read_nowait().decode() + await frame_of(response) + await frame_of(response)
            assert set(waiting.split("\n\n")) == {": keep-alive", ""}
        assert '"held"' in await response.text()


async def test_a_refusal_has_its_status_before_the_first_keep_alive_and_is_an_event_after_it(
    server, begun, monkeypatch
):
    server.key, answering.KEEP_ALIVE_SECONDS = server.tenant("small", tpm=5), 30
    chats = [helper for helper in HELPERS if helper.__name__ != "completions"]
    for helper in HELPERS:
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="your limit is 5"):
            await helper(server.url, server.key)

    prepare, allowed, answering.KEEP_ALIVE_SECONDS = Prompter.prepare, threading.Event(), 0.02
    monkeypatch.setattr("tenure.gateway.generation.served_model._INLINE_CHARACTERS", 0)
    monkeypatch.setattr(Prompter, "prepare", lambda *given: allowed.wait(30) and prepare(*given))
    errors = asyncio.gather(*(helper(server.url, server.key) for helper in chats), return_exceptions=True)
    await eventually(lambda: len(begun) == len(chats))
    allowed.set()
    for error in await errors:
        assert isinstance(error, openai.APIError | anthropic.APIError)
        assert (getattr(error, "status_code", 200), "your limit is 5" in str(error)) == (200, True)


async def test_a_stream_that_fails_after_only_keep_alives_costs_nothing_and_binds_no_response(server):
    script = server.says("never sent")
    script.allowed.clear()
    async with AsyncExitStack() as stack:
        stack.callback(script.allowed.set)
        streams = [
            await stack.enter_async_context(server.open("POST", route, json=body | {"stream": True}))
            for route, body in ROUTES.items()
        ]
        await eventually(lambda: len(server.sql("SELECT * FROM audit_requests")) == len(ROUTES))
        await server.ask("POST", "/admin/models/disable")
        script.allowed.set()
        ended = [Served(stream.headers["x-request-id"], {}, await stream.text()) for stream in streams]

    for one in ended:
        [event] = [event for event in one.events if event != {"type": "ping"}]
        assert (event["error"]["code"], event.get("sequence_number", 0)) == ("model_disabled", 0)
        assert server.outcome(one.id) == ("failed", "model_disabled", 0, 0)
        assert (await receipt_of(server, one.id))["response_digest"] is None
    usage = (await server.call("GET", "/v1/usage")).json
    assert (usage["requests"], usage["total_tokens"]) == (0, 0)


async def test_no_keep_alive_goes_into_a_whole_response_or_outlives_its_stream(server):
    script = server.says("Good morning")
    await kept_waiting(server, script, "/v1/completions", {"prompt": "Hi", "stream": True})
    script.allowed.clear()
    asyncio.get_running_loop().call_later(0.1, script.allowed.set)
    whole = await served(server, "/v1/completions", {"prompt": "Hi"})  # it reuses the stream's connection
    assert json.loads(whole.text)["choices"][0]["text"] == "Good morning"

    script.allowed.clear()
    async with server.open("POST", "/v1/completions", json={"prompt": "Hi", "stream": True}) as response:
        response.close()
    await eventually(lambda: not server.service.intake.in_flight)
    script.allowed.set()
    await server.settle()
    assert server.outcome(response.headers["x-request-id"]) == ("cancelled", None, 0, 0)
    assert not [task for task in asyncio.all_tasks() if "_keep_alive" in task.get_coro().__qualname__.split(".")]
