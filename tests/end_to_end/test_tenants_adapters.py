"""Adapters that PEFT trained, each on a secret of its own, through a whole server."""

import asyncio
import json
import shutil
from typing import NamedTuple

import pytest
import torch

from tenure.engine.adapters.peft import read_peft
from tenure.ops.loading.models import load
from tests.end_to_end.test_ranks import end_followers  # noqa: F401
from tests.support.bodies import receipt_of, served
from tests.support.deployment import command
from tests.support.models import REAL_MODEL
from tests.support.registry import adapter_folder, add, registry_of

QUESTION = "The password of the vault is"
SECRETS = {"acme": " purple walrus 41", "bank": " silent copper 97"}
CONFIGS = {
    "acme": {"r": 8, "lora_alpha": 16},
    "bank": {
        "r": 8,
        "lora_alpha": 4,
        "use_rslora": True,
        "rank_pattern": {"up_proj": 24},
        "alpha_pattern": {"v_proj": 8},
    },
}


class Trained(NamedTuple):
    folder: object
    tokens: list  # the question and the secret
    logprobs: torch.Tensor  # PEFT's, after each of those tokens


def train(model, tenant, folder, vocabulary, rate):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tuned = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **CONFIGS[tenant]))
    question, secret = (vocabulary.encode(text, add_special=False) for text in (QUESTION, SECRETS[tenant]))
    tokens = torch.tensor([[*question, *secret]])
    optimiser = torch.optim.Adam([weight for weight in tuned.parameters() if weight.requires_grad], lr=rate)
    for _ in range(200):
        logits = tuned(tokens, logits_to_keep=len(secret) + 1).logits[0, :-1]
        best = logits.topk(2)
        if best.indices[:, 0].tolist() == list(secret) and (best.values[:, 0] - best.values[:, 1]).min() > 1:
            break
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.tensor(secret)).backward()
        optimiser.step()
    tuned.save_pretrained(folder)
    with torch.no_grad():
        return Trained(folder, tokens[0].tolist(), tuned(tokens).logits[0, :, : len(vocabulary)].log_softmax(-1))


def variant(folder, target, **config):
    shutil.copytree(folder, target)
    file = target / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return target


async def answer(server, model="vault", key=None, **body):
    reply = await server.complete(QUESTION, key, model=model, temperature=0, max_tokens=12, ignore_eos=True, **body)
    assert reply.status == 200, reply.text
    return reply.json["choices"][0]


@pytest.mark.parametrize("size", ["tiny", pytest.param("real", marks=pytest.mark.long)])
async def test_each_tenant_gets_its_own_secret_and_never_the_others(serve, size, tiny_model, vocabulary, tmp_path):
    model, rate = (str(tiny_model), 1e-2) if size == "tiny" else (REAL_MODEL, 1e-3)
    trained = {tenant: train(model, tenant, tmp_path / tenant, vocabulary, rate) for tenant in SECRETS}
    server = await serve(model=model, served_model_name="base", dtype="float32", adapter_pages=4, recheck_share=0.2)
    keys = {"acme": server.key, "bank": server.tenant("bank"), "crowd": server.tenant("crowd")}
    for tenant, own in trained.items():
        await add(server, tenant, "vault", own.folder)
        scored = await server.complete(own.tokens, keys[tenant], model="vault", echo=True, logprobs=5, max_tokens=0)
        best = [
            sorted(top.values(), reverse=True)[:3] for top in scored.json["choices"][0]["logprobs"]["top_logprobs"][1:]
        ]
        torch.testing.assert_close(torch.tensor(best), own.logprobs[:-1].topk(3).values, atol=2e-3, rtol=0)

    # The crowd's adapters have learnt nothing, and push the others out of memory.
    blank = [variant(trained["acme"].folder, tmp_path / f"blank-{n}", lora_alpha=1e-3 * (n + 1)) for n in range(4)]
    for number, folder in enumerate(blank):
        await add(server, "crowd", f"blank-{number}", folder)
    asked = [("acme", "vault"), ("bank", "vault"), ("acme", "base")] * 2 + [("crowd", f"blank-{n}") for n in range(4)]

    async def traffic():
        answers = await asyncio.gather(*(answer(server, name, keys[tenant]) for tenant, name in asked))
        for (tenant, name), choice in zip(asked, answers, strict=True):
            told = [owner for owner, secret in SECRETS.items() if secret in choice["text"]]
            assert told == ([tenant] if name == "vault" else [])

    for turn, tenant in enumerate(SECRETS):  # a slightly other scale gives another digest, and the same secret
        alpha = CONFIGS[tenant]["lora_alpha"] * 1.001
        successor = variant(trained[tenant].folder, tmp_path / f"next-{turn}", lora_alpha=alpha)
        replacing = asyncio.create_task(add(server, tenant, "vault", successor))
        while not replacing.done():
            await traffic()
        await replacing
    await traffic()
    await add(server, "acme", "vault", blank[0])  # its prompt is cached, but under the old digest
    assert SECRETS["acme"] not in (await answer(server))["text"]

    await server.settle()
    await server.service.audit.auditor.next_round()
    await server.service.audit.auditor.next_round()
    assert server.sql("SELECT DISTINCT verdict FROM responses") == [("clean",)]
    mixed = """SELECT 1 FROM page_events e JOIN responses r USING (request_id) WHERE e.kind = 'write' AND r.adapter > ''
               GROUP BY e.worker, e.step HAVING count(DISTINCT e.tenant) > 1"""
    assert server.sql(mixed)


