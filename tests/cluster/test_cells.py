"""Cells share a database, its tenants and its kill switch, and share no KV."""

import asyncio

import pytest

from tenure.engine.audit.log import switch
from tenure.engine.audit.log.database import Database
from tenure.engine.cluster import roster
from tests.support.entries import entered
from tests.support.system import eventually

PROMPT = list(range(100, 300))


@pytest.fixture
async def cells(cluster):
    """A gateway for each cell. The workers of east end in -0, and those of west in -1."""
    gateways = {}
    for number, cell in enumerate(("east", "west")):
        for pool in ("prefill", "decode"):
            cluster.change(roster.set_count, pool, 1, cell)
            await cluster.start(f"{pool}-{number}")
        gateways[cell] = await cluster.gateway(cell)
    return gateways


async def test_each_cell_serves_and_replays_by_itself_and_one_answer_covers_them_all(cluster, cells):
    key, used = cells["east"].tenant("shop"), "SELECT DISTINCT worker FROM page_events WHERE request_id = :id"
    await cells["west"].service.controls.reloaded()
    for number, gateway in enumerate(cells.values()):
        reply = await gateway.complete(PROMPT, key=key)
        assert reply.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert (await gateway.call("GET", f"/v1/receipts/{reply.request_id}", key=key)).json["verdict"] == "clean"
        assert sorted(cluster.sql(used, id=reply.request_id)) == [(f"decode-{number}",), (f"prefill-{number}",)]
    assert cluster.sql("SELECT count(DISTINCT chain) FROM replay_verdicts") == [(2,)]

    found = (await cells["east"].ask("GET", "/admin/audit/affected")).json
    assert (found["complete"], found["responses_checked"], found["verdicts"]["clean"]) == (True, 2, 2)
    for _ in range(2):
        trees = [gateway.service.audit.tree for gateway in cells.values()]
        await asyncio.gather(*(asyncio.to_thread(tree.grow, even_if_early=True) for tree in trees))
    assert ([tree.problem for tree in trees], len(entered(cells["east"].parts.settings, "shop").entries)) == (
        [None] * 2,
        2,
    )
    assert (await asyncio.to_thread(cells["west"].service.audit.inquiry.verify))["problems"] == []

    await eventually(lambda: all(g.service.meter.this_month("shop").requests == 2 for g in cells.values()))
    cluster.change(switch.disable, None, "test")
    await eventually(lambda: all(gateway.service.models.find().switch.reason for gateway in cells.values()))


async def test_a_tenant_with_a_dedicated_worker_gets_no_shared_one_in_another_cell(cluster, cells, monkeypatch):
    monkeypatch.setattr("tenure.engine.scheduling.dispatcher._PATIENCE_SECONDS", 1)
    key = cells["east"].tenant("bank")
    name = await cluster.add("decode", "bank", "east")
    await eventually(lambda: len(cells["east"].engine.workers()) == 3 and name in cells["west"].transport.view.entries)
    await cells["west"].service.controls.reloaded()
    assert (await cells["west"].complete(PROMPT, key=key)).error["code"] == "worker_unavailable"
    assert (await cells["east"].complete(PROMPT, key=key)).status == 200


async def test_a_new_worker_needs_a_cell_that_exists_and_each_cell_keeps_its_last_shared_worker(cluster, cells):
    async def add(**body):
        return await cells["east"].ask("POST", "/admin/roster", pool="decode", **body)

    assert "east, west" in (await add()).error["message"]
    assert "no cell 'wets'" in (await add(cell="wets")).error["message"]
    assert (await add(cell="west")).json == {"name": "decode-2"}
    assert (await cells["east"].ask("POST", "/admin/roster/decode-0/drain")).status == 409
    cluster.change(roster.set_count, "decode", 1, "west")
    listed = (await cells["east"].ask("GET", "/admin/roster")).json["workers"]
    assert [(row["name"], row["cell"]) for row in listed if row["pool"] == "decode"] == [
        ("decode-0", "east"),
        ("decode-1", "west"),
    ]


def test_cells_store_their_verdicts_side_by_side_and_a_change_waits_for_them(postgres):
    database, free = Database(postgres()), "SELECT pg_try_advisory_xact_lock({})"
    with database.exclusive(1), database.exclusive(2), database.write() as other:
        assert not other.exec_driver_sql(free.format(int.from_bytes(b"tenure"))).scalar()
        assert not other.exec_driver_sql(free.format(f"{int.from_bytes(b'tenu')}, 1")).scalar()
    database.close()
