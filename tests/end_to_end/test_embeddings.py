"""Embedding and reranking models in a whole server: beside a chat model, under the log, and against their oracle."""

import asyncio
import base64
import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer

from tenure.engine.api import Holder
from tenure.gateway.generation.delivery import DeliveryChecker
from tenure.gateway.text import openai_tokens
from tenure.gateway.watchdog.canaries import Canaries
from tenure.ops.check.launch import launch_test
from tenure.ops.reproduce.rerun import fresh_server
from tenure.ops.settings import Settings
from tests.gateway.test_embeddings import EMBEDDER, RERANKER, vectors
from tests.gateway.test_metrics import scrape
from tests.support.bodies import receipt_of, served
from tests.support.reproducing import binding, claim_of, kinds, reproduced
from tests.support.servers import HELLO
from tests.support.system import eventually
from tests.support.vector_models import REAL_EMBEDDER, REAL_RERANKER

MODELS = [
    {"model": EMBEDDER, "name": "vectors", "input_price": 2_000_000},
    {"model": "weightless", "name": "chat"},
    {"model": RERANKER, "name": "ranks"},
]
WORDS = [
    "the",
    "grey",
    "heron",
    "waits",
    "for",
    "fish",
    "in",
    "a",
    "slow",
    "river",
    "Zürich",
    "鷺",
    "🪶",
    "unbelievably",
]


def texts(count, most_words, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(0, most_words))) for _ in range(count)]


def spoil(runtime):
    """From now on the model reads something that no guard and no record shows."""
    runner = runtime.executors["prefill"].runner
    sound, runner._read = runner._read, lambda run, tokens: sound(run, tokens) + b"!" * (not run.holder.is_recheck)


async def test_each_route_finds_its_kind_of_model_under_the_same_keys_limits_and_prices(serve):
    server = await serve(models=MODELS, max_requests=16, context_window=512)
    replies = [await server.embed(), await server.chat(max_tokens=1), await server.rerank(["a"])]
    assert [reply.json["model"] for reply in replies] == ["vectors", "chat", "ranks"]
    listed = (await server.call("GET", "/v1/models")).json["data"]
    assert [(one["task"], one["max_model_len"]) for one in listed] == [("embed", 64), ("generate", 512), ("rerank", 64)]
    for refusal, words in [
        (await server.embed(model="chat"), "is a chat model, which is used with /v1/chat/completions"),
        (await server.embed(model="ranks"), "This request needs an embedding model"),
        (await server.complete(model="vectors"), "is an embedding model, which is used with /v1/embeddings"),
        (await server.call("POST", "/tokenize", json={"model": "ranks", "messages": HELLO}), "used with /v1/rerank"),
    ]:
        assert (refusal.status, refusal.error["code"], words in refusal.error["message"]) == (400, "wrong_task", True)

    chatter = server.tenant("chatter", models=["chat"])
    assert (await server.embed(key=chatter, model="vectors")).status == 404
    assert "vectors" not in (await server.embed(key=chatter)).text

    limited = server.tenant("limited", tpm=400, kv_tokens=20)
    reply = await server.embed(["a b"] * 80, limited, user="ann")  # more inputs than max_requests, and than kv_tokens
    assert (len(vectors(reply)), (await server.embed(["a b"] * 80, limited)).status) == (80, 429)
    usage = (await server.call("GET", "/v1/usage", key=limited)).text
    assert ('"prompt_tokens": 320' in usage, '"cost": 640' in usage) == (True, True), usage
    receipt = await receipt_of(server, reply.request_id, limited)
    assert (receipt["verdict"], receipt["delivered_tokens"], receipt["route"]) == ("clean", 80, "/v1/embeddings")
    finished = server.spans.get_finished_spans()
    trace = next(span for span in finished if span.attributes.get("gen_ai.response.id") == reply.request_id)
    spans = [span.name for span in finished if span.context.trace_id == trace.context.trace_id]
    assert sorted(spans) == ["embeddings vectors", "log", "prefill", "queue"]
    setups = (await server.ask("GET", f"/admin/audit/request/{reply.request_id}")).json["server"]["models"]
    assert [setups[name]["task"] for name in ("vectors", "chat", "ranks")] == ["embed", "generate", "rerank"]
    assert (await scrape(server))["tenure_tokens_total", "input", "limited", "vectors"] == 320

    await server.ask("POST", "/admin/models/disable", model="vectors")
    assert [(await server.embed()).status, (await server.rerank(["a"])).status] == [503, 200]


