"""G8 and G6, over HTTP on the real model. Log-probabilities are compared exactly."""

import asyncio
import random

from tenure.gateway.tenancy import accounts
from tests.support.models import REAL_MODEL
from tests.support.system import eventually

PROMPT = random.Random(0).choices(range(1000, 40000), k=150)


def cached(reply):
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_no_neighbour_chunking_thread_count_cache_or_preemption_changes_a_bit(serve, tmp_path):
    async def probe(server, **options):
        return await server.complete(
            PROMPT, seed=7, temperature=0.9, top_p=0.95, logprobs=5, max_tokens=60, ignore_eos=True, **options
        )

    quiet = await serve(model=REAL_MODEL, threads=2, page_size=32, speculate="off")
    alone, warm = await probe(quiet), await probe(quiet)
    assert (cached(alone), cached(warm)) == (0, 128)

    tight = {"prefill_pool_tokens": 280, "decode_pool_tokens": 280, "page_size": 7, "chunk_tokens": 41}
    busy = await serve(model=REAL_MODEL, data_dir=tmp_path / "busy", threads=3, **tight)
    other = busy.tenant("other")
    neighbours = [
        asyncio.create_task(
            busy.complete(PROMPT[:n], key=other, temperature=n / 20, top_k=n, max_tokens=50, ignore_eos=True)
        )
        for n in (5, 17, 30)
    ]
    await eventually(lambda: len(busy.sql("SELECT * FROM responses")) == 3)
    crowded = await probe(busy)
    await asyncio.gather(*neighbours)
    await busy.settle()

    assert busy.sql("SELECT max(attempt) > 0 FROM page_events WHERE request_id = :id", id=crowded.request_id) == [
        (True,)
    ]
    assert alone.json["choices"] == warm.json["choices"] == crowded.json["choices"]
    assert len(set(alone.json["choices"][0]["logprobs"]["token_logprobs"])) > 50


async def test_only_its_own_tenant_gets_a_hit_on_either_route_and_every_verdict_is_clean(server):
    other, messages = server.tenant("other"), [{"role": "user", "content": "A long and private question. " * 10}]
    for path, body in [
        ("completions", {"prompt": PROMPT}),
        ("chat/completions", {"messages": messages, "max_tokens": 2}),
    ]:

        async def ask(key=None, path=path, body=body, **more):
            return cached(await server.call("POST", f"/v1/{path}", key=key, json=body | more))

        assert [await ask(), await ask(other), await ask(cache_salt="narrower")] == [0, 0, 0]
        assert await ask() == await ask(other) == await ask(cache_salt="narrower") > 50

    await server.settle()
    await server.service.audit.auditor.next_round()
    assert server.sql("SELECT verdict, count(*) FROM responses GROUP BY 1") == [("clean", 12)]
    assert server.sql("SELECT DISTINCT count(DISTINCT tenant) FROM page_events GROUP BY worker, page, generation") == [
        (1,)
    ]


async def test_a_tenant_that_opts_out_has_its_pages_scrubbed_and_none_kept(server):
    await server.complete(PROMPT)
    assert server.engine.workers()[0].pages["cached"] == 9
    server.change(accounts.update_tenant, "acme", prefix_cache=False)
    await eventually(lambda: server.engine.workers()[0].pages["free"] == 64)
    await server.complete(PROMPT)
    assert server.engine.workers()[0].pages["cached"] == cached(await server.complete(PROMPT)) == 0
