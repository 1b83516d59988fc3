"""Several models in one cell, and a rolling upgrade from one cell to another."""

import asyncio
import itertools

import pytest

from tenure.engine.cluster import roster
from tenure.ops.settings import Settings
from tests.support.system import eventually

PROMPT = list(range(100, 300))
WORKERS_OF = "SELECT DISTINCT worker FROM page_events WHERE request_id = :id ORDER BY 1"


def listed(cluster):
    return cluster.change(lambda change: roster.described(change.connection))


async def start_workers(cluster, cell, model=None, **options):
    for pool in ("prefill", "decode"):
        cluster.change(roster.set_count, pool, 1, cell, model)
    for worker in listed(cluster):
        if worker["state"] == "wanted":
            await cluster.start(worker["name"], **options)


async def test_each_model_has_its_own_workers_and_a_removed_models_are_retired(cluster):
    shared = cluster.settings.model_dump(exclude={"model"}, exclude_unset=True)
    tables = [{"model": "weightless", "name": name} for name in ("small", "large", "old")]
    cluster.settings = Settings(**shared, models=tables)
    for name, pages in (("small", 16), ("large", 64), ("old", 16)):
        await start_workers(cluster, "default", name, pages=pages, fingerprint=name)
    cluster.settings = Settings(**shared, models=tables[:2])
    old = [cluster.tasks.pop(name) for name in ("prefill-2", "decode-2")]
    gateway = await cluster.gateway()

    assert [model.engine.window for model in gateway.service.models] == [256, 1024]
    for number, name in enumerate(("small", "large")):
        reply = await gateway.complete(PROMPT, model=name)
        receipt = (await gateway.call("GET", f"/v1/receipts/{reply.request_id}")).json
        assert (receipt["verdict"], receipt["model"], receipt["fingerprint"]) == ("clean", name, name)
        assert cluster.sql(WORKERS_OF, id=reply.request_id) == [(f"decode-{number}",), (f"prefill-{number}",)]
    assert "large, old, small" in (await gateway.ask("POST", "/admin/roster", pool="decode")).error["message"]
    assert (await gateway.ask("POST", "/admin/roster/decode-1/drain")).status == 409

    assert cluster.change(roster.retire, "default") == ["prefill-2", "decode-2"]
    await asyncio.gather(*old)
    assert [(one["model"], one["state"]) for one in listed(cluster)] == [
        (name, "started") for name in ("small", "small", "large", "large")
    ]


async def test_under_load_a_new_build_takes_over_and_no_request_fails(cluster, monkeypatch):
    await start_workers(cluster, "old", fingerprint="old")
    behind_the_balancer, results, is_over = [old := await cluster.gateway("old")], [], False
    key, turns = old.tenant("shop"), itertools.count()

    async def keep_asking():
        while not is_over:
            gateway = behind_the_balancer[next(turns) % len(behind_the_balancer)]
            reply = await gateway.complete(PROMPT, key=key, max_tokens=20, seed=1, ignore_eos=True)
            results.append((gateway, reply))

    async def more_answers():
        enough = len(results) + 12
        await eventually(lambda: len(results) >= enough)

    clients = [asyncio.create_task(keep_asking()) for _ in range(4)]
    await more_answers()
    for module in ("cluster.worker", "loading.remote", "loading.boot"):
        monkeypatch.setattr(f"tenure.ops.{module}.build_id", lambda: "a newer build")
    await start_workers(cluster, "new", fingerprint="new")
    behind_the_balancer.append(new := await cluster.gateway("new"))
    await more_answers()
    with pytest.raises(roster.RosterError, match="still in use"):
        cluster.change(roster.retire, "old")

    behind_the_balancer.remove(old)
    await more_answers()
    await eventually(lambda: not old.service.intake.in_flight)
    old.stop()
    await cluster.gateways[0]
    await asyncio.gather(*map(cluster.tasks.pop, cluster.change(roster.retire, "old")))
    await more_answers()
    is_over = True
    await asyncio.gather(*clients)

    assert {reply.status for _, reply in results} == {200}
    assert {one["build"] for one in listed(cluster)} == {"a newer build"}
    for gateway, number in ((old, 0), (new, 1)):
        used = {row for g, reply in results if g is gateway for row in cluster.sql(WORKERS_OF, id=reply.request_id)}
        assert used == {(f"decode-{number}",), (f"prefill-{number}",)}
    await new.service.audit.log.settled()
    found = (await new.ask("GET", "/admin/audit/affected")).json
    assert (found["complete"], found["verdicts"]["clean"]) == (True, len(results))
    assert not any(boot["crashed"] for boot in found["boots"])
    await eventually(lambda: new.service.meter.this_month("shop").requests == len(results))
