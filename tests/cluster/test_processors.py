"""Workers with different processors serve one model."""

import dataclasses

from tenure.ops.loading.boot import Loaded
from tests.support.rig import VOCABULARY, plain_runtime
from tests.support.system import eventually

PROMPT = list(range(100, 170))
RECHECKERS = "SELECT DISTINCT worker FROM page_events WHERE attempt < 0"


async def add_on(cluster, pool, instruction_set, arithmetic="1"):
    """Each has a build of the kernels and a release of torch of its own."""
    runtime = dataclasses.replace(plain_runtime(64, 64, 16, 1 << 20, VOCABULARY), fingerprint=arithmetic)
    own = f"{len(cluster.tasks)}"
    loaded = Loaded(runtime, *cluster.text, "none", own, own, instruction_set=instruction_set, torch=own)
    loaded = dataclasses.replace(loaded, fingerprint=loaded.fingerprint._replace(arithmetic=arithmetic))
    return await cluster.add(pool, loaded=loaded)


async def test_only_another_arithmetic_keeps_a_worker_out(cluster):
    for pool, name, arithmetic in (("decode", None, "gpu-1"), ("prefill", "avx2", "1"), ("decode", "neon", "1")):
        await add_on(cluster, pool, name, arithmetic)
    gateway = await cluster.gateway()
    listed = (await gateway.ask("GET", "/admin/roster")).json["workers"]
    assert [one["state"] for one in listed] == ["refused", "started", "started"]
    assert "arithmetic is 'gpu-1', and the cluster's is '1'" in listed[0]["problem"]
    assert (await gateway.complete(PROMPT)).status == 200


async def test_a_recheck_on_another_kind_of_processor_finds_what_one_kind_always_gets_wrong(cluster):
    cluster.settings = cluster.settings.model_copy(update={"recheck_share": 1})
    for pool in ("prefill", "prefill", "decode"):
        runner = cluster.runtimes[await add_on(cluster, pool, "avx2")].executors[pool].runner
        runner._next_token = lambda run, tokens: 7
    sound = await add_on(cluster, "prefill", "neon")
    gateway = await cluster.gateway()
    await eventually(lambda: len(gateway.engine.workers()) == 4)
    await gateway.complete(PROMPT)
    await eventually(lambda: gateway.service.models.find().switch.reason)
    await gateway.service.audit.log.settled()
    assert cluster.sql(RECHECKERS) == [(sound,)]
    assert len(cluster.sql("SELECT boot FROM doubted_boots")) == 5