async def test_a_tenants_2048_inputs_hold_up_neither_anothers_one_nor_a_chat_model(serve):
    server = await serve(models=MODELS, chunk_tokens=32)
    other, runner, computed = server.tenant("other"), server.runtime.executors["prefill"].runner, []
    run, runner.run = runner.run, lambda runs: computed.extend(runs) or run(runs)
    bulk = asyncio.create_task(server.embed(["a"] * 2048, encoding_format="base64"))
    await eventually(lambda: computed)
    replies = await asyncio.gather(server.embed("a", other), server.complete(key=other, max_tokens=4, stream=True))
    assert ([reply.status for reply in replies], len(computed) < 2048) == ([200, 200], True)
    assert len(set(vectors(await bulk))) == 1


@pytest.mark.parametrize("model", [EMBEDDER, RERANKER])
async def test_a_server_with_only_such_a_model_passes_its_check_and_reproduces_from_receipts(serve, model):
    server = await serve(model=model)
    result = await launch_test(server.url, server.key, server.tenant("other"), print, rng=random.Random(0))
    assert (result["ok"], len(result["checks"]), (await server.call("GET", "/ready")).status) == (True, 5, 200), result

    documents = [*texts(3, 9), "heron " * 99]
    route, body = {
        EMBEDDER: ("/v1/embeddings", {"input": documents, "dimensions": 5}),
        RERANKER: ("/v2/rerank", {"query": "heron", "documents": [{"text": text, "id": 1} for text in documents]}),
    }[model]
    honest = await served(server, route, body | {"truncate": True})
    spoil(server.runtime)
    faulty = await served(server, route, body | {"truncate": True})
    del server.runtime.executors["prefill"].runner._read
    await server.settle()
    receipts = [await receipt_of(server, one.id) for one in (honest, faulty)]
    claims = [(receipts[0], honest), (receipts[1], faulty), binding(receipts[0], honest, faulty.events)]
    async with fresh_server(Settings(model=model), server.parts.loaded[0]) as fresh:
        results = [await fresh.rerun(claim_of(*claim)) for claim in claims]
    assert [(result["result"], result.get("choice")) for result in results] == [
        ("identical", None),
        ("differs", 0),
        ("differs", None),
    ]


@pytest.mark.parametrize("watcher", ["recheck", "canary"])
async def test_a_vector_that_differs_throws_the_switch(serve, watcher):
    server = await serve(model=EMBEDDER, recheck_share=int(watcher == "recheck"))
    model, metrics = server.service.models.find(), server.service.metrics

    async def probe():
        await (Canaries(server.service, model).round() if watcher == "canary" else server.embed(["a", "b"]))

    await probe()
    await eventually(lambda: (metrics.recheck_results + metrics.canary_results)["matched"] == 2)
    assert not model.switch.reason
    spoil(server.runtime)
    await probe()
    await eventually(lambda: "differ" in (model.switch.reason or ""))


@pytest.mark.parametrize("is_checked", [True, False])
async def test_another_tenants_vector_is_stopped_by_g7_and_without_it_is_an_affected_response(serve, is_checked):
    class Trusting(DeliveryChecker):
        def check(self, output, tenant, holder, index):
            pass

    server = await serve({} if is_checked else {"delivery": Trusting()}, model=EMBEDDER)
    theirs = await server.embed("a secret", server.tenant("other"))
    [(request,)] = server.sql("SELECT request FROM audit_requests")
    submit = server.engine.submit

    def misrouting(submissions, notify, on_recheck):
        def swapped(event):
            if hasattr(event, "sample"):
                event.holder, event.tenant = Holder(request, 0, 0), "other"
            notify(event)

        return submit(submissions, swapped, on_recheck)

    server.engine.submit = misrouting
    reply = await server.embed("mine")
    await server.settle()
    await eventually(lambda: server.sql("SELECT 1 FROM responses WHERE verdict <> 'pending'")[1:])
    affected = json.dumps((await server.ask("GET", "/admin/audit/affected")).json)
    assert (reply.status, reply.request_id in affected) == ((500, False) if is_checked else (200, True))
    assert is_checked or server.sql("SELECT verdict, delivered_tokens FROM responses ORDER BY 1")[1] == ("exposed", 1)

    stored = b"".join(path.read_bytes() for path in server.parts.settings.data_dir.rglob("*") if path.is_file())
    packed = np.array(vectors(theirs)[0], "<f4").tobytes()
    assert theirs.request_id.encode() in stored
    assert not any(form in stored for form in (packed, base64.b64encode(packed), packed.hex().encode(), b"a secret"))


