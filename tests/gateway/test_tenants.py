import asyncio
import json
from urllib.parse import quote

import pytest

from tenure.gateway.tenancy import accounts
from tests.support.system import eventually

NAME = "Zoë/{1} <b>&100%"
PATH = f"/admin/tenants/{quote(NAME, safe='')}"


async def status(server, key):
    return (await server.call("GET", "/v1/models", key=key)).status


async def test_a_tenants_life_over_http_is_on_the_record_with_who_did_it(serve, database_url):
    server = await serve(database_url=database_url)
    first = (await server.ask("POST", "/admin/tenants", name=NAME, rpm="10k", weight=2.5)).json
    await server.ask("PATCH", "/admin/defaults", rpm=5, tpm=900)
    shown = (await server.ask("PATCH", PATH, rpm=None, max_concurrent=4)).json
    assert [shown[name] for name in ("rpm", "tpm", "max_concurrent", "weight")] == [5, 900, 4, 2.5]
    assert shown["own_limits"] == ["max_concurrent", "weight"]

    second = (await server.ask("POST", f"/admin/keys/{first['key_id']}/rotate", grace="1h")).json
    third = (await server.ask("POST", f"/admin/keys/{second['key_id']}/rotate")).json
    assert [await status(server, key["api_key"]) for key in (first, second, third)] == [200, 401, 200]
    await server.ask("POST", f"/admin/keys/{first['key_id']}/revoke")
    await server.ask("POST", f"{PATH}/suspend")
    assert [await status(server, key["api_key"]) for key in (first, third)] == [401, 403]
    await server.ask("POST", f"{PATH}/resume")
    assert await status(server, third["api_key"]) == 200
    keys = (await server.ask("GET", f"/admin/keys?tenant={quote(NAME)}")).json["keys"]
    assert [key["status"] for key in keys] == ["revoked", "expired", "active"]

    notes = server.sql("SELECT action, detail FROM admin_actions WHERE actor LIKE 'the operator (key_%' ORDER BY seq")
    assert [kind for kind, _ in notes] == [
        *("tenant_created", "key_created", "defaults_updated", "tenant_updated"),
        *("key_expiry_set", "key_created", "key_rotated"),
        *("key_expiry_set", "key_expired", "key_created", "key_rotated"),
        *("key_revoked", "tenant_suspended", "tenant_resumed"),
    ]
    assert json.loads(notes[3].detail) == {"tenant": NAME, "rpm": "default", "max_concurrent": 4}


async def test_a_key_stops_at_its_expiry_with_no_change_to_wait_for(server, monkeypatch):
    key = (await server.ask("POST", "/admin/keys", tenant="acme", expires="30d")).json
    expires = server.sql("SELECT expires, created FROM api_keys WHERE expires IS NOT NULL")[0]
    assert expires[0] - expires[1] == pytest.approx(30 * 86_400_000, abs=60_000)
    for now, expected in ((expires[0] - 1, 200), (expires[0], 401)):
        monkeypatch.setattr("tenure.gateway.tenancy.controls.now_ms", lambda now=now: now)
        assert await status(server, key["api_key"]) == expected


@pytest.mark.parametrize(
    ("method", "path", "body", "expected", "words"),
    [
        ("POST", "/admin/tenants", {"name": "acme"}, 409, "already exists"),
        ("POST", "/admin/tenants", {"name": "_x"}, 400, "cannot be a name"),
        ("POST", "/admin/tenants", {"name": "x", "rmp": 5}, 400, "rmp"),
        ("POST", "/admin/tenants", {"name": "x", "weight": 0}, 400, "weight is 0"),
        ("POST", "/admin/tenants", {}, 400, "name"),
        ("PATCH", "/admin/tenants/x%00", {"rpm": 5}, 404, "no tenant"),
        ("POST", "/admin/keys", {"tenant": "acme", "expires": "2001-01-01"}, 400, "in the past"),
        ("POST", "/admin/keys/key_0/rotate", {}, 404, "No tenant key"),
        ("GET", "/admin/usage?tenant=acne", {}, 400, "no tenant"),
    ],
)
async def test_a_mistake_is_named_and_changes_nothing(server, method, path, body, expected, words):
    reply = await server.ask(method, path, **body)
    assert (reply.status, words in reply.error["message"]) == (expected, True)
    assert [tenant["tenant"] for tenant in (await server.ask("GET", "/admin/tenants")).json["tenants"]] == ["acme"]


async def test_suspension_ends_a_tenants_requests_and_scrubs_its_pages_and_no_one_elses(server):
    other = server.tenant("other")
    script = server.says([100] * 1000)
    for key in (server.key, other):
        await server.complete([7] * 100, key=key, max_tokens=1)
    script.allowed.clear()
    calls = [asyncio.create_task(server.complete([8] * 40, key=key, max_tokens=50)) for key in (server.key, other)]
    await eventually(lambda: server.service.intake.in_flight == 2)

    server.change(accounts.set_suspended, "acme", True)
    assert (await calls[0]).error["code"] == "tenant_suspended"
    script.allowed.set()
    assert (await calls[1]).json["usage"]["completion_tokens"] == 50
    await eventually(lambda: {t for w in server.engine.workers() for _, t, _ in w.runs} == {None, "other"})
    await server.service.audit.log.settled()
    balance = "SELECT sum(kind = 'allocate'), sum(kind = 'scrub') FROM page_events WHERE tenant = 'acme'"
    assert len(set(server.sql(balance)[0])) == 1
