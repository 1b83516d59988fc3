"""Base URLs, compressed bodies, bad HTTP and browsers."""

import asyncio
import json
import sys

import pytest

from tests.support.servers import HELLO

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BODY = {"messages": HELLO, "max_tokens": 2}
APP = "https://app.example.com"


async def test_a_base_url_as_people_paste_it_is_served_behind_the_same_key_or_gets_advice(server):
    for path in ("/chat/completions", "/v1/v1/messages", "/v1//chat/completions", "/v1/messages/", "/api/v1/messages"):
        assert (await server.call("POST", path, json=BODY)).status == 200, path
        assert (await server.call("POST", path, json=BODY, key="wrong")).status == 401
    assert [(await server.call("GET", path)).status for path in ("/models", "/v1/models/", "/models/x")] == [
        200,
        200,
        404,
    ]
    assert (await server.call("POST", "/v1/v1/messages", json={})).json["type"] == "error"
    twice = await server.call("POST", "/v1/chat/completions/chat/completions", json=BODY)
    assert (twice.status, "http://HOST:PORT/v1 for an OpenAI client" in twice.error["message"]) == (404, True)


async def test_a_body_in_zstd_is_read_within_the_size_limit(server):
    async def sent(data, encoding="zstd"):
        return await server.call("POST", "/v1/chat/completions", data=data, headers={"content-encoding": encoding})

    assert (await sent(zstd.compress(json.dumps(BODY).encode()))).status == 200
    assert (await sent(zstd.compress(b" " * 50_000_000))).error["code"] == "request_too_large"
    for encoding in ("zstd", "br", "gzip", "compress"):
        reply = await sent(b"not compressed at all", encoding)
        assert (reply.status, reply.error["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize(
    "start", [b"NOT HTTP", b"GET / HTTP/1.1\r\nauthorization : tnr_secret", b"GET /" + b"a" * 9000]
)
async def test_bad_http_gets_json_and_is_not_logged(server, caplog, start):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(server.url.rpartition(":")[2]))
    writer.write(start + b"\r\n\r\n")
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert (head.split()[1], json.loads(body)["error"]["code"]) == (b"400", "invalid_http")
    assert "tnr_secret" not in caplog.text


async def test_only_a_listed_origin_may_call_from_a_browser(serve, tmp_path):
    async def preflight(server, url, origin):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "x-api-key",
        }
        async with server.http.options(url, headers=headers) as reply:
            return reply.status, *(reply.headers.get(f"access-control-allow-{name}") for name in ("origin", "headers"))

    server, closed = (
        await serve(cors_origins=f"{APP.upper()}:443/, http://localhost:3000"),
        await serve(data_dir=tmp_path / "other"),
    )
    assert await preflight(server, f"{server.url}/v1/messages", APP) == (204, APP, "x-api-key")
    assert await preflight(server, f"{server.url}/v1/messages", f"{APP}.evil.test") == (403, None, None)
    assert await preflight(server, f"{server.admin_url}/admin/tenants", APP) == (401, None, None)
    assert await preflight(closed, f"{closed.url}/v1/messages", APP) == (403, None, None)
    for key, stream, status in ((None, True, 200), ("wrong", False, 401)):
        reply = await server.complete(key=key, stream=stream, headers={"origin": APP})
        assert (reply.status, reply.headers["access-control-allow-origin"], reply.headers["vary"]) == (
            status,
            APP,
            "origin",
        )
    assert "access-control-allow-origin" not in (await server.complete(headers={"origin": "null"})).headers


@pytest.mark.parametrize(("path", "needs"), [("/embed", "at /v1/embeddings"), ("/v1/audio/speech", "a speech model")])
async def test_a_route_for_another_kind_of_model_says_so_and_does_not_blame_the_base_url(server, path, needs):
    reply = await server.call("POST", path, json={"input": "Hello"})
    assert (reply.status, "base URL" in reply.error["message"]) == (404, False)
    assert needs in reply.error["message"]
