"""Tools, thinking and streams in all three chat protocols, through their SDKs with strict validation."""

import json
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tenure.engine.models.files import ModelFiles
from tenure.gateway.text.template import ChatTemplate
from tests.support.servers import HELLO

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Says <|im_end|> what it is like.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLS = "".join(
    f'\n<tool_call>\n{{"name": "weather", "arguments": {{"city": "{c}"}}}}\n</tool_call>' for c in ("Oslo", "Köln")
)
OUTPUT = f"<think>Two cities.</think>\n\nLet me look.{CALLS}"
CITIES = [{"city": "Oslo"}, {"city": "Köln"}]
MODEL = {"model": "weightless"}

# It shows what it is given, and names the tags by which a model's conventions are recognised.
TEMPLATE = """{# MARKS #}{{ tools | tojson if tools }}
{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{{ m.tool_call_id }}
{%- for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments.city }}]{% endfor %}<|im_end|>{% endfor %}"""
HISTORY = "<|im_start|>assistant:Let me look.[weather Oslo][weather Köln]<|im_end|><|im_start|>tool:Sleet{}<|im_end|>"


@pytest.fixture
def serve_with(serve, vocabulary, tmp_path):
    async def start(marks):
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE.replace("MARKS", marks))
        return await serve(template=ChatTemplate(ModelFiles("made up", tmp_path), vocabulary))

    return start


@pytest.fixture
async def qwen(serve_with):
    server = await serve_with("<tool_call> </think>")
    server.script = server.says(OUTPUT)
    return server


def prompt_of(server):
    return b"".join(map(server.service.models.find().vocabulary.spelling, server.script.prompt)).decode()


async def test_chat_completions_call_tools_and_take_their_results(qwen):
    async with qwen.sdk() as sdk:
        whole = await sdk.chat.completions.create(**MODEL, messages=HELLO, tools=TOOLS)
        assert json.dumps(TOOLS) in prompt_of(qwen)
        assert qwen.script.prompt.count(2) == 1  # the description's control token stayed text
        async with sdk.chat.completions.stream(
            **MODEL, messages=HELLO, tools=[TOOLS[0] | {"function": FUNCTION | {"strict": True}}]
        ) as stream:
            streamed = await stream.get_final_completion()
        for [choice] in (whole.choices, streamed.choices):
            message = choice.message
            assert (message.reasoning_content, message.content, choice.finish_reason) == (
                "Two cities.",
                "Let me look.",
                "tool_calls",
            )
            assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES

        result = {
            "role": "tool",
            "tool_call_id": message.tool_calls[0].id,
            "content": [{"type": "text", "text": "Sleet"}],
        }
        await sdk.chat.completions.create(**MODEL, messages=[*HELLO, whole.choices[0].message, result], tools=TOOLS)
        assert HISTORY.format(result["tool_call_id"]) in prompt_of(qwen)

    refused = (await qwen.chat(tools=TOOLS, tool_choice="none", max_tokens=200)).json["choices"][0]
    assert (refused["message"]["content"], refused["finish_reason"]) == (f"Let me look.{CALLS}", "stop")


async def test_responses_call_tools_and_take_their_results(qwen):
    tools = [{"type": "function", **FUNCTION}]
    async with qwen.sdk() as sdk:
        whole = await sdk.responses.create(**MODEL, input="Hello", instructions="Be brief.", tools=tools)
        assert "system:Be brief." in prompt_of(qwen)
        async with sdk.responses.stream(**MODEL, input=HELLO, tools=tools) as stream:
            events = [event async for event in stream]
            streamed = await stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Let me look."
        for response in (whole, streamed):
            thinking, _, *calls = response.output
            assert (thinking.content[0].text, response.output_text, response.status) == (
                "Two cities.",
                "Let me look.",
                "completed",
            )
            assert [json.loads(call.arguments) for call in calls] == CITIES

        result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "Sleet"}
        short = await sdk.responses.create(
            **MODEL, input=[*HELLO, *whole.output, result], tools=tools, max_output_tokens=2
        )
        assert HISTORY.format(result["call_id"]) in prompt_of(qwen)
        assert (short.status, short.incomplete_details.reason, short.usage.output_tokens) == (
            "incomplete",
            "max_output_tokens",
            2,
        )


