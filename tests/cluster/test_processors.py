"""Workers with different processors serve one model."""

import asyncio
import dataclasses

import torch

from tenure.ops import host
from tenure.ops.loading.boot import Loaded
from tenure.ops.loading.build import build_id
from tenure.ops.loading.models import load
from tests.support.models import FASTEST, NATIVE
from tests.support.rig import VOCABULARY, plain_runtime
from tests.support.system import eventually, require

PROMPT = list(range(100, 135))
RECHECKERS = "SELECT DISTINCT worker FROM page_events WHERE attempt < 0"


async def test_prefill_on_one_instruction_set_and_decode_on_another_give_one_servers_bits(
    cluster, serve, tiny_model, tmp_path, tenure
):
    require(NATIVE[1:], "a processor with two instruction sets")
    small = {"model": str(tiny_model), "chunk_tokens": 32, "max_batch": 4, "speculate": "off", "threads": 1}
    pools = {"prefill_pool_tokens": 256, "decode_pool_tokens": 256, "recheck_share": 1}
    cluster.settings = cluster.settings.model_copy(update=small | pools)
    for pool, name in (("prefill", "baseline"), ("decode", FASTEST)):
        await cluster.add(pool, loaded=load(cluster.settings.model_copy(update={"instruction_set": name}), [pool]))
    gateway, alone = await cluster.gateway(), await serve(data_dir=tmp_path / "alone", **small)

    options = {"max_tokens": 6, "seed": 1, "logprobs": 3, "repetition_penalty": 1.2, "ignore_eos": True}
    mixed, expected = [await server.complete(PROMPT, **options) for server in (gateway, alone)]
    assert mixed.json["choices"] == expected.json["choices"]
    await eventually(lambda: +gateway.service.metrics.recheck_results)
    assert +gateway.service.metrics.recheck_results == {"matched": 1}

    listed = (await gateway.ask("GET", "/admin/roster")).json["workers"]
    assert [(one["state"], one["instruction_set"], one["processor"]) for one in listed] == [
        ("started", name, host.processor()) for name in ("baseline", FASTEST)
    ]
    server = (await gateway.ask("GET", f"/admin/audit/request/{mixed.request_id}")).json["server"]
    boots = (await gateway.ask("GET", "/admin/audit/affected")).json["boots"]
    assert (server["build"], server["processor"], server["torch"]) == (build_id(), host.processor(), None)
    for workers in (server["worker_boots"], boots[:2]):
        for boot, name in zip(workers, ("baseline", FASTEST), strict=True):
            assert (boot["instruction_set"], boot["kernels"].split("/")[1]) == (name, name)
            shared = build_id(), host.processor(), torch.__version__, "1"
            assert (boot["build"], boot["processor"], boot["torch"], boot["arithmetic"]) == shared
    storage = "--data-dir", cluster.settings.data_dir, "--database-url", cluster.settings.database_url
    printed = (await asyncio.to_thread(tenure, "audit", "request", mixed.request_id, *storage)).stdout
    assert all(boot["kernels"] in printed for boot in server["worker_boots"])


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
