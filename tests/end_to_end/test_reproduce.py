"""A response can be made again from its two bodies, and the result says whether it was touched."""

import asyncio
import dataclasses

import pytest

from tenure.engine.audit.receipts.binder import Trail
from tenure.gateway.protocols.openai.chat import ChatReply
from tenure.ops.drill.unseen import NeighbourReader
from tests.support.bodies import ROUTES, WEATHER, Served, cut_stream, receipt_of, served
from tests.support.chat import TEMPLATES
from tests.support.models import FASTEST
from tests.support.processes import Command
from tests.support.reproducing import expect_difference_everywhere, kinds, reproduced
from tests.support.servers import HELLO

CHAT = "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "weather", "parameters": WEATHER}}
DAY = 86_400_000


async def test_every_kind_of_request_is_identical_alone_and_on_another_instruction_set(serve, tiny_model):
    server = await serve(
        model=str(tiny_model), instruction_set=FASTEST, prefill_pool_tokens=4096, decode_pool_tokens=4096
    )
    schema = {"type": "json_schema", "json_schema": {"schema": WEATHER}}
    anthropic_tool = {"tools": [{"name": "weather", "input_schema": WEATHER}], "tool_choice": {"type": "any"}}
    asks = [
        *ROUTES.items(),
        (CHAT, {"messages": HELLO, "max_tokens": 60, "tools": [TOOL], "tool_choice": "required", "n": 2}),
        (CHAT, {"messages": HELLO, "max_tokens": 40, "response_format": schema, "logprobs": True}),
        (CHAT, {"messages": HELLO, "max_tokens": 40, "stop": ["e"], "n": 3, "frequency_penalty": 1}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 60, **anthropic_tool}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 60, "tools": [TOOL], "tool_choice": "required"}),
        ("/v1/completions", {"prompt": "Score this text", "max_tokens": 0, "echo": True, "logprobs": 1}),
        ("/v1/completions", {"prompt": "Nothing", "max_tokens": 0}),
    ]
    sending = (served(server, route, body | {"stream": stream}) for route, body in asks for stream in (False, True))
    responses = await asyncio.gather(*sending)
    assert "call_" in responses[8].text
    responses += [await cut_stream(server, route, {"messages": HELLO, "n": 2}, 5) for route in (CHAT, "/v1/messages")]
    limited = await served(server, CHAT, {"messages": HELLO, "n": 2, "ignore_eos": True}, server.tenant("t", tpm=60))
    assert limited.events[0]["choices"][0]["finish_reason"] == "length"
    responses.append(limited)
    results = await reproduced(server, responses)
    assert kinds(results) == ["identical"] * len(responses)
    assert [result["compared"] for result in results] == ["whole"] * 20 + ["nothing"] * 2 + ["start"] * 2 + ["whole"]


async def test_thinking_and_the_templates_date_are_as_they_were_but_a_changed_template_is_no_leak(serve, chat_model):
    dated = chat_model("{{ strftime_now('%d %b %Y %H:%M:%S') }}" + TEMPLATES["glm"], ["<think>", "</think>"])
    server = await serve(template=dated.template, vocabulary=dated.vocabulary)
    clock = server.service.meter.clock
    server.service.meter.clock = lambda: clock() - 40 * DAY
    responses = [await served(server, CHAT, {"messages": HELLO, "max_tokens": 9, "stream": s}) for s in (False, True)]
    assert "reasoning_content" in responses[0].text
    await server.settle()
    assert kinds(await reproduced(server, responses, server.parts.loaded[0])) == ["identical"] * 2
    changed = chat_model("Be brief." + TEMPLATES["glm"], ["<think>", "</think>"]).template
    [result] = await reproduced(server, responses[:1], dataclasses.replace(server.parts.loaded[0], template=changed))
    assert (result["result"], result["differing_parts"]) == ("other_fingerprint", ["template"])


async def test_text_that_the_gateway_changed_differs_though_its_tokens_are_right(server, monkeypatch):
    whole = ChatReply.whole
    with monkeypatch.context() as patch:
        patch.setattr(ChatReply, "whole", lambda self, deltas: whole(self, [deltas[0]._replace(text="Not yours")]))
        one = await served(server, CHAT, {"messages": HELLO, "max_tokens": 4})
    assert kinds(await reproduced(server, [one], server.parts.loaded[0])) == ["differs"]


async def test_the_command_tells_a_fault_from_another_body_or_fingerprint(serve, tiny_model, tenure, tmp_path):
    server = await serve(model=str(tiny_model))
    body = {"prompt": list(range(1000, 1040)), "max_tokens": 30, "temperature": 0, "logprobs": 0}
    sound = await served(server, "/v1/completions", body)
    NeighbourReader(server.runtime)
    faulty = await served(server, "/v1/completions", body)
    assert (await receipt_of(server, faulty.id))["verdict"] == "clean"

    async def result(one, *flags, status=1):
        return await asyncio.to_thread(tenure.json, "reproduce", one.id, *one.save(tmp_path), *flags, status=status)

    assert (await result(sound, status=0))["result"] == "identical"
    assert (await result(Served(faulty.id, body | {"max_tokens": 29}, faulty.text)))["result"] == "other_request"
    assert (await result(Served(sound.id, body, faulty.text)))["result"] == "other_response"
    assert (await result(faulty, "--quantize", "int8"))["differing_parts"] == ["precision"]
    assert (await server.ask("GET", "/admin/audit/affected")).json["complete"]

    found = await result(faulty)
    right, wrong = (one.events[0]["choices"][0]["logprobs"] for one in (sound, faulty))
    first = next(n for n in range(30) if right["token_logprobs"][n] != wrong["token_logprobs"][n])
    assert (found["result"], found["first_difference"], found["expected_token"]) == (
        "differs",
        first,
        right["tokens"][first],
    )
    assert (found["verdict"], found["recheck"]) == ("unknown", "differed")
    await expect_difference_everywhere(server, tenure, faulty.id)
    affected = (await server.ask("GET", "/admin/audit/affected")).json
    assert (affected["complete"], affected["differed_request_ids"]) == (False, [faulty.id])


@pytest.mark.parametrize(("where", "status", "says"), [("snapshot", 2, "digest.key"), ("data", 1, "was refused")])
async def test_a_response_that_cannot_be_reproduced_gets_the_reason(server, tenure, tmp_path, where, status, says):
    one = Served((await server.complete([])).request_id, {"prompt": []}, "{}")
    await asyncio.to_thread(tenure, "audit", "snapshot", tmp_path / "snapshot")
    command = Command(tmp_path / where)
    assert says in (await asyncio.to_thread(command, "reproduce", one.id, *one.save(tmp_path), status=status)).stderr


def test_the_first_difference_is_never_late():
    """With one byte for each token, about 16 of these would be."""

    def trail(key, tokens):
        made = Trail(key.to_bytes(16), with_logprobs=False)
        made.add([[token] for token in tokens], None, hit_limit=True)
        return made

    found = {trail(key, [5, 6, 7, 8]).first_difference(trail(key, [5, 9, 7, 8]).summary()) for key in range(4096)}
    assert found == {1}
