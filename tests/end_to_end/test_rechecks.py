"""Live rechecks, on a whole server."""

import asyncio
import random
import re

import pytest

from tenure.ops.drill.unseen import BadCell, NeighbourReader
from tests.support.bodies import ROUTES, WEATHER, cut_stream, served
from tests.support.families import servable, with_next_token_layer
from tests.support.reproducing import expect_difference_everywhere
from tests.support.servers import HELLO
from tests.support.speculation import answers, counted, make_drafts_pay
from tests.support.system import eventually

CHAT = "/v1/chat/completions"


async def rechecked(server):
    await eventually(lambda: not server.service.intake.in_flight and not len(server.engine.rechecks))
    await server.settle()
    return +server.service.metrics.recheck_results


async def test_whatever_a_tenant_sends_or_aborts_matches_and_is_not_billed(serve, tiny_model):
    server = await serve(model=str(tiny_model), recheck_share=1, chunk_tokens=23, decode_pool_tokens=1024)
    schema, chance = {"type": "json_schema", "json_schema": {"schema": WEATHER}}, random.Random(0)
    asks = [*ROUTES.items(), (CHAT, {"messages": HELLO, "max_tokens": 40, "response_format": schema})]
    asks.append(("/v1/completions", {"prompt": list(range(90)), "max_tokens": 0, "echo": True, "logprobs": 3}))
    extremes = {
        "temperature": [0, 1e-30, 0.7, 1e30],
        "top_k": [0, 1, 5],
        "top_p": [1, 0, 0.5],
        "min_p": [0, 1, 0.1],
        "repetition_penalty": [1, 1e-30, 1.3, 1e30],
        "presence_penalty": [0, -2, 2],
        "logit_bias": [{}, {"7": 100, "8": 100}, {"2": -100}],
        "stop": [[], ["e"]],
    }
    for _ in range(24):  # repeated text gets cache hits and drafts, and together they overflow the decode pool
        options = {name: chance.choice(values) for name, values in extremes.items()}
        asks.append(("/v1/completions", {"prompt": "one two " * chance.randint(1, 50), "max_tokens": 50} | options))
    responses = await asyncio.gather(*(served(server, route, body) for route, body in asks))
    await rechecked(server)
    usage = (await server.call("GET", "/v1/usage")).json
    counts = [one.events[0]["usage"] for one in responses]
    assert usage["requests"] == len(asks)
    assert usage["completion_tokens"] == sum(own.get("completion_tokens", own.get("output_tokens")) for own in counts)

    responses.append(await cut_stream(server, CHAT, {"messages": HELLO}, 3))
    assert await rechecked(server) == {"matched": len(responses) + 3 + 1}  # two of the requests have more choices
    assert not server.service.models.find().switch.reason
    listed = (await server.call("GET", "/v1/receipts")).json["data"]
    assert [(r["verdict"], r["recheck"]) for r in listed] == [("clean", "matched")] * len(responses)
    assert server.sql("SELECT recheck FROM responses") == [("matched",)] * len(responses)
    kinds = server.sql("SELECT DISTINCT pool, tenant, kind FROM page_events WHERE attempt < 0 ORDER BY kind")
    assert kinds == [("prefill", "acme", kind) for kind in ("allocate", "read", "release", "scrub", "write")]
    assert (await server.ask("GET", "/admin/audit/verify")).json["ok"]


@pytest.mark.parametrize("fault", [NeighbourReader, BadCell])
async def test_a_fault_that_no_guard_or_record_shows_throws_the_switch_and_clears_nobody(
    serve, tiny_model, tenure, fault
):
    server = await serve(model=str(tiny_model), recheck_share=1)
    bystander = server.tenant("bystander")
    sound = await server.complete("Hello", key=bystander)
    assert await rechecked(server) == {"matched": 1}
    fault(server.runtime)
    faulty = await server.complete(list(range(1000, 1060)), max_tokens=40, seed=0, ignore_eos=True)
    await eventually(lambda: server.service.models.find().switch.reason)

    assert faulty.request_id in server.service.models.find().switch.reason
    assert (await server.complete()).error["code"] == "model_disabled"
    assert not +server.service.metrics.guard_trips
    assert 'tenure_rechecks_total{result="differed"} 1' in (await server.ask("GET", "/metrics")).text
    affected = (await server.ask("GET", "/admin/audit/affected")).json
    assert (affected["complete"], affected["differed_request_ids"]) == (False, [faulty.request_id])
    assert affected["headline"].startswith("1 responses differed")
    rebuilt = (await server.ask("GET", "/admin/audit/affected?rebuild=true")).json
    assert (rebuilt["verdicts"], rebuilt["evidence"]["problems"]) == (affected["verdicts"], [])
    await expect_difference_everywhere(server, tenure, faulty.request_id)
    verdicts = dict(server.sql("SELECT request_id, verdict FROM responses WHERE outcome = 'completed'"))
    assert verdicts == {sound.request_id: "unknown", faulty.request_id: "unknown"}
    assert (await server.call("GET", f"/v1/receipts/{sound.request_id}", key=bystander)).json["verdict"] == "unknown"
    story = (await server.ask("GET", f"/admin/audit/request/{faulty.request_id}")).json
    found = [entry["detail"] for entry in story["timeline"] if entry["event"] == "recheck_differed"]
    assert story["recheck"] == "differed"
    assert re.fullmatch(r"prefill-0: at token [1-9]\d* of sequence 0", *found)  # prefill itself samples token 0

    began = affected["evidence"]["covers"]["from"]
    statement = (await server.call("GET", f"/v1/statement?since={began}", key=bystander)).json
    assert (statement["status"], statement["data_reached_others"]) == ("undetermined", None)
    assert (statement["verdicts"]["clean"], statement["verdicts"]["unknown"]) == (0, 1)
    assert faulty.request_id not in str(statement)
    report = await server.ask("GET", "/admin/audit/report/bystander")
    assert (report.json["status"], faulty.request_id in report.text) == ("undetermined", False)
    assert (await server.ask("GET", "/admin/audit/verify")).json["ok"]
    await server.ask("POST", "/admin/models/enable")
    await server.service.audit.auditor.next_round()
    assert not server.service.models.find().switch.reason


async def test_about_the_given_share_of_responses_is_rechecked(serve):
    server = await serve(recheck_share=0.25)
    server.service.rechecks._chance = random.Random(0)
    await asyncio.gather(*(server.complete(max_tokens=2) for _ in range(200)))
    assert 35 <= (await rechecked(server))["matched"] <= 65


@pytest.mark.parametrize(
    "settings", [{"quantize": "int8"}, pytest.param({"tensor_parallel": 2}, marks=pytest.mark.long)], ids=str
)
async def test_sparse_attention_experts_and_drafts_match_too(
    serve, family_checkpoint, real_checkpoint, tmp_path, monkeypatch, settings
):
    make_drafts_pay(monkeypatch)
    files = with_next_token_layer(family_checkpoint("glm_moe_dsa"), tmp_path / "extended")
    model = servable(files, tmp_path / "model", real_checkpoint)
    server = await serve(model=model, recheck_share=1, page_size=7, decode_pool_tokens=400, **settings)
    sequences = sum(map(len, await answers(server, tokens=40)))
    assert await rechecked(server) == {"matched": sequences}
    assert sum(await counted(server)) > 0
