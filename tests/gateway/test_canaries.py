import asyncio
import copy
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tenure.gateway.watchdog import canaries
from tenure.gateway.watchdog.canaries import Canaries
from tenure.ops import host
from tenure.ops.loading.boot import Loaded
from tenure.ops.loading.models import load
from tenure.ops.settings import Settings
from tests.support.models import FASTEST, NATIVE
from tests.support.rig import expected_output, plain_runtime
from tests.support.servers import serving
from tests.support.system import require

BASELINES = "SELECT detail FROM audit_notes WHERE kind = 'canary_baseline' ORDER BY seq"


async def test_a_changed_answer_trips_the_switch_even_against_an_earlier_starts_baseline(server):
    await Canaries(server.service, server.service.models.find()).round()
    restarted = Canaries(server.service, server.service.models.find())
    await restarted.round()
    assert (+server.service.metrics.canary_results, server.service.models.find().switch.reason) == (
        {"matched": 4},
        None,
    )
    assert server.engine.workers()[0].pages["cached"] == 0

    memory = server.runtime.executors["decode"].memories[0]
    scatter = memory.scatter
    memory.scatter = lambda page, slots, payload: scatter(
        page, slots, b"\1" + payload[1:]
    )  # after G3, and unseen by the log
    await Canaries(server.service, replace(server.service.models.find(), fingerprint="another")).round()
    assert server.service.models.find().switch.reason is None
    await restarted.round()
    assert "differs from its first" in server.service.models.find().switch.reason
    assert (await server.complete()).error["code"] == "model_disabled"

    await server.ask("POST", "/admin/models/enable", new_baseline=True)
    await restarted.round()
    assert server.service.models.find().switch.reason is None


@pytest.fixture
def boot(tmp_path, vocabulary, template):
    """Each boot has the same data directory, and lasts as long as its block."""

    def start(model="weightless", vocabulary=vocabulary, **options):
        small = {"prefill_pool_tokens": 128, "decode_pool_tokens": 128, "chunk_tokens": 16, "max_batch": 4}
        settings = Settings(data_dir=tmp_path / "data", model=str(model), speculate="off", **small, **options)
        if model != "weightless":
            return serving(settings, [load(settings)])
        runtime = plain_runtime(8, 8, 16, 128, len(vocabulary))
        return serving(settings, [Loaded(runtime, vocabulary, template, "none", "none", "none")])

    return start


async def probe(server):
    """Returns how the boot's rounds have gone, and how many baselines there are then."""
    await Canaries(server.service, server.service.models.find()).round()
    return +server.service.metrics.canary_results, len(server.sql(BASELINES))


async def test_a_baseline_survives_another_build_processor_template_and_defaults(
    boot, tiny_model, tmp_path, monkeypatch
):
    require(NATIVE, "a C compiler, to build the native kernels")
    async with boot(tiny_model, instruction_set="baseline") as server:
        assert await probe(server) == ({"matched": 2}, 2)

    folder = shutil.copytree(tiny_model, tmp_path / "moved")
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    defaults = {"do_sample": True, "temperature": 2.0, "repetition_penalty": 1.5, "eos_token_id": [5, 6]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    monkeypatch.setattr("tenure.ops.loading.boot.build_id", lambda: "a newer build")
    monkeypatch.setattr(host, "processor", lambda: "a newer processor")
    async with boot(folder, instruction_set=FASTEST, page_size=8) as upgraded:
        assert await probe(upgraded) == ({"matched": 2}, 2)


async def test_what_a_baseline_holds_is_fixed_because_later_releases_compare_with_it(server):
    await probe(server)
    vocabulary, digest = server.service.models.find().vocabulary, server.service.audit.digests.canary
    prompt = vocabulary.encode("The marker is Heron 48213. " * 4 + "The marker is", add_special=True)
    question = f'["weightless", 49152, {prompt}, 6, {{"ignore_eos": true, "logprobs": 5, "temperature": 0}}]'
    answer = str([[token, 0.0, []] for token in expected_output(prompt, 6)])
    stored = json.loads(server.sql(BASELINES)[0][0])
    assert (stored["question"], stored["answer"]) == (digest(question), digest(answer))


async def test_another_question_gets_a_baseline_of_its_own_and_raises_no_alarm(boot, vocabulary, monkeypatch):
    async with boot() as server:
        assert await probe(server) == ({"matched": 2}, 2)
        monkeypatch.setitem(canaries._PROMPTS, "_canary-seeker", "Another prompt")
        assert await probe(server) == ({"matched": 4}, 3)
        monkeypatch.setitem(canaries._SAMPLING, "logprobs", 2)
        assert await probe(server) == ({"matched": 6}, 5)
    with_a_token_more = copy.copy(vocabulary)
    with_a_token_more._bytes = [*vocabulary._bytes, b"<added>"]
    async with boot(vocabulary=with_a_token_more) as server:
        assert await probe(server) == ({"matched": 2}, 7)


@pytest.mark.parametrize("had_matched", [False, True])
async def test_the_baselines_host_is_in_doubt_too_unless_the_other_has_given_both_answers(
    boot, monkeypatch, had_matched
):
    boots = {}
    for name in ("first", "bystander", "last"):
        monkeypatch.setattr(host, "identity", lambda name=name: {"machine": name, "kernel": name})
        async with boot() as server:
            boots[server.service.audit.log.head.chain] = name
            own = Canaries(server.service, server.service.models.find())
            if name != "last" or had_matched:
                await own.round()
            if name == "last":
                server.says("wrong")
                await own.round()
                await server.service.audit.log.settled()
            doubted = {boots[chain] for (chain,) in server.sql("SELECT boot FROM doubted_boots")}
    assert doubted == ({"last"} if had_matched else {"first", "last"})


async def test_a_timeout_only_alerts(server, caplog):
    script = server.says("late")
    script.allowed.clear()
    await Canaries(server.service, server.service.models.find(), timeout_seconds=0.05).round()
    script.allowed.set()
    assert "got no answer" in caplog.text
    assert (+server.service.metrics.canary_results, (await server.complete()).status) == ({"unanswered": 1}, 200)


@pytest.mark.parametrize(("busy", "minutes"), [(False, [15, 30, 45]), (True, [1, 2, 3])])
async def test_an_idle_server_is_probed_less_often(server, monkeypatch, busy, minutes):
    own, slept, rounds = Canaries(server.service, server.service.models.find()), [], []

    async def sleep(seconds):
        slept.append(seconds)
        if busy:
            await server.complete()

    async def count_a_round():
        rounds.append(sum(slept) / 60)
        if len(rounds) == 3:
            raise asyncio.CancelledError

    monkeypatch.setattr("tenure.gateway.watchdog.canaries.asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(own, "round", count_a_round)
    with pytest.raises(asyncio.CancelledError):
        await own.run()
    assert rounds == minutes