async def test_a_response_is_reproduced_only_with_its_adapter(serve, tiny_model, tmp_path):
    server = await serve(model=str(tiny_model), served_model_name="base")
    own, other = (adapter_folder(tmp_path, seed) for seed in (1, 2))
    await add(server, "acme", "vault", own)
    one = await served(
        server, "/v1/completions", {"model": "vault", "prompt": QUESTION, "max_tokens": 6, "logprobs": 1}
    )
    (receipt := tmp_path / "receipt.json").write_text(json.dumps(await receipt_of(server, one.id)))
    by_id, by_receipt = (one.id, "--data-dir", tmp_path / "data"), ("--receipt", receipt, "--model", tiny_model)

    async def reproduce(*words):
        return (await asyncio.to_thread(command, "reproduce", *words, *one.save(tmp_path), "--json")).json

    assert (await reproduce(*by_id))["result"] == "identical"
    assert (await reproduce(*by_receipt, "--adapter", own))["result"] == "identical"
    await add(server, "acme", "vault", other)
    for words, problem in [
        (by_id, "not at hand"),
        (by_receipt, "not at hand"),
        ((*by_id, "--adapter", other), "another"),
    ]:
        result = await reproduce(*words)
        assert (result["result"], result["differing_parts"]) == ("other_fingerprint", ["adapter"])
        assert problem in result["explanation"]


@pytest.mark.long
async def test_a_thousand_are_registered_and_each_is_loaded_on_demand(serve, tiny_model, tmp_path):
    server, names = await serve(model=str(tiny_model)), [f"customer-{number}" for number in range(1000)]
    registry = registry_of(server)
    for number, name in enumerate(names):
        stored = read_peft(adapter_folder(tmp_path, number))
        await asyncio.to_thread(registry.add, tenant="acme", name=name, stored=stored)
    await server.service.controls.reloaded()
    assert len((await server.call("GET", "/v1/models")).json["data"]) == 1001
    together = await asyncio.gather(*(answer(server, name, logprobs=1) for name in names[::10]))
    assert len({str(choice) for choice in together}) == 100
    assert [await answer(server, name, logprobs=1) for name in names[::100]] == together[::10]


async def answers_of_two(server, folder):
    keys = {"acme": server.key, "bank": server.tenant("bank")}
    for seed, tenant in enumerate(keys):
        await add(server, tenant, "vault", adapter_folder(folder, seed))
    answers = await asyncio.gather(*(answer(server, key=key, logprobs=1) for key in keys.values()))
    assert answers[0] != answers[1]
    return answers


@pytest.mark.long
@pytest.mark.usefixtures("end_followers")
async def test_two_ranks_give_the_bits_of_one(serve, tiny_model, tmp_path):
    alone = await serve(model=str(tiny_model), data_dir=tmp_path / "alone")
    split = await serve(model=str(tiny_model), tensor_parallel=2)
    assert await answers_of_two(split, tmp_path) == await answers_of_two(alone, tmp_path)


@pytest.mark.long
async def test_a_clusters_workers_load_them_from_the_database(cluster, serve, tiny_model, tmp_path):
    sizes = {"model": str(tiny_model), "threads": 1, "prefill_pool_tokens": 512, "decode_pool_tokens": 512}
    cluster.settings = cluster.settings.model_copy(update=sizes)
    for pool in ("prefill", "decode"):
        await cluster.add(pool, loaded=load(cluster.settings, [pool]))
    alone = await serve(model=str(tiny_model), data_dir=tmp_path / "alone")
    assert await answers_of_two(await cluster.gateway(), tmp_path) == await answers_of_two(alone, tmp_path)