async def test_a_vector_has_the_same_bits_alone_and_in_any_batch_beside_a_chat_model(serve, tiny_embedder):
    models = [{"model": "weightless", "name": "chat"}, {"model": str(tiny_embedder), "name": "vectors"}]
    server = await serve(models=models, recheck_share=1, max_requests=32)
    inputs, other = texts(40, 40), server.tenant("other")
    alone = [vectors(await server.embed(text))[0] for text in inputs[:6]]
    ours, chat, theirs = await asyncio.gather(
        server.embed(inputs), server.complete(max_tokens=40), server.embed(inputs[::-1], other)
    )
    assert (vectors(ours)[:6], vectors(theirs)[::-1], chat.status) == (alone, vectors(ours), 200)
    await eventually(lambda: server.service.metrics.recheck_results.total() == 87)
    assert +server.service.metrics.recheck_results == {"matched": 87}
    one = await served(server, "/v1/embeddings", {"input": inputs[:3], "encoding_format": "base64"})
    assert kinds(await reproduced(server, [one])) == ["identical"]


@pytest.mark.long
async def test_a_decoder_takes_its_own_ids_or_openais_and_keeps_its_cache_to_its_tenant(serve, tiny_decoder_embedder):
    server = await serve(model=str(tiny_decoder_embedder))
    text = "The grey heron stands in the slow river, and waits for a fish. " * 4
    ids = Tokenizer.from_file(str(tiny_decoder_embedder / "tokenizer.json")).encode(text).ids
    replies = [await server.embed(text), await server.embed(ids), await server.embed(text, server.tenant("other"))]
    assert vectors(replies[0]) == vectors(replies[1]) == vectors(replies[2])
    await server.settle()
    assert server.sql("SELECT cached_tokens > 0 FROM responses ORDER BY started_at") == [(0,), (1,), (0,)]
    assert vectors(await server.embed(openai_tokens.tokenizer().tokenize_str(text))) == vectors(replies[0])
    for short in ("What do birds eat in winter?", "The quick brown fox jumps over the lazy dog."):
        expected = vectors(await server.embed(short))
        own = server.service.models.find().vocabulary.encode(short, add_special=False)
        for given in (own, [own], [openai_tokens.tokenizer().tokenize_str(short)]):
            assert vectors(await server.embed(given, encoding_format="float")) == expected


@pytest.mark.long
@pytest.mark.parametrize("name", [REAL_EMBEDDER, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"])
async def test_a_trained_embedder_gives_what_sentence_transformers_gives(serve, name):
    from sentence_transformers import SentenceTransformer

    server, oracle = await serve(model=name), SentenceTransformer(name, device="cpu")
    inputs = [*texts(12, 60), *texts(2, 900), "", " Padded.\n", "UPPER and Ünïcode"]
    ours = np.array(vectors(await server.embed(inputs, truncate_prompt_tokens=-1)))
    print(name, np.abs(ours - oracle.encode(inputs)).max())
    np.testing.assert_allclose(ours, oracle.encode(inputs), atol=2e-5)
    short = vectors(await server.embed(inputs[0], dimensions=64))
    expected = oracle.encode(inputs[:1], truncate_dim=64, normalize_embeddings=name == REAL_EMBEDDER)
    np.testing.assert_allclose(short, expected, atol=2e-5)
    vocabulary = server.service.models.find().vocabulary
    [spelt] = server.service.models.find().inputs.tokens_of(["a <s> b </s> <pad> [SEP] [CLS]"])
    assert not any(map(vocabulary.is_control, spelt))


@pytest.mark.long
async def test_a_trained_reranker_gives_what_sentence_transformers_gives(serve):
    from sentence_transformers import CrossEncoder

    server, oracle = await serve(model=REAL_RERANKER), CrossEncoder(REAL_RERANKER, device="cpu")
    documents = ["Herons eat fish.", "Rome is in Italy.", "", *texts(6, 60), "fish " * 900]
    for query in ("What do herons eat?", "heron " * 600):
        results = (await server.rerank(documents, query, truncate_prompt_tokens=-1)).json["results"]
        ours = [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]
        expected = oracle.predict([(query, document) for document in documents])
        print(np.abs(ours - expected).max())
        np.testing.assert_allclose(ours, expected, atol=1e-4)
