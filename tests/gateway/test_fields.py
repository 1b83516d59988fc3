"""Every field of the SDKs' and vLLM's requests is honoured, ignored or refused."""

import json
import typing
from pathlib import Path

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from tenure.gateway.protocols.anthropic.routes import MESSAGES
from tenure.gateway.protocols.openai.routes import CHAT, COMPLETIONS, RESPONSES
from tests.docs.fields import OPTION_OBJECTS, treatment
from tests.support.bodies import receipt_of
from tests.support.servers import HELLO

# The fields of vLLM 0.36's request classes, with their defaults.
VLLM = json.loads(Path(__file__).with_name("vllm_fields.json").read_text())
SDK_TYPES = {
    COMPLETIONS: [completion_create_params.CompletionCreateParamsStreaming],
    CHAT: [chat_create_params.CompletionCreateParamsStreaming],
    RESPONSES: [response_create_params.ResponseCreateParamsStreaming],
    MESSAGES: [module.MessageCreateParamsStreaming for module in (message_create_params, beta_message_create_params)],
}
LEAST = {
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 3},
    CHAT: {"messages": HELLO, "max_tokens": 3},
    RESPONSES: {"input": "Hello", "max_output_tokens": 3},
    MESSAGES: {"messages": HELLO, "max_tokens": 3},
}
each_route = pytest.mark.parametrize("route", SDK_TYPES, ids=lambda route: route.path)


def members(annotation):
    if hasattr(annotation, "__required_keys__"):
        return set(annotation.__annotations__)
    return set().union(*map(members, typing.get_args(annotation)))


@each_route
def test_each_field_of_the_sdks_and_of_vllm_is_in_exactly_one_list(route):
    honoured, ignored, refused = treatment(route).values()
    assert len(honoured | ignored | refused) == len(honoured) + len(ignored) + len(refused)
    sent = set(VLLM[route.path])
    for name, annotation in (item for kind in SDK_TYPES[route] for item in typing.get_type_hints(kind).items()):
        sent |= {name, *(f"{name}.{inner}" for inner in members(annotation) if name in OPTION_OBJECTS & honoured)}
    assert sent - honoured - ignored - refused == set()


@each_route
async def test_a_refused_field_is_named_and_vllms_defaults_are_all_accepted(server, route):
    for name in route.wire.REFUSED:
        reply = await server.call("POST", route.path, json=LEAST[route] | {name: {"type": "enabled"}})
        assert (reply.status, f"`{name}` is not supported" in reply.error["message"]) == (400, True)
    reply = await server.call("POST", route.path, json=VLLM[route.path] | LEAST[route])
    assert reply.status == 200, reply.text


@each_route
async def test_other_servers_ways_to_say_no_seed_and_no_limit_are_understood(server, route):
    server.says("word " * 20)
    [limit] = LEAST[route].keys() & {"max_tokens", "max_output_tokens"}
    for seed, none in ((-1, -1), (2**32 - 1, -2), (None, "inf")):
        reply = await server.call("POST", route.path, json=LEAST[route] | {"seed": seed, limit: none})
        receipt = await receipt_of(server, reply.request_id)
        assert (receipt["delivered_tokens"], receipt["seed"] == seed) == (22, False)


async def test_anthropics_earlier_output_format_is_enforced(serve, tiny_model):
    server, schema = await serve(model=str(tiny_model)), {"type": "json_schema", "schema": {"enum": ["yes"]}}
    reply = await server.call("POST", "/v1/messages", json={"messages": HELLO, "output_format": schema})
    assert reply.json["content"][0]["text"] == '"yes"'


async def test_anthropics_stop_reason_tells_the_window_from_the_maximum(serve):
    server = await serve(context_window=64)
    room = 64 - (await server.call("POST", "/v1/messages/count_tokens", json={"messages": HELLO})).json["input_tokens"]
    for limit, reason in ((room - 1, "max_tokens"), (room, "max_tokens"), (room + 1, "model_context_window_exceeded")):
        body = {"messages": HELLO, "max_tokens": limit, "ignore_eos": True}
        assert (await server.call("POST", "/v1/messages", json=body)).json["stop_reason"] == reason
        assert (
            f'"stop_reason":"{reason}"'
            in (await server.call("POST", "/v1/messages", json=body | {"stream": True})).text
        )
