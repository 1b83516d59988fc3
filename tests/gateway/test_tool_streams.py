"""Cut and long calls, thinking and enforcement, as the official SDKs see them on each protocol."""

import json
import re

import pytest

from tenure.gateway.chat.conversation import Call
from tenure.gateway.chat.formats import format_of
from tests.support.chat import TEMPLATES
from tests.support.servers import HELLO

WRITE = {"name": "write", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}
LONG = {"text": 'A "line" with </tool_call>.\n' * 20}
MODEL = {"model": "weightless"}
CHAT = MODEL | {"messages": HELLO, "tools": [{"type": "function", "function": WRITE}]}
RESPONSES = MODEL | {"input": HELLO, "tools": [{"type": "function", **WRITE}]}
MESSAGES = MODEL | {"messages": HELLO, "tools": [{"name": "write", "input_schema": WRITE["parameters"]}]}


@pytest.fixture(params=["hermes", "qwen coder"])
async def server(request, serve, chat_model):
    form = format_of(TEMPLATES[request.param])
    model = chat_model(TEMPLATES[request.param], form.thinking_tags)
    server = await serve(template=model.template, vocabulary=model.vocabulary)
    server.form = form
    return server


async def test_a_long_call_arrives_in_pieces_and_each_stream_helper_puts_it_together(server):
    server.says("Well." + server.form.write([Call("", "write", LONG), Call("", "write", {})]))
    async with server.sdk() as openai, server.anthropic() as anthropic:
        async with openai.chat.completions.stream(**CHAT) as stream:
            counts = [sum([event.type == "tool_calls.function.arguments.delta" async for event in stream])]
            [choice] = (await stream.get_final_completion()).choices
        async with openai.responses.stream(**RESPONSES) as stream:
            counts += [sum([event.type == "response.function_call_arguments.delta" async for event in stream])]
            items = (await stream.get_final_response()).output
        async with anthropic.messages.stream(**MESSAGES, max_tokens=900) as stream:
            counts += [sum([event.type == "input_json" async for event in stream])]
            message = await stream.get_final_message()
    assert min(counts) > 50
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [LONG, {}]
    assert [json.loads(item.arguments) for item in items[1:]] == [b.input for b in message.content[1:]] == [LONG, {}]
    assert (choice.finish_reason, message.stop_reason) == ("tool_calls", "tool_use")
    assert {item.status for item in items} == {"completed"}


@pytest.mark.parametrize("cause", ["limit", "end token"])
async def test_a_call_that_was_cut_off_is_never_complete(server, cause):
    cut = server.form.write([Call("", "write", LONG)])[:500]
    script = server.says(cut)
    limit = len(script.tokens) + (cause == "end token") * 9
    async with server.sdk() as openai, server.anthropic() as anthropic:
        [whole] = (await openai.chat.completions.create(**CHAT, max_tokens=limit)).choices
        chunks = [
            c.choices[0] async for c in await openai.chat.completions.create(**CHAT, max_tokens=limit, stream=True)
        ]
        response = await openai.responses.create(**RESPONSES, max_output_tokens=limit)
        async with openai.responses.stream(**RESPONSES, max_output_tokens=limit) as stream:
            events = [event async for event in stream]
        async with anthropic.messages.stream(**MESSAGES, max_tokens=limit) as stream:
            message = await stream.get_final_message()
    assert (whole.message.tool_calls, whole.message.content) == (None, cut)
    assert [(item.type, item.status) for item in response.output] == [
        ("message", "incomplete" if cause == "limit" else "completed")
    ]
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(call.function.arguments for chunk in chunks for call in chunk.delta.tool_calls or ()))
    assert (chunks[-1].finish_reason, message.stop_reason, message.content[-1].text) == ("length", "max_tokens", cut)
    assert (events[-1].type, events[-1].response.output[0].status) == ("response.incomplete", "incomplete")
    assert "response.function_call_arguments.done" not in {event.type for event in events}


async def test_a_custom_tools_long_input_is_streamed_as_text(server):
    server.says(server.form.write([Call("", "patch", {"input": LONG["text"]})]))
    tools = [{"type": "custom", "name": "patch"}]
    async with server.sdk() as openai, openai.responses.stream(**MODEL, input="Hi", tools=tools) as stream:
        deltas = [event.delta async for event in stream if event.type == "response.custom_tool_call_input.delta"]
        [item] = (await stream.get_final_response()).output
    assert (len(deltas) > 50, "".join(deltas), item.input) == (True, LONG["text"], LONG["text"])