async def test_anthropic_messages_call_tools_and_take_their_results(qwen):
    request = MODEL | {
        "tools": [{"name": "weather", "input_schema": PARAMETERS}],
        "system": [{"type": "text", "text": "Be brief."}],
    }
    async with qwen.anthropic() as sdk:
        whole = await sdk.messages.create(**request, messages=HELLO, max_tokens=200)
        assert whole.id == whole._request_id
        assert (await sdk.messages.count_tokens(**request, messages=HELLO)).input_tokens == whole.usage.input_tokens
        async with sdk.messages.stream(**request, messages=HELLO, max_tokens=200) as stream:
            streamed = await stream.get_final_message()
        assert streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens == whole.usage.input_tokens
        for message in (whole, streamed):
            thinking, text, *calls = message.content
            assert (thinking.thinking, text.text, message.stop_reason) == ("Two cities.", "Let me look.", "tool_use")
            assert [call.input for call in calls] == CITIES

        result = {"type": "tool_result", "tool_use_id": calls[0].id, "content": "Sleet"}
        history = [*HELLO, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
        stopped = await sdk.messages.create(
            **request,
            messages=[*history, {"role": "assistant", "content": "It is"}],
            max_tokens=200,
            stop_sequences=[" look"],
        )
        assert prompt_of(qwen).endswith(HISTORY.format(calls[0].id) + "It is")
        assert (stopped.content[1].text, stopped.stop_reason, stopped.stop_sequence) == (
            "Let me",
            "stop_sequence",
            " look",
        )
        assert [model.id async for model in sdk.models.list()] == ["weightless"]


async def test_llama_3_calls_are_bare_json(serve_with):
    server = await serve_with("ipython")
    server.says('{"name": "weather", "parameters": {"city": "Oslo"}}')
    message = (await server.chat(tools=TOOLS)).json["choices"][0]["message"]
    assert (message["content"], message["tool_calls"][0]["function"]) == (
        None,
        {"name": "weather", "arguments": '{"city": "Oslo"}'},
    )


async def test_a_template_that_knows_no_tools_is_given_them_as_text(server):
    server.script = server.says("Cold.")
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    history = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "Sleet"}]
    await server.chat([*HELLO, *history], tools=TOOLS)
    assert [text for text in (json.dumps(FUNCTION), '{"city": "Oslo"}', "Sleet") if text not in prompt_of(server)] == []


async def test_anthropics_errors_have_its_shape(server):
    async with server.anthropic() as sdk:
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
            await sdk.messages.create(
                **MODEL, max_tokens=1, messages=[{"role": "user", "content": "a " * 2000}], stream=True
            )
        assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")
        with pytest.raises(anthropic.BadRequestError, match="'image'"):
            await sdk.messages.create(
                **MODEL, max_tokens=1, messages=[{"role": "user", "content": [{"type": "image"}]}]
            )
    assert (await server.call("POST", "/v1/messages", key="wrong")).error["type"] == "authentication_error"


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
async def test_a_failure_in_mid_stream_raises_in_the_sdk(server, protocol):
    server.says("one two three")
    # Decoding raises, so the first token, which is prefill's, is the last.
    server.runtime.executors["decode"].runner = SimpleNamespace(run=lambda runs: 1 / 0)
    async with server.sdk() as oai, server.anthropic() as claude:
        create, arguments = {
            "chat": (oai.chat.completions.create, {"messages": HELLO}),
            "responses": (oai.responses.create, {"input": HELLO}),
            "messages": (claude.messages.create, {"messages": HELLO, "max_tokens": 9}),
        }[protocol]
        stream = await create(**MODEL, **arguments, stream=True)
        with pytest.raises((openai.APIError, anthropic.APIError), match="This request failed"):
            [event async for event in stream]
