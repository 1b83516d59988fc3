"""Forensics beside a live server: receipts, the admin routes, and the kill switch."""

import asyncio
import json
import multiprocessing
import random
import re
import subprocess
import threading
from contextlib import closing

import pytest

from tenure.engine.audit.evidence.secret_keys import load_public_keys
from tenure.engine.audit.questions import Inquiry
from tenure.engine.audit.receipts.documents import Receipt
from tenure.engine.audit.records.signing import check_signature
from tenure.gateway.admin_port import admin_app
from tenure.ops.drill import broken
from tenure.ops.serving.replayer import Replayer
from tenure.ops.settings import Settings
from tenure.verify.errors import BadSignature
from tests.support.processes import Command
from tests.support.system import eventually


@pytest.fixture
async def leaky(serve):
    return await serve(parts={"guards": broken.only()}, context_window=256, prefill_pool_tokens=64)


async def leak(server):
    await server.complete([7] * 60, key=server.tenant(f"victim {random.random()}"))
    await server.settle()
    return await server.complete([8] * 100)


async def test_a_receipt_is_final_signed_and_shows_nothing_of_others(server, tmp_path):
    reply = await server.complete([5, 6, 7], max_tokens=4)
    receipt = await server.call("GET", f"/v1/receipts/{reply.request_id}")
    (tmp_path / "keys.pem").write_text((await server.call("GET", "/v1/signing-keys")).text)
    keys = load_public_keys([tmp_path / "keys.pem"])

    statement = check_signature(json.dumps(receipt.json, indent=4).encode("utf-16"), keys, Receipt).fields()
    assert (statement["verdict"], statement["outcome"], statement["tenant"]) == ("clean", "completed", "acme")
    assert {name: n for name, n in statement.items() if type(n) is int and name != "seed"} == {
        "prompt_tokens": 3,
        "delivered_tokens": 4,
    }
    for forged in (receipt.text.replace("clean", "blank"), '{"verdict": "blank", ' + receipt.text[1:], "[]", "{"):
        with pytest.raises(BadSignature):
            check_signature(forged, keys, Receipt)


async def test_anyone_elses_id_is_as_unknown_as_none(server):
    reply, other = await server.complete(), server.tenant("other")
    theirs, none = [await server.call("GET", f"/v1/receipts/{i}", key=other) for i in (reply.request_id, "req_%00")]
    assert (theirs.status, theirs.text) == (404, none.text)


async def test_ordinary_traffic_with_aborts_and_preemption_is_all_clean(serve):
    server, chance = (
        await serve(prefill_pool_tokens=128, decode_pool_tokens=256, page_size=8, chunk_tokens=20),
        random.Random(0),
    )
    keys = [server.tenant(f"tenant {n}") for n in range(3)]
    requests = [
        asyncio.create_task(
            server.complete([n % 3] * chance.randint(1, 60), key=chance.choice(keys), max_tokens=60, stream=n % 2)
        )
        for n in range(120)
    ]
    for n in range(0, 100, 3):
        await asyncio.wait([requests[n]])
        chance.choice(requests[n:]).cancel()
    await asyncio.wait(requests)
    await server.settle()

    auditor = server.admin("auditor")
    answer = (await server.call("GET", "/admin/audit/affected", key=auditor)).json
    assert answer["verdicts"]["clean"] == answer["responses_checked"] > 100
    assert (answer["complete"], answer["evidence"]["caveats"]) == (True, [])
    assert server.sql("SELECT max(attempt) > 0 FROM page_events") == [(True,)]
    assert server.sql("SELECT count(*) > 5 FROM responses WHERE outcome = 'cancelled'") == [(True,)]
    assert (await server.call("GET", "/admin/audit/verify", key=auditor)).json["problems"] == []
    holders = (await server.call("GET", "/admin/audit/page/decode-0/0", key=auditor)).json["holders"]
    assert all(holder["clean_when_taken"] and holder["scrubbed_at"] for holder in holders)


async def test_each_role_may_do_its_part_and_no_more(server):
    routes = {
        (
            route.method,
            re.sub(r"{.*?}", "x", route.resource.canonical.replace("{kind}", "keys").replace("{action}", "resume")),
        )
        for route in admin_app(server.service, None, None).router.routes()
    }
    changes = ("/enable", "/disable", "/tenants", "/keys", "/admins", "/defaults", "/roster", "/adapters")
    changes += ("POST /admin/audit/holds",)
    for role, forbidden in {"monitor": ("/audit/", "/usage", *changes), "auditor": changes, "operator": ()}.items():
        key, refused = server.admin(role), set()
        for route in routes:
            async with server.open(*route, key=key) as response:
                refused |= {route} if response.status == 403 else set()
        assert refused == {route for route in routes if any(part in " ".join(route) for part in forbidden)}


