"""Streams through HAProxy, which drops a connection that has been idle for 15 seconds."""

import asyncio
import os
import shutil
import socket
import subprocess
import time

import anthropic
import openai
import pytest

from tenure.gateway.protocols import answering
from tests.support.streams import HELPERS
from tests.support.system import require

CONFIG = """
defaults
    mode http
    timeout connect 15s
    timeout client 15s
    timeout server 15s
listen tenure
    bind fd@{listener}
    server tenure {server}
"""


@pytest.fixture
def proxy(server, tmp_path):
    program = require(shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin"), "HAProxy")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = tmp_path / "haproxy.cfg"
        config.write_text(CONFIG.format(listener=listener.fileno(), server=server.url.removeprefix("http://")))
        with subprocess.Popen([program, "-db", "-n", "100", "-f", config], pass_fds=[listener.fileno()]) as process:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            process.terminate()


@pytest.mark.long
async def test_the_sdks_wait_a_minute_for_a_first_token_through_a_proxy_that_drops_silent_streams(
    server, proxy, monkeypatch
):
    script, usual, start = server.says("Good morning"), answering.KEEP_ALIVE_SECONDS, time.monotonic()
    script.allowed.clear()
    try:
        monkeypatch.setattr(answering, "KEEP_ALIVE_SECONDS", 3600)
        dropped = await asyncio.gather(*(helper(proxy, server.key) for helper in HELPERS), return_exceptions=True)
        assert all(isinstance(error, openai.APIStatusError | anthropic.APIStatusError) for error in dropped), dropped
        assert {error.status_code for error in dropped} == {504}
        assert 15 <= time.monotonic() - start < 30

        answering.KEEP_ALIVE_SECONDS = usual
        streams = [asyncio.create_task(helper(proxy, server.key)) for helper in HELPERS]
        ended, _ = await asyncio.wait(streams, timeout=60)
        assert not ended
    finally:
        script.allowed.set()
    assert await asyncio.gather(*streams) == ["Good morning"] * len(HELPERS)
