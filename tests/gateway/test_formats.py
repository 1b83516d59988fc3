"""Each chat format: its grammar, its tags as control tokens, and its template's demands."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenure.gateway.chat.conversation import Call, Conversation, Tool, Turn
from tenure.gateway.chat.formats import format_of
from tenure.gateway.protocols.parts import text_of
from tests.support.chat import FORMATS, TEMPLATES, format_tokens
from tests.support.parsing import parsed, without_ids
from tests.support.servers import END_TOKEN

SHORT = {"type": "string", "maxLength": 6}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": SHORT | {"minLength": 1},
        "unit": {"type": "string", "enum": ["C", "7"]},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/short"}, "maxItems": 2},
    },
    "required": ["city", "code", "days"],
    "$defs": {"short": SHORT},
}
EITHER = {"type": "object", "anyOf": [{"properties": {key: SHORT}, "required": [key]} for key in "ab"]}
ARGUMENTS = {"city": 'Kö"ln', "unit": "7", "days": 3, "stops": ["a"]}
HELLO = [Turn("user", "Hello")]


@pytest.fixture(params=FORMATS)
def name(request):
    return request.param


@pytest.fixture(params=["special", "added", "plain text"])
def model(request, name, chat_model):
    """The format's tags are each a special token, an added token that is not flagged, or no token at all."""
    form = format_of(TEMPLATES[name])
    tags = () if request.param == "plain text" else format_tokens(form)
    return chat_model(TEMPLATES[name], tags, special=request.param == "special")


def random_walk(model, prepared, seed):
    """Any allowed token, with a liking for the ones that lead towards an end."""
    chance, matcher, tokens = random.Random(seed), prepared.sampling.grammar.start(), []
    while END_TOKEN not in tokens:
        allowed = np.unpackbits(np.frombuffer(matcher.allowed(), np.uint8), bitorder="little").nonzero()[0].tolist()
        ending = [token for token in allowed if token in model.vocabulary.added_tokens.values()]
        tokens.append(chance.choice(ending if ending and chance.random() < 0.3 else allowed))
        matcher.advance(tokens[-1:])
    hidden = set(model.vocabulary.control_tokens.values()) - prepared.style.tag_tokens
    return parsed(prepared.style, [model.spelled(token for token in tokens if token not in hidden)])


@pytest.mark.parametrize("parameters", [PARAMETERS, EITHER], ids=["properties", "union"])
def test_whatever_a_forced_call_says_is_one_valid_call(model, parameters):
    prepared = model.prepare(Conversation(HELLO, [Tool("a", "", parameters), Tool("b", "", parameters)], "required"))
    for seed in range(5):
        [call] = random_walk(model, prepared, seed)
        assert (call.kind, call.name in "ab") == ("call", True)
        jsonschema.validate(json.loads(call.text), parameters)


def test_a_forced_call_is_written_as_the_model_was_trained_to(model, name):
    parameters = PARAMETERS | {"required": []}
    prepared = model.prepare(Conversation(HELLO, [Tool("weather", "", parameters)], "required"))
    form = prepared.style.form
    assert form is format_of(TEMPLATES[name]) or name == "untrained"
    written = without_ids(form.write([Call("", "weather", ARGUMENTS)]))
    matcher = prepared.sampling.grammar.start()
    matcher.advance(model.vocabulary.encode(written, add_special=False))
    assert matcher.allowed()[0] == 1 << END_TOKEN
    assert [json.loads(part.text) for part in parsed(prepared.style, [written])] == [ARGUMENTS]


@pytest.mark.parametrize("name", ["hermes", "glm", "deepseek", "mistral"], indirect=True)
def test_under_a_schema_a_model_thinks_only_if_it_is_asked_to(model):
    opening, closing = format_of(model.template.source).thinking_tags
    for thinking in (None, True):
        prepared = model.prepare(Conversation(HELLO, schema={"enum": [[1]]}, thinking=thinking))
        assert model.spelled(prepared.prompt).endswith(opening) == bool(thinking)
        written, matcher = f"Hm, [2].{closing}\n" * bool(thinking) + "[1]", prepared.sampling.grammar.start()
        matcher.advance(model.vocabulary.encode(written, add_special=False))
        assert matcher.allowed()[0] == 1 << END_TOKEN
        parts = parsed(prepared.style, [written])
        assert (text_of(parts, "thinking"), text_of(parts, "text")) == ("Hm, [2]." if thinking else "", "[1]")


def test_no_template_refuses_a_conversation_or_drops_any_of_it(chat_model, name):
    model = chat_model(TEMPLATES[name])

    @settings(max_examples=60)
    @given(st.lists(st.sampled_from(["system", "user", "assistant", "call", "calls", "text and call"]), max_size=6))
    def check(kinds):
        turns, said = [], iter(f"word{n}x" for n in range(99))
        for kind in [*kinds, "user"] if not kinds or "call" not in kinds[-1] else kinds:
            calls = [Call(f"call_{next(said)}", next(said), {}) for _ in range(("call" in kind) + (kind == "calls"))]
            turns.append(Turn("assistant" if calls else kind, "" if kind in ("call", "calls") else next(said), calls))
            turns += [Turn("tool", next(said), answers=call.id) for call in calls]
        prompt = model.spelled(model.prepare(Conversation(turns, [Tool("offered", "", {})])).prompt)
        expected = ["offered", *(turn.text for turn in turns), *(call.name for turn in turns for call in turn.calls)]
        assert [text for text in expected if text not in prompt] == []

    check()


async def test_tags_that_are_special_tokens_divide_the_answer_on_every_protocol(serve, chat_model, name):
    form = format_of(TEMPLATES[name])
    model = chat_model(TEMPLATES[name], format_tokens(form))
    server = await serve(template=model.template, vocabulary=model.vocabulary)
    opening, closing = form.thinking_tags
    opened = name in ("glm", "deepseek")
    server.says(f"{'' if opened else opening}Hm{closing}{form.write([Call('', 'weather', ARGUMENTS)])}")
    function, hello = {"name": "weather", "parameters": PARAMETERS}, [{"role": "user", "content": "Hello"}]

    async with server.sdk() as openai, server.anthropic() as anthropic:
        chunks = await openai.chat.completions.create(
            model="weightless",
            messages=hello,
            tools=[{"type": "function", "function": function}],
            stream=True,
            extra_body={"chat_template_kwargs": {"enable_thinking": True}},
        )
        deltas = [chunk.choices[0].delta async for chunk in chunks]
        message = await anthropic.messages.create(
            model="weightless",
            messages=hello,
            tools=[{"name": "weather", "input_schema": PARAMETERS}],
            thinking={"type": "enabled", "budget_tokens": 1024},
            max_tokens=200,
        )
        response = await openai.responses.create(
            model="weightless", input=hello, tools=[{"type": "function", **function}], reasoning={"effort": "high"}
        )
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == message.content[0].thinking == "Hm"
    streamed = "".join(call.function.arguments for delta in deltas for call in delta.tool_calls or ())
    assert json.loads(streamed) == message.content[1].input == json.loads(response.output[1].arguments) == ARGUMENTS
