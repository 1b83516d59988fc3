"""Real faults, against a real server process."""

import asyncio
import json
import os
import random
import shutil
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx2 as httpx
import pytest
import torch

from tests.support.processes import TENURE
from tests.support.system import eventually, require, wait_for


@pytest.fixture
def key(tenure):
    return tenure.json("tenants", "create", "acme")["api_key"]


@contextmanager
def client(server, key):
    with httpx.Client(base_url=server.url, headers={"x-api-key": key}, timeout=60, trust_env=False) as http:
        yield http


def stream(http, **body):
    return http.stream("POST", "/v1/completions", json={"prompt": "Hi", "stream": True, "ignore_eos": True} | body)


def complete(http):
    return http.post("/v1/completions", json={"prompt": "Hi"})


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.long)])
def test_after_kill_9_under_load_every_token_that_was_seen_has_its_record_and_verdict(
    launch, tenure, key, tiny_model, kills
):
    seen, chance = set(), random.Random(0)

    def load(server, seed):
        chance = random.Random(seed)
        with suppress(httpx.TransportError), client(server, key) as http:
            while True:
                with stream(http, prompt=[7] * chance.randint(1, 300), max_tokens=chance.randint(1, 300)) as reply:
                    for line in reply.iter_lines():
                        if line.startswith('data: {"id"'):
                            seen.add(reply.headers["x-request-id"])

    for _ in range(kills):
        server, enough = launch("--model", tiny_model), len(seen) + chance.randint(1, 40)
        with ThreadPoolExecutor(8) as clients:
            loads = [clients.submit(load, server, chance.random()) for _ in range(8)]
            try:
                wait_for(lambda enough=enough: len(seen) >= enough)
                time.sleep(chance.random() / 10)
            finally:
                server.kill()
        assert [done.result() for done in loads] == [None] * 8
    assert launch("--model", tiny_model).stop() == 0

    assert tenure.json("audit", "verify")["problems"] == []
    responses = {row["request_id"]: row for row in tenure.json("audit", "sql", "SELECT * FROM responses")["rows"]}
    assert {row["verdict"] for row in responses.values()} == {"clean"}
    assert [request for request in seen if responses[request]["delivered_tokens"] == 0] == []
    assert any(row["outcome"] == "lost" and row["delivered_tokens"] is None for row in responses.values())
    kinds = tenure.json("audit", "sql", "SELECT kind, count(*) AS n FROM page_events GROUP BY kind")["rows"]
    pages = {row["kind"]: row["n"] for row in kinds}
    assert pages["allocate"] == pages["scrub"] + pages["lost"]


