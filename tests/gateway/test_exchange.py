"""Admission, delivery and the log, as a client meets them."""

import asyncio
import dataclasses
import sqlite3
from contextlib import closing

import pytest

from tenure.engine.api import Holder, Output
from tenure.engine.kv.transfer import PageFrame
from tenure.gateway.generation.pacing import StreamPacer
from tenure.gateway.http.response_writer import ResponseWriter
from tests.simulation.faults import Trusting
from tests.support.system import eventually


def tamper_with_frames(server, keep):
    prefill = server.engine.router.peers[0].status.scheduler
    send = prefill._send
    prefill._send = lambda frame: (not isinstance(frame, PageFrame) or keep(frame)) and send(frame)


def tamper_with_outputs(server, change):
    submit = server.engine.submit

    def tampering(submissions, notify, on_recheck):
        return submit(
            submissions, lambda event: notify(change(event) if isinstance(event, Output) else event), on_recheck
        )

    server.engine.submit = tampering


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompt_that_fills_the_window_gets_a_400_and_no_page(server, stream):
    reply = await server.complete([7] * 1024, stream=stream)
    assert (reply.status, reply.error["code"]) == (400, "context_length_exceeded")
    assert reply.error["message"].count("1024") == 2
    await server.settle()
    assert server.sql("SELECT * FROM page_events") == []


@pytest.mark.parametrize("stream", [False, True])
async def test_one_page_for_a_longer_reservation_fails_the_request_and_sends_no_token(server, stream):
    tamper_with_frames(server, lambda frame: isinstance(frame, PageFrame) and frame.position == 0)
    reply = await server.complete([7] * 100, stream=stream)
    assert (reply.status, reply.error["code"]) == (500, "isolation_guard")

    assert (await server.complete([7] * 10)).status == 200
    await server.settle()
    assert server.outcome(reply.request_id) == ("failed", "isolation_guard", 0, 0)
    assert +server.service.metrics.guard_trips == {"G3": 1}
    [(detail,)] = server.sql("SELECT detail FROM audit_notes WHERE kind = 'guard_tripped'")
    assert "16 of 100" in detail


@pytest.mark.parametrize(
    "change",
    [
        lambda output: {"tenant": "other"},
        lambda output: {"holder": Holder(99, 0, 0)},
        lambda output: {"holder": output.holder._replace(attempt=1)},
        lambda output: {"index": output.index + 1},
    ],
)
async def test_a_stray_output_ends_the_stream_with_an_error_frame(server, change):
    server.says("one two SECRET four")
    tamper_with_outputs(server, lambda out: dataclasses.replace(out, **change(out)) if out.index == 2 else out)
    reply = await server.complete(stream=True)

    assert [frame["choices"][0]["text"] for frame in reply.frames[:-1]] == ["one", " two"]
    assert reply.frames[-1]["error"]["code"] == "isolation_guard"
    await server.settle()
    assert server.outcome(reply.request_id) == ("failed", "isolation_guard", 2, 2)
    assert +server.service.metrics.guard_trips == {"G7": 1}


async def test_tokens_that_come_during_a_gap_share_a_write_and_keep_their_own_events(server, monkeypatch):
    server.says(" a" * 200)
    writes, send = [], ResponseWriter.send_event
    monkeypatch.setattr(
        ResponseWriter, "send_event", lambda *a, **k: writes.append(a[1].count(b"data: ")) or send(*a, **k)
    )
    for other in range(1000):
        server.service.delivery.pacer.gap(-other)
    reply = await server.complete(stream=True, max_tokens=200)

    assert [frame["choices"][0]["text"] for frame in reply.frames[:-1]] == [" a"] * 200
    assert reply.frames[-1] == "[DONE]"
    assert sum(writes) == 201 > len(writes)
    await server.settle()
    assert server.outcome(reply.request_id) == ("completed", None, 200, 200)


def test_only_a_crowd_of_streams_waits_between_writes():
    pace = StreamPacer()
    gaps = [pace.gap(request) for request in range(1000)]
    assert (gaps[23], gaps[24], gaps[-1]) == (0, 0.01, 0.1)
    for request in range(1, 1000):
        pace.leave(request)
    assert pace.gap(0) == 0


async def test_without_g7_the_log_still_says_whose_output_went_where(serve):
    server = await serve(parts={"delivery": Trusting()})
    tamper_with_outputs(server, lambda output: dataclasses.replace(output, holder=Holder(99, 0, 0)))
    assert (await server.complete()).status == 200
    assert server.sql("SELECT producer FROM audit_deliveries") == [(99,)]


