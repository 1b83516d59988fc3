"""The export for a SIEM, and the view admin_actions."""

import asyncio
import json
import subprocess

import jsonschema
import pytest
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from tenure.engine.audit.export import feed, ocsf
from tenure.engine.audit.log import control
from tenure.engine.audit.records.actions import ClockStepped, ModelDisabled
from tenure.gateway.tenancy import accounts, keys
from tenure.ops.storage.opening import open_database
from tests.support.archives import archive, ask, expire
from tests.support.databases import query
from tests.support.incidents import stage_incident
from tests.support.processes import TENURE, environment


def exported(settings, after=None):
    events = []
    ask(settings, feed.export, after, events.extend, pytest.fail, False)
    return events


def ids(events):
    return [event["id"] for event in events]


def test_from_any_cursor_the_rest_follows_with_nothing_skipped_or_repeated(tmp_path, database_url, monkeypatch):
    first = stage_incident(tmp_path, database_url, waves=12)
    monkeypatch.setattr(feed, "BATCH_EVENTS", 7)
    events = exported(first.settings)
    responses = [event for event in events if event["kind"] == "response"]
    assert sorted(event["request_id"] for event in responses) == sorted(reply.request_id for reply in first.replies)
    assert {event["request_id"]: event["source_tenants"] for event in responses if event["affected"]} == first.leaks
    assert len(set(ids(events))) == len(events)

    for index in [*range(0, len(events), 9), len(events) - 1]:
        assert ids(exported(first.settings, events[index]["cursor"])) == ids(events[index + 1 :])
    archive(first.settings)
    assert [event["kind"] for event in exported(first.settings, events[-1]["cursor"])] == ["segment_archived"]


@pytest.mark.timeout(120)
def test_an_export_ends_although_its_cursor_names_a_chain_that_the_log_never_had(incident):
    cursor = exported(incident.settings)[-1]["cursor"]
    assert exported(incident.settings, f"{cursor}.999999-0") == []


async def test_a_follower_that_is_killed_goes_on_from_its_last_cursor_across_a_restart(launch, tenure, tiny_model):
    key, seen, sent = tenure.json("tenants", "create", "acme")["api_key"], [], []
    for _ in range(2):
        server = launch("--model", tiny_model)
        resume = ["--after", seen[-1]["cursor"]] if seen else []
        command = [TENURE, "audit", "export", "--follow", *resume, "--data-dir", tenure.data_dir]
        follower = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, env=environment())
        try:
            sent += [server.sdk(key).completions.create(model=str(tiny_model), prompt="Hi").id for _ in range(3)]
            while not seen or seen[-1].get("request_id") != sent[-2]:
                seen.append(json.loads(await asyncio.wait_for(follower.stdout.readline(), 120)))
        finally:
            follower.kill()
            await follower.wait()
        server.kill()
    seen += map(json.loads, tenure("audit", "export", "--after", seen[-1]["cursor"]).stdout.splitlines())

    whole = list(map(json.loads, tenure("audit", "export").stdout.splitlines()))
    assert sorted(ids(seen)) == sorted(ids(whole[:-1]))  # the last is the record of this export
    assert [(e["request_id"], e["verdict"]) for e in seen if e.get("key_id", "canary") != "canary"][:5] == [
        (request_id, "clean") for request_id in sent[:5]
    ]


def test_every_event_is_valid_by_the_published_ocsf_schema(incident, tenure):
    with open_database(incident.settings, create=False) as database, control.change(database, "test") as change:
        keys.revoke(change, accounts.create_admin(change, "ops", keys.Role.AUDITOR).key_id, admin=True)
        change.record(ClockStepped(chain=13, milliseconds=5000))
    archive(incident.settings)
    events = list(map(json.loads, tenure("audit", "export", "--format", "ocsf").stdout.splitlines()))

    schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(ocsf.VERSION))
    classes = {event["class_uid"] for event in events}
    assert classes == {2004, 3004, 6002, 6003}
    for uid in classes:
        own = [event for event in events if event["class_uid"] == uid]
        name, profiles = schema.lookup_class_name_from_uid(uid), own[0]["metadata"].get("profiles", [])
        validator = jsonschema.Draft202012Validator(schema.get_class_schema(name, profiles))
        for event in {(e["type_uid"], e["severity_id"], e["metadata"]["event_code"]): e for e in own}.values():
            validator.validate(event)
        assert not validator.is_valid(own[0] | {"severity_id": 77})
    assert {event["finding_info"]["uid"] for event in events if event["severity_id"] == 5} >= incident.leaks.keys()


def test_an_export_calls_nothing_clean_that_is_damaged_or_has_expired(incident, tenure):
    def verdicts(**options):
        return {json.loads(line).get("verdict") for line in tenure("audit", "export", **options).stdout.splitlines()}

    assert "clean" in verdicts()
    archive(incident.settings)
    (file := next(incident.settings.data_dir.glob("archive/*.parquet"))).rename(aside := file.with_suffix(".aside"))
    assert "clean" not in verdicts(status=1)
    aside.rename(file)
    expire(incident.settings)
    assert "clean" not in verdicts()


def test_a_cursor_that_is_not_this_logs_is_refused(incident, tenure):
    cursor = exported(incident.settings)[-1]["cursor"]
    log, seq, time = cursor.split(".")[:3]
    for wrong, named in {
        "17": "not a cursor",
        f"abc.{seq}.{time}": "from the log",
        f"{log}.{seq}.1": "restored",
    }.items():
        assert named in tenure("audit", "export", "--after", wrong, status=2).stderr


def test_admin_actions_say_who_changed_what_and_when(any_database):
    name = 'Zoë\'s "shop"'
    with control.change(any_database, "an operator") as change:
        key = accounts.create_tenant(change, name, {"rpm": 5})
        keys.revoke(change, key.key_id, admin=False)
        change.record(ModelDisabled(model="m", reason="\0 \ud800 \\u0000"))
    rows = query(any_database, "SELECT actor, action, subject, detail, time FROM admin_actions ORDER BY seq")
    assert [row[:3] for row in rows] == [
        ("an operator", "tenant_created", name),
        ("an operator", "key_created", name),
        ("an operator", "key_revoked", key.key_id),
        ("an operator", "model_disabled", "m"),
    ]
    switches = {"prefix_cache": True, "speculation": True, "user_caches": "divided", "models": "all"}
    assert json.loads(rows[0].detail) == {"tenant": name, "rpm": 5, **switches}
    assert rows[0].time.endswith("Z")