async def test_the_admin_routes_answer_each_question_about_a_leak(leaky):
    reply, key = await leak(leaky), leaky.admin("auditor")

    async def get(path, status=200, **terms):
        answer = await leaky.call("GET", f"/admin/audit/{path}", key=key, params=terms)
        assert answer.status == status, answer.text
        return answer

    [source] = (await get("affected", since="1h")).json["source_tenants"]
    assert (await get("find", verdict="exposed")).json["requests"][0]["request_id"] == reply.request_id
    assert (await get(f"request/{reply.request_id}")).json["sources"][0]["source_tenant"] == source
    assert (await get(f"reached/{source}")).json["requests"][0]["tokens"] == [[1, 74]]
    assert "You were affected" in (await get("report/acme", format="markdown")).text
    assert (await get("sql", query="SELECT tenant FROM exposures", format="csv")).text == "tenant\r\nacme\r\n"
    assert (await leaky.call("GET", f"/v1/receipts/{reply.request_id}")).json["verdict"] == "exposed"

    assert "tennant" in (await get("affected", 400, tennant="acme")).error["message"]
    await get("affected", 400, since="soon")
    await get("request/req_0", 404)
    assert leaky.sql(
        "SELECT DISTINCT actor LIKE 'the auditor (key_%' FROM audit_notes WHERE kind = 'forensic_query'"
    ) == [(1,)]


async def test_the_switch_ends_running_requests_and_refuses_new_ones(server):
    key, script = server.admin("operator"), server.says(" a" * 900)
    async with server.open(
        "POST", "/v1/completions", json={"prompt": "x", "max_tokens": 900, "stream": True}
    ) as response:
        await response.content.readline()
        script.allowed.clear()
        assert not (await server.call("POST", "/admin/models/disable", key=key)).json["models"][0]["enabled"]
        assert '"code":"model_disabled"' in (await response.text()).strip().splitlines()[-1]
    script.allowed.set()
    assert (await server.complete()).status == (await server.call("GET", "/ready")).status == 503

    await server.call("POST", "/admin/models/enable", key=key)
    assert (await server.complete()).status == 200


async def test_each_bad_verdict_trips_the_switch_once(leaky):
    key, controls = leaky.admin("operator"), leaky.service.controls
    for _ in range(2):
        reply = await leak(leaky)
        await eventually(lambda: leaky.service.models.find().switch.reason)
        assert leaky.service.models.find().switch.reason == f"{reply.request_id} was judged exposed"
        assert (await leaky.complete()).error["code"] == "model_disabled"

        await leaky.call("POST", "/admin/models/enable", key=key)
        await leaky.call("GET", "/admin/audit/affected?rebuild=true", key=key)
        assert (await leaky.complete([5])).status == 200
        await leaky.service.audit.auditor.next_round()
        await controls.reloaded()
        assert leaky.service.models.find().switch.reason is None


async def test_a_plain_copy_of_a_live_database_is_flagged_and_clears_nobody(serve, tenure, tmp_path):
    await asyncio.to_thread(tenure, "tenants", "create", "early")
    server = await serve(checkpoint_dir=tmp_path / "elsewhere")
    await server.complete()
    copy = Command(tmp_path / "copy")
    copy.data_dir.mkdir()
    await asyncio.to_thread(subprocess.run, ["cp", server.database.file, copy.data_dir], check=True)

    await asyncio.to_thread(tenure, "audit", "snapshot", tmp_path / "proper")
    assert list((tmp_path / "proper/checkpoints").glob("*.jsonl"))
    empty = ["--checkpoint-dir", copy.data_dir]
    assert "never closed" in (await asyncio.to_thread(copy, "audit", "affected", *empty, status=1)).stdout
    assert (await asyncio.to_thread(copy.json, "audit", "report", "early", *empty, status=1))[
        "status"
    ] == "undetermined"


async def test_the_switch_does_not_wait_for_tenants_threads_and_its_refusals_are_in_the_log(server):
    key, release = server.admin("operator"), threading.Event()
    busy = [asyncio.create_task(server.service.budgets.of("acme").run(release.wait)) for _ in range(40)]
    try:
        await server.call("POST", "/admin/models/disable", key=key)
        refused = await server.complete()
    finally:
        release.set()
    await asyncio.gather(*busy, server.settle())
    assert server.outcome(refused.request_id) == ("failed", "model_disabled", 0, 0)


@pytest.fixture
def replayer(tmp_path):
    others = set(multiprocessing.active_children())
    with closing(Replayer(Settings(data_dir=tmp_path / "data"))) as replayer:
        [replayer.first_process] = set(multiprocessing.active_children()) - others
        yield replayer


async def test_live_replay_runs_in_a_process_and_survives_its_death(replayer, serve, monkeypatch, caplog):
    async def verdict():
        reply = await server.complete()
        return (await server.call("GET", f"/v1/receipts/{reply.request_id}")).json["verdict"]

    monkeypatch.setattr(Inquiry, "replay_round", None)  # so only another process can judge
    server = await serve({"catch_up": replayer.catch_up})
    assert await verdict() == "clean"

    replayer.first_process.kill()
    await server.complete()
    for _ in range(2):
        await server.service.audit.auditor.next_round()
    assert ("has died" in caplog.text, await verdict()) == (True, "clean")