async def test_ids_from_a_client_are_never_used(server):
    headers = {"x-request-id": "mine", "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    replies = await asyncio.gather(*(server.complete([n], headers=headers) for n in (5, 6, 5)))
    assert len({reply.request_id for reply in replies} - {"mine"}) == 3
    first, second, again = (reply.json["choices"][0]["text"] for reply in replies)
    assert first == again != second


async def test_every_token_that_a_client_sees_is_already_in_the_log(server):
    server.says(" a" * 60)
    seen = 0
    async with server.open(
        "POST", "/v1/completions", json={"prompt": [7] * 20, "max_tokens": 60, "stream": True}
    ) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                seen += 1
                assert server.sql("SELECT count(*) FROM audit_deliveries") == [(1,)]
                [(read,)] = server.sql("SELECT max(position + slot_count) FROM page_events WHERE kind = 'read'")
                assert read >= 20 + seen - 1
    assert seen == 60


async def test_while_the_log_is_locked_output_is_held_and_new_requests_get_503(server, monkeypatch):
    script = server.says("held back")
    script.allowed.clear()
    running = asyncio.create_task(server.complete(stream=True))
    await eventually(lambda: server.sql("SELECT * FROM audit_requests"))

    with closing(sqlite3.connect(server.database.file, isolation_level=None)) as intruder:
        intruder.execute("BEGIN IMMEDIATE")
        monkeypatch.setattr("tenure.engine.audit.log.writer._STALL_SECONDS", 2)
        script.allowed.set()
        for _ in range(2):  # the first finds out, and the second is refused at the door
            refused = await server.complete()
            assert (refused.status, refused.error["code"], refused.headers["retry-after"]) == (
                503,
                "audit_log_unavailable",
                "1",
            )
        assert (await server.call("GET", "/ready")).status == 503
        assert (await server.call("GET", "/health")).status == 200
        assert not running.done()

    assert "".join(frame["choices"][0]["text"] for frame in (await running).frames[:-1]) == "held back"
    assert (await server.complete()).status == (await server.call("GET", "/ready")).status == 200


async def test_overflow_gets_503_and_is_logged_as_a_count(serve):
    server = await serve(max_requests=2)
    script = server.says("ok")
    script.allowed.clear()
    running = [asyncio.create_task(server.complete()) for _ in range(2)]
    await eventually(lambda: len(server.sql("SELECT * FROM audit_requests")) == 2)
    refused = [await server.complete(stream=True) for _ in range(3)]
    script.allowed.set()

    assert {(r.status, r.error["code"], r.headers["retry-after"]) for r in refused} == {(503, "overloaded", "1")}
    assert [reply.status for reply in await asyncio.gather(*running)] == [200, 200]
    server.service.intake.refusals.flush()
    await server.settle()
    assert len(server.sql("SELECT * FROM audit_requests")) == 2
    assert server.sql("SELECT sum(detail ->> 'count') FROM audit_notes WHERE kind = 'refusals'") == [(3,)]


@pytest.mark.parametrize("stream", [False, True])
async def test_pages_of_a_client_that_hangs_up_are_freed_after_the_running_step_and_not_before(server, stream):
    script = server.says("never heard")
    script.allowed.clear()
    request = asyncio.create_task(server.complete(stream=stream))
    await eventually(lambda: server.sql("SELECT * FROM page_events WHERE pool = 'prefill'"))
    request.cancel()
    await eventually(lambda: server.sql("SELECT outcome, delivered_tokens FROM audit_outcomes") == [("cancelled", 0)])
    assert server.sql("SELECT kind FROM page_events WHERE pool = 'prefill'") == [("allocate",)]

    script.allowed.set()
    await server.settle()
    assert server.sql("SELECT count(*) FROM page_events WHERE kind = 'scrub'") == [(2,)]


async def test_a_request_is_one_trace_with_a_span_for_each_stage(server):
    reply = await server.complete(headers={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"})
    *stages, root = server.spans.get_finished_spans()

    assert [span.name for span in stages] == ["queue", "prefill", "transfer", "log", "decode"]
    assert {span.parent.span_id for span in stages} == {root.context.span_id}
    assert {span.context.trace_id for span in [root, *stages]} == {int("ab" * 16, 16)}
    assert root.attributes["gen_ai.response.id"] == reply.request_id
    assert server.sql("SELECT trace_id FROM audit_requests") == [("ab" * 16,)]


async def test_no_content_and_no_key_reaches_the_database_the_traces_or_the_logs(server, caplog):
    caplog.set_level("DEBUG")
    server.says("ZEBRA-OUTPUT")
    await server.complete("ZEBRA-PROMPT", user="ZEBRA-USER", stop="ZEBRA-STOP")
    await server.complete("x", model="ZEBRA-MODEL")
    await server.complete("x", temperature="ZEBRA-VALUE")
    await server.settle()

    with closing(sqlite3.connect(server.database.file)) as connection:
        stored = "".join(connection.iterdump())
    everything = stored + caplog.text + "".join(span.to_json() for span in server.spans.get_finished_spans())
    assert "ZEBRA" not in everything
    assert server.key not in everything
    [(salt,)] = server.sql("SELECT salt FROM tenants WHERE name = 'acme'")
    assert server.service.audit.digests.user(salt, "ZEBRA-USER") in stored
