"""`tenure serve` as a process, used as its first screen says."""

import json
import shutil
import sqlite3
import subprocess
import sys
from collections import defaultdict
from contextlib import closing

import openai
import pytest

from tests.support.models import NATIVE, REAL_MODEL
from tests.support.processes import TENURE
from tests.support.system import require


def sql(tenure, statement, *parameters):
    with closing(sqlite3.connect(tenure.data_dir / "tenure.db")) as connection:
        return connection.execute(statement, parameters).fetchall()


def test_the_printed_curl_line_and_key_work_and_the_log_has_each_pages_whole_life(launch, tenure):
    require(shutil.which("curl"), "curl")
    require(NATIVE, "a C compiler, to build the native kernels")
    # How many steps drafts save depends on the machine's speed.
    server = launch("--quickstart", "--speculate", "off", program=[TENURE])
    assert server.printed("kernels").startswith("native")
    assert server.printed("window") == "2048 tokens"

    stream = subprocess.run(
        "curl " + server.printed("curl"), shell=True, capture_output=True, text=True, check=True
    ).stdout
    chunks = [json.loads(line.removeprefix("data: ")) for line in stream.splitlines() if line.startswith("data: {")]
    assert "Paris" in "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)

    with server.sdk(server.printed("tenant key")) as sdk:
        assert sdk.models.list().data[0].max_model_len == 2048
        question = [{"role": "user", "content": "What is the capital of Japan?"}]
        reply = sdk.chat.completions.create(model=REAL_MODEL, messages=question, temperature=0, max_tokens=20)
    assert "Tokyo" in reply.choices[0].message.content
    assert "Another server is using" in tenure("serve", "--port", 0, "--admin-port", 0, status=1).stderr
    assert server.stop() == 0

    lives = defaultdict(list)
    events = """SELECT pool, page, kind FROM page_events WHERE request_id = ? AND tenant = 'default'
                ORDER BY seq, kind DESC, page"""
    for pool, page, kind in sql(tenure, events, reply.id):
        lives[pool, page].append(kind)
    assert list(lives.values()) == [
        ["allocate", "receive", "read", "release", "scrub"],
        ["allocate", "receive", "write", "read", "write", "read", "release", "scrub"],
        ["allocate", "write", "read", "send", "unshare", "release", "scrub"],  # full, so it stayed in the cache
        ["allocate", "write", "read", "send", "release", "scrub"],
    ]
    assert not (tenure.data_dir / "tenure.db-wal").exists()


def test_after_a_kill_the_next_start_logs_what_was_lost_and_mints_no_key(launch, tenure, tiny_model):
    key = tenure.json("tenants", "create", "acme")["api_key"]
    server = launch("--model", tiny_model)
    with server.sdk(key) as sdk:
        stream = sdk.chat.completions.create(
            model=str(tiny_model),
            messages=[{"role": "user", "content": "Hi"}],
            stream=True,
            extra_body={"ignore_eos": True},
        )
        request_id = next(stream).id
        server.kill()

    server = launch("--model", tiny_model, "--quickstart")
    assert "tnr_" not in server.output
    assert "keys create acme" in server.output
    assert sql(tenure, "SELECT outcome, delivered_tokens FROM responses WHERE tenant = 'acme'") == [("lost", None)]
    ends = (
        "SELECT sum(kind = 'allocate'), sum(kind = 'scrub'), sum(kind = 'lost') FROM page_events WHERE request_id = ?"
    )
    [(allocated, scrubbed, lost)] = sql(tenure, ends, request_id)
    assert allocated == scrubbed + lost > scrubbed


def test_at_shutdown_a_stream_that_outlasts_the_drain_gets_an_error_frame(launch, tenure, tiny_model):
    key = tenure.json("tenants", "create", "acme")["api_key"]
    server = launch("--model", tiny_model, "--drain-seconds", 0, "--kernels", "reference")
    with server.sdk(key) as sdk:
        stream = sdk.chat.completions.create(
            model=str(tiny_model),
            messages=[{"role": "user", "content": "Hi"}],
            stream=True,
            extra_body={"ignore_eos": True},
        )
        next(stream)
        assert server.stop() == 0
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
    assert sql(tenure, "SELECT sum(kind = 'allocate') - sum(kind = 'scrub') FROM page_events") == [(0,)]
    assert sql(tenure, "SELECT kind FROM audit_notes WHERE chain = 0 ORDER BY seq DESC LIMIT 1") == [("chain_closed",)]


def test_without_the_native_kernels_it_serves_on_the_reference_and_says_so(launch, tenure, tiny_model):
    unbuilt = "import sys; sys.modules['tenure.kernels.cpu._native'] = None; from tenure.ops.cli import main; main()"
    server = launch("--model", tiny_model, program=(sys.executable, "-c", unbuilt))
    assert "native kernels were not built" in server.output
    assert server.printed("kernels").startswith("reference")
    assert "tnr_" not in server.output
    with server.sdk(tenure.json("tenants", "create", "acme")["api_key"]) as sdk:
        assert (
            sdk.completions.create(model=str(tiny_model), prompt="Hi", max_tokens=3, seed=1).usage.completion_tokens
            == 3
        )
