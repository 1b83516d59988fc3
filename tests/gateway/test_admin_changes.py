"""Changes on the admin port that must not undo, hide or shorten one another."""

import json
from datetime import datetime, timedelta

import pytest

from tenure.engine.audit.log import switch


async def patch(server, path, etag, **body):
    return await server.call("PATCH", path, key=server.operator, headers={"if-match": etag}, json=body)


@pytest.mark.parametrize(
    ("path", "theirs"),
    [
        ("/admin/tenants/acme", {"rpm": 5}),
        ("/admin/tenants/acme", {"rpm": "unlimited"}),
        ("/admin/tenants/acme", {"models": ["other"]}),
        ("/admin/tenants/acme", {"isolate_users": True}),
        ("/admin/defaults", {"rpm": 5}),
    ],
)
async def test_an_edit_of_settings_that_have_changed_since_they_were_read_is_refused(serve, database_url, path, theirs):
    server = await serve(database_url=database_url)
    etag = (await server.ask("GET", path)).headers["etag"]
    await server.complete(max_tokens=1)  # usage is no change of the settings
    saved = await patch(server, path, etag, **theirs)
    assert saved.status == 200

    refused = await patch(server, path, etag, tpm=900)
    assert (refused.status, refused.error["code"]) == (412, "stale_edit")
    assert "The last change was by the operator (key_" in refused.error["message"]
    assert (await server.ask("GET", path)).json["tpm"] is None
    assert (await patch(server, path, saved.headers["etag"], tpm=900)).json["tpm"] == 900


async def lifetime(server, key_id):
    [key] = [key for key in (await server.ask("GET", "/admin/keys")).json["keys"] if key["key_id"] == key_id]
    span = key["expires_at"] and datetime.fromisoformat(key["expires_at"]) - datetime.fromisoformat(key["created_at"])
    return span and round(span / timedelta(days=1))


@pytest.mark.parametrize(
    ("created_with", "then", "days"),
    [
        ("never", [("rotate", {"grace": "1h"})], None),
        ("never", [("expire", {"at": "90d"})], 90),
        ("never", [("expire", {"at": "90d"}), ("rotate", {"grace": "1h"})], 90),
        ("30d", [("expire", {"at": "1h"})], 30),
        ("30d", [], 30),
        ("30d", [("rotate", {"grace": "1h"}), ("rotate", {"grace": "10m"})], 30),
        ("30d", [("expire", {"at": "90d"}), ("rotate", {"grace": "1h"})], 90),
        ("30d", [("expire", {"at": "never"}), ("rotate", {"grace": "1h"})], 30),
    ],
)
async def test_a_successor_gets_the_full_lifetime_and_never_a_grace_period(server, created_with, then, days):
    key_id = (await server.ask("POST", "/admin/keys", tenant="acme", expires=created_with)).json["key_id"]
    for action, body in then:
        assert (await server.ask("POST", f"/admin/keys/{key_id}/{action}", **body)).status < 300
    successor = (await server.ask("POST", f"/admin/keys/{key_id}/rotate", grace="5m")).json
    assert await lifetime(server, successor["key_id"]) == days
    assert (successor["expires_at"] is None) == (days is None)


def test_the_command_line_shows_a_grace_period_and_does_not_pass_it_on(tenure):
    key_id = tenure.json("tenants", "create", "acme")["key_id"]
    *_, last = (tenure.json("keys", "rotate", key_id, "--grace", "1h") for _ in range(2))
    listed = [
        (key["status"], key["replaced_by"], bool(key["expires_at"])) for key in tenure.json("keys", "list")["keys"]
    ]
    assert listed == [("active", last["key_id"], True), ("active", None, False), ("active", None, False)]


async def test_the_switch_shows_who_when_and_why_until_it_is_enabled(serve, database_url, caplog):
    server, reason = await serve(database_url=database_url), "a customer's\0 report\nERROR forged"
    await server.ask("POST", "/admin/models/disable", reason=reason)
    server.change(switch.disable, None, "maintenance")
    assert "\nERROR forged" not in caplog.text
    await server.service.controls.reloaded()

    monitor = server.admin("monitor")
    [model] = (await server.call("GET", "/admin/models", key=monitor)).json["models"]
    [first] = model["earlier"]
    assert (model["enabled"], model["reason"], model["disabled_by"]) == (False, "maintenance", "test")
    assert (first["reason"], first["disabled_by"][:17]) == (reason, "the operator (key")
    times = server.sql("SELECT time FROM admin_actions WHERE action = 'model_disabled' ORDER BY seq")
    assert times == [(first["disabled_at"],), (model["disabled_at"],)]
    assert reason not in (await server.complete()).text

    unaware = await server.ask("POST", "/admin/models/enable", disabled_at=first["disabled_at"])
    assert (unaware.status, unaware.error["message"].endswith("maintenance")) == (412, True)
    aware = await server.ask("POST", "/admin/models/enable", reason="It is fixed.", disabled_at=model["disabled_at"])
    [model] = aware.json["models"]
    assert (model["enabled"], model["reason"], model["disabled_at"], model["earlier"]) == (True, None, None, [])
    [(detail,)] = server.sql("SELECT detail FROM admin_actions WHERE action = 'model_enabled'")
    assert json.loads(detail)["reason"] == "It is fixed."


@pytest.mark.parametrize("body", [{"reason": 4711}, {"reason": "4711", "new_baseline": "maybe"}])
async def test_a_flaw_in_one_field_loses_neither_the_reason_nor_the_model(serve, body):
    server = await serve(models=[{"model": "weightless", "name": name} for name in ("a", "b")])
    models = (await server.ask("POST", "/admin/models/disable", model="a", **body)).json["models"]
    assert [model["reason"] for model in models] == ["4711", None]


@pytest.mark.parametrize(
    ("method", "path", "body", "param"),
    [
        ("GET", "/admin/audit/affected?since=08/09", {}, "since"),
        ("GET", "/admin/audit/affected?since=1h&until=2h", {}, "until"),
        ("GET", "/admin/audit/find?model=other", {}, "model"),
        ("GET", "/admin/audit/find?key_id=tnr_secret", {}, "key_id"),
        ("GET", "/admin/audit/find?trace_id=12", {}, "trace_id"),
        ("GET", "/admin/usage?by=colour", {}, "by"),
        ("POST", "/admin/tenants", {"name": "acme"}, "name"),
        ("POST", "/admin/tenants", {"name": "x", "rpm": 5, "tpm": "lots"}, "tpm"),
        ("POST", "/admin/keys", {"tenant": "acme", "expires": "2001-01-01"}, "expires"),
        ("POST", "/admin/roster", {"pool": "decode", "tenant": "acne"}, "tenant"),
        ("POST", "/admin/audit/holds", {"name": "case", "until": "whenever"}, "until"),
    ],
)
async def test_an_error_names_the_parameter_at_fault(server, method, path, body, param):
    assert (await server.ask(method, path, **body)).error["param"] == param


async def test_a_snapshot_is_refused_if_it_could_fill_the_disk(server, monkeypatch):
    monkeypatch.setattr(server.database, "size", lambda: 10**18)
    reply = await server.ask("GET", "/admin/audit/snapshot")
    assert (reply.status, "on another disk" in reply.error["message"]) == (409, True)