@contextmanager
def locked_database(folder):
    with closing(sqlite3.connect(folder / "tenure.db", isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def full_disk(folder):
    with suppress(OSError), (folder / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    yield
    (folder / "filler").unlink()


@contextmanager
def unwritable_checkpoints(folder):
    """A file in the folder's place, which stops even root."""
    (folder / "checkpoints").rename(folder / "away")
    (folder / "checkpoints").touch()
    yield
    (folder / "checkpoints").unlink()
    (folder / "away").rename(folder / "checkpoints")


@pytest.mark.parametrize(
    ("fault", "message"),
    [(locked_database, "locked"), (full_disk, "disk is full"), (unwritable_checkpoints, "Cannot write a checkpoint")],
)
def test_while_storage_fails_nothing_is_served_unlogged_and_it_recovers_by_itself(
    launch, tenure, tiny_model, fault, message
):
    program, folder = None, tenure.data_dir
    if fault is full_disk:  # a small disk that only the server can see
        require(shutil.which("unshare") and os.geteuid() == 0, "root, to mount")
        folder.mkdir()
        program = (
            "unshare",
            "--mount",
            "sh",
            "-c",
            'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"',
            folder,
            TENURE,
        )
    server = launch("--model", tiny_model, "--quickstart", program=program)
    if fault is full_disk:
        folder = Path(f"/proc/{server.process.pid}/root{folder}")

    with client(server, server.printed("tenant key")) as http:
        replies = [complete(http)]
        with fault(folder):
            wait_for(lambda: replies.append(complete(http)) or replies[-1].status_code != 200)
            assert (replies[-1].status_code, replies[-1].json()["error"]["code"]) == (503, "audit_log_unavailable")
            assert http.get("/ready").status_code == 503
            wait_for(lambda: message in server.output)
        wait_for(
            lambda: http.get("/ready").status_code == 200 and (replies.append(complete(http)) or replies[-1].is_success)
        )

        for reply in filter(lambda reply: reply.is_success, replies):
            assert http.get(f"/v1/receipts/{reply.json()['id']}").json()["verdict"] == "clean"
    headers = {"x-api-key": server.printed("admin key")}
    assert (
        httpx.get(f"{server.printed('admin')}/admin/audit/verify", headers=headers, trust_env=False).json()["problems"]
        == []
    )


def test_sigterm_fails_ready_lets_streams_finish_and_leaves_a_closed_checkpointed_log(launch, tenure, key, tiny_model):
    server = launch("--model", tiny_model, "--drain-seconds", 200)
    with client(server, key) as http, stream(http, max_tokens=2000) as reply:
        lines = reply.iter_lines()
        next(lines)
        server.process.terminate()
        wait_for(lambda: http.get("/ready").status_code == 503)
        assert complete(http).json()["error"]["code"] == "shutting_down"
        *_, last, done = filter(None, lines)
    assert (json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"], done) == ("length", "data: [DONE]")
    assert server.process.wait(60) == 0
    verdict = tenure.json("audit", "verify")
    assert (verdict["problems"], verdict["evidence"]["caveats"]) == ([], [])


def test_the_command_stops_a_running_server(launch, tenure, key, tiny_model):
    server = launch("--model", tiny_model)
    with client(server, key) as http:
        for action, status in [("disable", 503), ("enable", 200)]:
            tenure("models", action)
            wait_for(lambda status=status: complete(http).status_code == status)


async def test_a_nan_in_one_requests_pages_fails_that_request_only(serve, tiny_model):
    server, poisoned = await serve(model=str(tiny_model)), threading.Event()
    options = {"max_tokens": 200, "ignore_eos": True, "seed": 1}
    expected = (await server.complete("innocent", **options)).json["choices"]
    model, kv = server.runtime.executors["decode"].runner, server.runtime.executors["decode"].memories[0].kv

    class Poisoning:
        def run(self, runs):
            if len(runs) == 2 and not poisoned.is_set():
                kv[next(run for run in runs if run.tenant == "other").tables[0][0].page] = torch.nan
                poisoned.set()
            return model.run(runs)

    server.runtime.executors["decode"].runner, other = Poisoning(), server.tenant("other")
    await server.service.controls.reloaded()
    innocent, victim = await asyncio.gather(
        server.complete("innocent", **options), server.complete(key=other, **options)
    )
    assert (victim.status, victim.error["code"], innocent.json["choices"]) == (500, "model_error", expected)
    await server.settle()
    assert not kv.view(torch.uint8).any()


@pytest.mark.parametrize("streamed", [True, False])
async def test_a_client_that_stops_reading_is_dropped(serve, streamed):
    server = await serve(prefill_pool_tokens=4096, decode_pool_tokens=4096, client_timeout_seconds=0.2)
    server.says([49151] * 4000)
    vars(server.service.models.find())["name"] += "." * (
        3000 if streamed else 10**7
    )  # more output than the sockets' buffers can hide
    body = json.dumps({"prompt": "Hi", "max_tokens": 4000, "stream": streamed})
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as deaf:
        head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-api-key: {server.key}\r\ncontent-length: {len(body)}"
        deaf.sendall(f"{head}\r\n\r\n{body}".encode())
        # An outcome is logged before the last output is sent, which for a whole response is all of it.
        outcome = "cancelled" if streamed else "completed"
        await eventually(lambda: server.sql("SELECT outcome FROM audit_outcomes") == [(outcome,)])
        await eventually(lambda: not server.service.intake.in_flight)
        await server.settle()
        deaf.settimeout(10)
        with deaf.makefile("rb") as received:
            assert len(await asyncio.to_thread(received.read)) < 10**7  # it ends early, so the connection was closed
