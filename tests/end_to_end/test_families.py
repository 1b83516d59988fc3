"""G8, transfer and scrubbing for each kind of model, through a whole server and through a cluster."""

import asyncio

import pytest

from tenure.ops.loading.models import load
from tests.support.families import FAMILIES, KINDS, servable
from tests.support.forward import random_tokens
from tests.support.system import eventually

PROMPT = random_tokens(130)


@pytest.fixture(
    params=[*KINDS, *(pytest.param(name, marks=pytest.mark.long) for name in FAMILIES if name not in KINDS)]
)
def model(request, family_checkpoint, real_checkpoint, tmp_path):
    return servable(family_checkpoint(request.param), tmp_path / "model", real_checkpoint)


async def probe(server, prompt=PROMPT, **options):
    return await server.complete(prompt, **{"seed": 7, "logprobs": 5, "max_tokens": 100, "ignore_eos": True} | options)


async def test_an_answer_is_the_same_bits_alone_warm_preempted_and_in_a_cluster(serve, cluster, model, tmp_path):
    quiet = await serve(model=model, data_dir=tmp_path / "quiet", threads=2, page_size=32)
    alone, warm = await probe(quiet), await probe(quiet)
    assert warm.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 128
    assert len(set(alone.json["choices"][0]["logprobs"]["token_logprobs"])) > 90

    tight = {"prefill_pool_tokens": 350, "decode_pool_tokens": 350, "page_size": 7, "chunk_tokens": 41}
    if quiet.runtime.groups[0].window:  # a sequence then needs only three pages, however long it is
        tight["decode_pool_tokens"] = 5 * 7
    busy = await serve(model=model, data_dir=tmp_path / "busy", threads=3, **tight)
    other = busy.tenant("other")
    preempted = await probe(busy, [PROMPT] * 2)  # both begin, and the pool cannot hold both to the end
    crowd = [probe(busy, cache_salt="cold"), *(probe(busy, PROMPT[:n], key=other, seed=n) for n in (5, 17, 30))]
    crowded, *_ = await asyncio.gather(*crowd)
    await busy.settle()
    assert busy.sql("SELECT max(attempt) > 0 FROM page_events WHERE tenant = 'acme'") == [(True,)]
    assert not any(memory.kv.any() for executor in busy.runtime.executors.values() for memory in executor.memories)

    for pool in ("prefill", "decode"):
        settings = quiet.parts.settings.model_copy(update={"threads": 1})
        await cluster.add(pool, runtime=load(settings, [pool]).runtime)
    gateway = await cluster.gateway()
    clustered = await probe(gateway)

    assert [
        choice | {"index": 0} for reply in (warm, preempted, crowded, clustered) for choice in reply.json["choices"]
    ] == alone.json["choices"] * 5
    for server in (busy, gateway):
        await eventually(lambda server=server: server.sql("SELECT DISTINCT verdict FROM responses") == [("clean",)])


async def test_the_log_is_the_same_whichever_experts_and_keys_were_chosen(
    serve, family_checkpoint, real_checkpoint, tmp_path
):
    """They would betray content (A5). Each step is logged as reading all that it was allowed to."""
    server = await serve(model=servable(family_checkpoint("glm_moe_dsa"), tmp_path / "model", real_checkpoint))
    columns, histories = "kind, pool, first_slot, slot_count, position", []
    for seed in range(2):
        reply = await probe(server, random_tokens(40, seed=seed), max_tokens=10)
        await server.settle()
        events = f"""SELECT {columns} FROM page_events WHERE request_id = :id AND kind IN ('read', 'write')
                     ORDER BY seq, position"""
        histories.append(server.sql(events, id=reply.request_id))
    assert histories[0] == histories[1]
    read = {
        position + n
        for kind, pool, _, count, position in histories[0]
        if (kind, pool) == ("read", "decode")
        for n in range(count)
    }
    assert read == set(range(49))


async def test_a_sliding_window_releases_its_pages_and_serves_more_than_its_pools_hold(
    serve, cluster, family_checkpoint, real_checkpoint, tmp_path
):
    model = servable(family_checkpoint("mistral"), tmp_path / "model", real_checkpoint)  # its window is 9 tokens
    roomy = await serve(model=model, data_dir=tmp_path / "roomy", page_size=256, speculate="off")  # nothing slides
    pools = {"prefill_pool_tokens": 16, "decode_pool_tokens": 16, "page_size": 4, "context_window": 240}
    tight = await serve(model=model, data_dir=tmp_path / "tight", **pools)
    drafting = await serve(model=model, data_dir=tmp_path / "drafting", draft_model=model, **pools)
    for pool in ("prefill", "decode"):
        await cluster.add(pool, runtime=load(tight.parts.settings, [pool]).runtime)
    servers = roomy, tight, drafting, await cluster.gateway()
    replies = [await probe(server) for server in servers]
    assert [reply.json["choices"] for reply in replies] == [replies[0].json["choices"]] * 4

    for server in servers:
        await eventually(lambda server=server: server.sql("SELECT DISTINCT verdict FROM responses") == [("clean",)])
    groups = "SELECT DISTINCT cache_group FROM page_events ORDER BY 1"
    assert drafting.sql(groups) == [("draft_sliding_attention",), ("sliding_attention",)]
    first_read = "SELECT min(position) FROM page_events WHERE pool = 'decode' AND kind = 'read'"
    assert tight.sql(first_read) == [(len(PROMPT) + 1 - 9,)]