@pytest.mark.parametrize("server", ["hermes"], indirect=True)
async def test_a_stop_string_cuts_a_call_off_unless_it_is_the_closing_tag(server):
    server.says(server.form.write([Call("", "write", {"text": "a"})]))
    for stop, has_call in [("</tool_call>", True), ("\n<", False)]:
        message = (await server.chat(tools=CHAT["tools"], stop=stop)).json["choices"][0]["message"]
        assert ("tool_calls" in message) == has_call


@pytest.mark.parametrize("server", ["hermes"], indirect=True)
async def test_stop_strings_pass_over_the_thinking_and_usage_counts_it(server):
    thinking = len(server.says("<think>One.\nSTOP. Two.</think>").tokens)
    server.says("<think>One.\nSTOP. Two.</think>\n\nYes.\nNo.")
    stops = ["STOP", "\n"]
    async with server.sdk() as openai, server.anthropic() as anthropic:
        chat = await openai.chat.completions.create(**MODEL, messages=HELLO, stop=stops, n=2)
        response = await openai.responses.create(**MODEL, input=HELLO, extra_body={"stop": stops})
        asked = {"thinking": {"type": "adaptive"}, "stop_sequences": stops, "max_tokens": 99}
        async with anthropic.messages.stream(**MODEL, messages=HELLO, **asked) as stream:
            message = await stream.get_final_message()
    assert chat.choices[0].message.reasoning_content == message.content[0].thinking == "One.\nSTOP. Two."
    assert chat.choices[0].message.content == response.output_text == message.content[1].text == "Yes."
    assert chat.usage.completion_tokens_details.reasoning_tokens == 2 * thinking
    assert response.usage.output_tokens_details.reasoning_tokens == thinking
    assert message.usage.output_tokens_details.thinking_tokens == thinking


async def test_every_route_enforces_structured_outputs_on_a_real_sampler(serve, tiny_model):
    server = await serve(model=str(tiny_model))
    routes = {
        "completions": ({"prompt": "Hi", "max_tokens": 60}, lambda body: body["choices"][0]["text"]),
        "chat/completions": ({"messages": HELLO}, lambda body: body["choices"][0]["message"]["content"]),
        "responses": ({"input": HELLO}, lambda body: body["output"][0]["content"][0]["text"]),
        "messages": ({"messages": HELLO}, lambda body: body["content"][0]["text"]),
    }
    for structured, pattern in [
        ({"choice": ["yes", 'n"ö']}, 'yes|n"ö'),
        ({"regex": r"^\d{2}/[a-c]$"}, r"\d{2}/[a-c]"),
        ({"grammar": 'root ::= "SELECT " column\ncolumn ::= "a" | [0-9]'}, "SELECT [a0-9]"),
        ({"grammar": 'start: "<" NAME ">"\nNAME: /[x<>]{2}/  // a comment'}, "<[x<>]{2}>"),
        ({"json": '{"enum": [[1], {"a": 2}]}'}, r'\[1\]|\{"a": 2\}'),
    ]:
        for route, (body, text_of) in routes.items():
            reply = await server.call("POST", f"/v1/{route}", json=body | {"structured_outputs": structured})
            assert re.fullmatch(pattern, text_of(reply.json)), (route, reply.text)
    for body, named in [
        ({"structured_outputs": {}}, "exactly one of"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one of"),
        ({"structured_outputs": {"regex": "(?=a)"}}, "`structured_outputs` cannot be enforced"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "Give only one"),
        ({"structured_outputs": {"regex": "a"}, "tools": CHAT["tools"]}, "no way to call a tool"),
    ]:
        reply = await server.chat(**body)
        assert (reply.status, named in reply.error["message"]) == (400, True), reply.text


async def test_each_protocol_asks_for_a_strict_tool_to_be_enforced(server):
    unique = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True, "minItems": 2}}}
    for strict in (False, True):
        function = {"name": "tag", "parameters": unique, "strict": strict}
        for route, body in {
            "chat/completions": CHAT | {"tools": [{"type": "function", "function": function}], "max_tokens": 1},
            "responses": RESPONSES | {"tools": [{"type": "function", **function}], "max_output_tokens": 1},
            "messages": MESSAGES | {"tools": [function | {"input_schema": unique}], "max_tokens": 1},
        }.items():
            reply = await server.call("POST", f"/v1/{route}", json=body)
            assert (reply.status, "#/properties/tags/uniqueItems" in reply.text) == (
                (400, True) if strict else (200, False)
            )
