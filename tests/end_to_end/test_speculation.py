"""Speculation changes no bit, whichever source the drafts come from. Log-probabilities are compared exactly."""

import pytest

from tenure.engine.models.files import ModelError
from tenure.engine.scheduling.speculation import Draft, Speculator
from tenure.gateway.tenancy import accounts
from tenure.ops.bench.random_files import write_random_adapter
from tenure.ops.loading import drafting
from tenure.ops.loading.models import load
from tenure.ops.settings import BadSettings, Settings
from tests.support.families import servable, with_next_token_layer
from tests.support.models import REAL_MODEL, with_tokenizer, write_random_model
from tests.support.registry import add
from tests.support.speculation import PROMPT, answers, counted, make_drafts_pay
from tests.support.system import eventually


@pytest.fixture(autouse=True)
def drafts_pay(monkeypatch):
    make_drafts_pay(monkeypatch)


@pytest.fixture(
    params=[
        "lookup",
        "low-bit copy",
        *(pytest.param(s, marks=pytest.mark.long) for s in ("draft model", "next-token layer")),
    ]
)
def source(request, family_checkpoint, real_checkpoint, tmp_path, monkeypatch):
    """The settings that give drafts from that source."""
    files = family_checkpoint("smollm3" if request.param == "lookup" else "glm_moe_dsa")
    if request.param == "lookup":
        monkeypatch.setattr(drafting, "_COPY_CHANCES", {})
    elif request.param == "next-token layer":
        files = with_next_token_layer(files, tmp_path / "extended")
    model = servable(files, tmp_path / "model", real_checkpoint)
    return request.param, {"model": model} | ({"draft_model": model} if request.param == "draft model" else {})


async def test_answers_are_the_same_bits_with_speculation_on_and_off(serve, cluster, source, tmp_path):
    name, settings = source
    plain = await serve(model=settings["model"], speculate="off", data_dir=tmp_path / "plain")
    expected = await answers(plain)
    assert await counted(plain) == [0, 0]

    # The pools are so small that sequences are preempted, and their pages are reused.
    server = await serve(**settings, data_dir=tmp_path / "drafting", page_size=7, decode_pool_tokens=400)
    assert await answers(server) == expected
    assert name.replace("lookup", "own tokens") in server.parts.loaded[0].drafts
    assert min(await counted(server)) > 0
    for executor in server.runtime.executors.values():
        assert not any(part.kv.any() for part in executor.memories)

    for pool in ("prefill", "decode"):
        await cluster.add(
            pool, runtime=load(server.parts.settings.model_copy(update={"decode_pool_tokens": 1024}), [pool]).runtime
        )
    gateway = await cluster.gateway()
    assert await answers(gateway) == expected
    for own in (server, gateway):
        await eventually(lambda own=own: own.sql("SELECT DISTINCT verdict FROM responses") == [("clean",)])
    await eventually(lambda: any(worker.drafts_kept for worker in gateway.engine.workers()))


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("glm_moe_dsa", marks=pytest.mark.long)])
async def test_drafts_that_know_nothing_of_an_adapter_change_none_of_its_bits(
    serve, family_checkpoint, real_checkpoint, tmp_path, monkeypatch, name
):
    """The hybrid's states must take in the drafts that stand as the adapter computed them."""
    monkeypatch.setattr(Speculator, "draft", lambda _, generated, sequences, most: Draft(by_model=min(2, most)))
    server = await serve(model=servable(family_checkpoint(name), tmp_path / "model", real_checkpoint))
    write_random_adapter(server.parts.loaded[0].adaptable, tmp_path / "adapter", rank=20, seed=0)
    await add(server, "acme", "tuned", tmp_path / "adapter")
    expected = await answers(server, 12, model="tuned", speculate=False)
    assert await counted(server) == [0, 0]
    assert await answers(server, 12, model="tuned") == expected != await answers(server, 12, speculate=False)
    assert min(await counted(server)) > 0


@pytest.mark.parametrize("as_draft_model", [False, True])
async def test_a_drafter_with_the_models_weights_is_nearly_always_right(
    serve, family_checkpoint, real_checkpoint, tmp_path, monkeypatch, as_draft_model
):
    """It would not be if it missed some of its KV, or drew other random numbers than the model."""
    monkeypatch.setattr(Speculator, "draft", lambda _, generated, sequences, most: Draft(by_model=min(2, most)))
    model = servable(family_checkpoint("smollm3"), tmp_path / "model", real_checkpoint)
    server = await serve(model=model, draft_model=model if as_draft_model else None, chunk_tokens=32)
    for seed in range(2):  # the second begins from the cache
        await server.complete(PROMPT, seed=seed, top_k=3, max_tokens=150, ignore_eos=True)
    kept, rejected = await counted(server)
    assert kept > 3 * rejected


async def test_grammars_and_stops_on_the_real_model_and_who_may_turn_drafts_off(serve, monkeypatch):
    make_drafts_pay(monkeypatch)
    server = await serve(model=REAL_MODEL)
    schema = {"type": "object", "properties": {"city": {"type": "string"}, "river": {"enum": ["Seine", "Po"]}}}
    as_json = {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}}
    question = [{"role": "user", "content": "Name the capital of France and its river, and say what they are like."}]

    async def ask(**more):
        common = {"seed": 3, "logprobs": True, "top_logprobs": 2, "max_tokens": 24} | more
        return [(await server.chat(question, **common | own)).json["choices"] for own in (as_json, {"stop": " and"})]

    plain = await ask(speculate=False)
    assert await counted(server) == [0, 0]
    assert await ask() == plain
    assert (counts := await counted(server))[0] > 5

    server.change(accounts.update_tenant, "acme", speculation=False)
    await server.service.controls.reloaded()
    assert await ask(speculate=True) == plain
    assert await counted(server) == counts


def test_a_draft_model_that_cannot_be_used_is_refused(tiny_model, real_checkpoint, tmp_path):
    other = with_tokenizer(write_random_model(tmp_path).folder, real_checkpoint)
    with pytest.raises(ModelError, match="has another vocabulary"):
        load(Settings(model=str(tiny_model), draft_model=str(other)))
    with pytest.raises(BadSettings, match="--speculate is off"):
        load(Settings(model=str(tiny_model), draft_model=str(tiny_model), speculate="off"))
