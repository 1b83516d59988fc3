"""A model that is split over real processes: the same answers as a lone rank's, and clear errors when a rank fails."""

import asyncio
import json
import os

import openai
import psutil
import pytest

from tenure.engine.models.files import ModelError
from tenure.engine.ranks import group as groups
from tenure.engine.ranks.group import Command
from tenure.ops.loading.models import load
from tenure.ops.settings import BadSettings, Settings
from tests.support.families import servable, with_next_token_layer
from tests.support.ranks import followers_of
from tests.support.speculation import PROMPT, answers, counted, make_drafts_pay
from tests.support.system import eventually, wait_for

LONG_ANSWER = {"seed": 7, "logprobs": 1, "max_tokens": 60, "ignore_eos": True}


@pytest.fixture(autouse=True)
def end_followers():
    yield
    for follower in followers_of(os.getpid()):
        follower.kill()


@pytest.fixture
def sparse_model(family_checkpoint, real_checkpoint, tmp_path):
    files = with_next_token_layer(family_checkpoint("glm_moe_dsa"), tmp_path / "extended")
    return servable(files, tmp_path / "model", real_checkpoint)


@pytest.fixture
def dense_model(family_checkpoint, real_checkpoint, tmp_path):
    return servable(family_checkpoint("smollm3"), tmp_path / "model", real_checkpoint)


def notes(server, kind):
    return [json.loads(row[0]) for row in server.sql("SELECT detail FROM audit_notes WHERE kind = :k", k=kind)]


async def all_clean(server):
    await eventually(lambda: server.sql("SELECT DISTINCT verdict FROM responses") == [("clean",)])


@pytest.mark.parametrize(
    ("model", "drafts"),
    [
        ("sparse_model", "next-token layer"),
        pytest.param("dense_model", "copy", marks=pytest.mark.long),
        pytest.param("dense_model", "draft model", marks=pytest.mark.long),
    ],
)
async def test_two_ranks_that_draft_answer_as_one_that_does_not(serve, request, monkeypatch, tmp_path, model, drafts):
    make_drafts_pay(monkeypatch)
    model = request.getfixturevalue(model)
    alone = await serve(model=model, speculate="off", data_dir=tmp_path / "alone")
    drafter = {"draft_model": model} if drafts == "draft model" else {}
    split = await serve(model=model, tensor_parallel=2, page_size=7, decode_pool_tokens=280, **drafter)

    assert await answers(split, 20) == await answers(alone, 20)
    assert split.runtime.fingerprint == alone.runtime.fingerprint
    assert drafts in split.parts.loaded[0].drafts
    assert min(await counted(split)) > 0
    await all_clean(split)
    assert {(len(proof["digests"]), len(set(proof["digests"]))) for proof in notes(split, "ranks")} == {(2, 1)}


@pytest.mark.parametrize(
    "fault", ["hangs", *(pytest.param(f, marks=pytest.mark.long) for f in ("dies", "falls out of step"))]
)
async def test_pools_with_different_ranks_give_the_same_bits_even_when_a_rank_fails(
    serve, cluster, dense_model, monkeypatch, tmp_path, fault
):
    monkeypatch.setattr(groups, "PATIENCE_SECONDS", 3)
    alone = await serve(model=dense_model, speculate="off", data_dir=tmp_path / "alone")
    expected = (await alone.complete(PROMPT, **LONG_ANSWER)).json["choices"]

    def runtime(pool, ranks):
        return load(alone.parts.settings.model_copy(update={"tensor_parallel": ranks}), [pool]).runtime

    await cluster.add("prefill", runtime=runtime("prefill", 1))
    split = await cluster.add("decode", runtime=runtime("decode", 2))
    gateway = await cluster.gateway()
    assert (await gateway.complete(PROMPT, **LONG_ANSWER)).json["choices"] == expected

    executor = cluster.runtimes[split].executors["decode"]
    [follower], run, steps = executor.rank_group._followers, executor.runner.run, iter(range(1000))
    faults = {
        "dies": follower.process.kill,
        "hangs": psutil.Process(follower.process.pid).suspend,
        "falls out of step": lambda: follower.send(Command("zero", (executor.memories[0]._key, 0), False)),
    }

    def run_with_fault(runs):
        if next(steps) == 20:
            faults[fault]()
        return run(runs)

    executor.runner.run = run_with_fault
    asking = asyncio.create_task(gateway.complete(PROMPT, **LONG_ANSWER))
    await eventually(cluster.tasks[split].done)
    assert cluster.tasks.pop(split).exception().subgroup(groups.GroupFailed)
    await cluster.start(split, runtime=runtime("decode", 1))

    assert (await asking).json["choices"] == expected
    [failure] = notes(gateway, "ranks_failed")
    assert {"dies": "died", "hangs": "hung for 3 s", "falls out of step": "out of step"}[fault] in failure["cause"]
    assert follower.process.poll() is not None
    await all_clean(gateway)


def test_a_lone_server_whose_rank_dies_says_so_and_stops_and_its_log_is_whole(launch, tenure, tiny_model):
    server = launch("--model", tiny_model, "--quickstart", "--tensor-parallel", 2)
    assert "on each of 2 ranks" in server.printed("kernels")
    [follower] = followers_of(server.process.pid)
    with server.sdk(server.printed("tenant key"), strict=False) as sdk:
        stream = sdk.completions.create(
            model=str(tiny_model), prompt="Hi", max_tokens=2000, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        follower.kill()
        with pytest.raises(openai.APIError, match="one of the model's ranks failed"):
            list(stream)
    assert server.process.wait(30) == 1
    assert f"rank 1 (process {follower.pid}) died" in server.output

    server = launch("--model", tiny_model, "--tensor-parallel", 2)
    [follower] = followers_of(server.process.pid)
    assert server.stop() == 0
    wait_for(lambda: not follower.is_running())
    found = tenure.json("audit", "affected")
    assert (found["complete"], found["verdicts"]["clean"]) == (True, found["responses_checked"])


def test_ranks_that_cannot_work_are_refused_at_start(tiny_model):
    with pytest.raises(ModelError, match=r"cannot be split into 4 ranks.* can be 1, 2, 6\."):
        load(Settings(model=str(tiny_model), tensor_parallel=4))
    with pytest.raises(BadSettings, match="For different numbers, add --ray local"):
        load(Settings(model=str(tiny_model), decode_tensor_parallel=2))
    with pytest.raises(BadSettings, match="needs the native or the Triton kernels"):
        load(Settings(model=str(tiny_model), tensor_parallel=2, kernels="reference"))


@pytest.mark.long
async def test_ranks_serve_cache_groups_whose_heads_differ(serve, family_checkpoint, real_checkpoint, tmp_path):
    """Two ranks divide the sliding layers' two KV heads, and each keeps a copy of the full layers' one."""
    model = servable(family_checkpoint("gemma4 with experts"), tmp_path / "model", real_checkpoint)
    servers = [await serve(model=model, data_dir=tmp_path / str(ranks), tensor_parallel=ranks) for ranks in (1, 2)]
    alone, split = [await server.complete(list(range(40)), **LONG_ANSWER) for server in servers]
    assert split.json["choices"] == alone.json["choices"]
    await all_clean(servers[1])
