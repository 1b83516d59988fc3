"""Models with a state, on the real kernels. Log-probabilities are compared exactly."""

import asyncio
import os

import pytest

from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.times.period import Period
from tenure.engine.scheduling.speculation import Draft, Speculator
from tenure.gateway.watchdog.canaries import Canaries
from tenure.ops.loading import drafting
from tenure.ops.loading.models import load
from tenure.ops.loading.planning import plan
from tenure.ops.settings import Settings
from tenure.ops.storage.opening import open_database
from tests.support.archives import archive, ask, problems, use_small_segments
from tests.support.bodies import served
from tests.support.databases import query
from tests.support.families import CONVOLUTIONS, servable
from tests.support.models import with_tokenizer, write_random_model
from tests.support.ranks import followers_of
from tests.support.reproducing import kinds, reproduced
from tests.support.servers import serving
from tests.support.speculation import PROMPT, answers, counted, make_drafts_pay
from tests.support.system import eventually

long = pytest.mark.long
# As Qwen3.5's does, it ends a prompt with an empty thought, which it leaves out of earlier turns.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


@pytest.fixture(autouse=True)
def drafts_pay(monkeypatch):
    make_drafts_pay(monkeypatch)


@pytest.fixture
def hybrid(family_checkpoint, real_checkpoint, tmp_path):
    yield lambda family="qwen3_5": servable(family_checkpoint(family), tmp_path / family, real_checkpoint)
    for follower in followers_of(os.getpid()):
        follower.kill()


@pytest.fixture
def chat_model(real_checkpoint, tmp_path):
    write_random_model(folder := tmp_path / "chat", "lfm2", vocab_size=49152, **CONVOLUTIONS)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(with_tokenizer(folder, real_checkpoint))


async def all_clean(server):
    await eventually(lambda: server.sql("SELECT DISTINCT verdict FROM responses") == [("clean",)])


@pytest.mark.parametrize(
    ("family", "drafts", "ranks"),
    [
        ("qwen3_5", "low-bit copy", 1),
        pytest.param("qwen3_5", "low-bit copy", 2, marks=long),
        pytest.param("lfm2", "draft model", 1, marks=long),
        pytest.param("nemotron_h", "own tokens", 1, marks=long),
    ],
)
async def test_chunks_hits_preemption_drafts_and_ranks_change_no_bit(
    serve, hybrid, monkeypatch, tmp_path, family, drafts, ranks
):
    model = hybrid(family)
    plain = await serve(model=model, speculate="off", prefix_cache_seconds=0, data_dir=tmp_path / "plain")
    expected = await answers(plain, tokens=40)

    if drafts == "own tokens":
        monkeypatch.setattr(drafting, "_COPY_CHANCES", {})
    server = await serve(
        model=model,
        draft_model=model if drafts == "draft model" else None,
        tensor_parallel=ranks,
        page_size=7,
        chunk_tokens=11,
        decode_pool_tokens=260,
        recheck_share=1,
    )
    assert await answers(server, tokens=40) == expected
    assert drafts in server.parts.loaded[0].drafts
    await eventually(lambda: not len(server.engine.rechecks))
    assert min(await counted(server)) > 0
    await all_clean(server)
    assert list(+server.service.metrics.recheck_results) == ["matched"]
    events = server.sql("SELECT DISTINCT kind, attempt > 0 FROM page_events WHERE cache_group = 'state'")
    assert {("share", False), ("receive", True)} <= set(events)  # a hit, and an attempt after preemption
    await eventually(
        lambda: not any(part.kv.any() for own in server.runtime.executors.values() for part in own.memories)
    )


@long
@pytest.mark.parametrize("as_draft_model", [False, True])
async def test_a_drafter_with_the_models_weights_is_nearly_always_right(serve, hybrid, monkeypatch, as_draft_model):
    """It would not be if it drafted from a state that had missed a token, or taken one in twice."""
    monkeypatch.setattr(Speculator, "draft", lambda _, generated, sequences, most: Draft(by_model=min(3, most)))
    model = hybrid("lfm2")
    server = await serve(model=model, draft_model=model if as_draft_model else None)
    for seed in range(2):  # the second begins from the cache
        await server.complete(PROMPT, seed=seed, top_k=3, max_tokens=150, ignore_eos=True)
    kept, rejected = await counted(server)
    assert kept > 2 * rejected


async def test_a_chats_next_turn_goes_on_from_a_snapshot_of_its_own_tenant(serve, chat_model):
    server = await serve(model=chat_model, speculate="off", page_size=4)

    async def turn(messages, key=None):
        body = {"messages": messages, "max_tokens": 2, "temperature": 0, "logprobs": True}
        reply = (await server.call("POST", "/v1/chat/completions", key=key, json=body)).json
        return (
            reply["usage"]["prompt_tokens"],
            reply["usage"]["prompt_tokens_details"]["cached_tokens"],
            reply["choices"],
        )

    messages, lengths, cached = [], [], []
    for number in range(3):
        messages += [{"role": "user", "content": f"Tell me about the number {number}, please. " * 4}]
        length, hit, choices = await turn(messages)
        lengths, cached = [*lengths, length], [*cached, hit]
        assert await turn(messages, server.tenant(f"other-{number}")) == (length, 0, choices)
        messages += [{"role": "assistant", "content": "No."}]
    assert cached == [0, *((length - 16) // 4 * 4 for length in lengths[:-1])]


@long
async def test_a_cluster_serves_a_hybrid_and_plan_and_reproduce_know_it(serve, cluster, hybrid):
    server = await serve(model=hybrid(), speculate="off")
    expected, settings = await answers(server, tokens=20), server.parts.settings
    for pool in ("prefill", "decode"):
        await cluster.add(pool, runtime=load(settings, [pool]).runtime)
    gateway = await cluster.gateway()
    assert await answers(gateway, tokens=20) == expected
    await all_clean(gateway)

    planned, workers = plan(settings, 1 << 32, on_gpu=False), server.engine.workers()
    assert planned["pool_states"] == {one.pool: sum(one.cache_groups["state"].values()) for one in workers}
    assert planned["pool_bytes"] == sum(one.pool_bytes for one in workers)
    response = await served(server, "/v1/completions", {"prompt": PROMPT, "seed": 1, "n": 2, "max_tokens": 9})
    assert kinds(await reproduced(server, [response])) == ["identical"]


@long
async def test_canaries_match_and_the_archive_keeps_a_hybrids_history(chat_model, monkeypatch, tmp_path):
    use_small_segments(monkeypatch, 40)
    settings = Settings(
        model=chat_model, data_dir=tmp_path / "data", threads=1, drain_seconds=0, decode_pool_tokens=1024
    )
    async with serving(settings, [load(settings)]) as server:
        for _ in range(2):
            await server.complete(PROMPT, seed=1, max_tokens=3)
            await Canaries(server.service, server.service.models.find()).round()
        assert +server.service.metrics.canary_results == {"matched": 4}
    before = await asyncio.to_thread(ask, settings, affected, Period())
    events = "SELECT count(*) FROM page_events WHERE cache_group = 'state'"
    await asyncio.to_thread(archive, settings)
    with open_database(settings, create=False) as database:
        assert query(database, events) == [(0,)]
    assert await asyncio.to_thread(problems, settings) == []
    after = await asyncio.to_thread(ask, settings, affected, Period())
    assert (after["complete"], after["verdicts"]) == (True, before["verdicts"])
    assert after["verdicts"]["clean"] >= 2
