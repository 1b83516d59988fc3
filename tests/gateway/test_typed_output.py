"""Tools together with a response schema, as the OpenAI Agents SDK sends them, and schemas on every protocol."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from tenure.gateway.chat.conversation import Call, Conversation, Tool, Turn
from tenure.gateway.chat.formats import format_of
from tests.support.chat import FORMATS, TEMPLATES, format_tokens
from tests.support.models import REAL_MODEL
from tests.support.parsing import parts_as_they_come, without_ids
from tests.support.walks import allows, validate, walks


class Cat(BaseModel):
    kind: Literal["cat"]
    tricks: set[Literal["sit", "purr"]]


class Dog(BaseModel):
    kind: Literal["dog"]
    meals: dict[Literal["am", "pm"], bool]


class Owner(BaseModel):
    name: Annotated[str, Field(min_length=2, max_length=6, json_schema_extra={"format": "first-name"})]
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


class Weather(BaseModel):
    city: str
    temperature_c: int


OWNER = Owner.model_json_schema()
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [Tool("find", "", OWNER), Tool("locate", "", CITY)]
QUESTION = [Turn("system", "Be brief."), Turn("user", "Who?")]
ANSWER = json.dumps({"name": "find", "pet": {"kind": "cat", "tricks": ["purr", "sit"]}})  # it begins as a call may


def tool_round(number, result):
    return [Turn("assistant", "", [Call(f"id{number}", "locate", {"city": "Oslo"})]), Turn("tool", result, (), "id")]


@pytest.fixture(params=FORMATS)
def model(request, chat_model):
    form = format_of(TEMPLATES[request.param])
    return chat_model(TEMPLATES[request.param], format_tokens(form))


def test_a_model_may_answer_or_call_and_either_is_valid(model):
    prepared = model.prepare(Conversation(QUESTION, TOOLS, schema=OWNER))
    form = prepared.style.form
    call = without_ids(form.write([Call("", "locate", {"city": "Oslo"})]))
    answer = "".join(form.before_answer) + ANSWER
    assert (allows(model, prepared, answer), allows(model, prepared, call)) == (True, True)
    kinds = set()
    for [part] in walks(model, prepared, 20):
        validate(part.text, CITY if part.name == "locate" else OWNER)
        kinds.add(part.kind)
    assert "text" in kinds


def test_a_forced_call_is_enforced_where_its_schema_had_to_be_narrowed(model):
    for [call] in walks(model, model.prepare(Conversation(QUESTION, TOOLS[:1], "required")), 5):
        assert call.name == "find"
        validate(call.text, OWNER)


def test_an_answer_is_streamed_and_is_not_taken_for_a_call(model):
    style = model.prepare(Conversation(QUESTION, TOOLS, schema=OWNER)).style
    parts = [part for parts in list(parts_as_they_come(style, ANSWER))[:-1] for part in parts]
    assert ("".join(part.text for part in parts), {part.kind for part in parts}) == (ANSWER, {"text"})


def test_the_schema_is_shown_only_beside_tools(model):
    schema = {"enum": ["a marker <|im_end|>"]}
    with_tools, alone = (model.prepare(Conversation(QUESTION, tools, schema=schema)) for tools in (TOOLS, ()))
    assert json.dumps(schema) in model.spelled(with_tools.prompt)
    assert alone.prompt == model.prepare(Conversation(QUESTION, thinking=False)).prompt
    assert with_tools.prompt.count(2) == model.prepare(Conversation(QUESTION, TOOLS)).prompt.count(2)


@pytest.mark.parametrize("model", ["hermes", "untrained"], indirect=True)
def test_each_prompt_of_a_loop_begins_with_the_one_before(model):
    histories = [QUESTION, QUESTION + tool_round(1, "Here"), QUESTION + tool_round(1, "Here") + tool_round(2, "Gone")]
    uses = ["required", "auto", "auto"]  # as the SDK resets a forced choice
    first, second, third = (
        model.spelled(model.prepare(Conversation(turns, TOOLS, use, schema=OWNER)).prompt)
        for turns, use in zip(histories, uses, strict=True)
    )
    assert (second.startswith(first), third.startswith(second)) == (True, True)


@pytest.mark.parametrize(
    ("model", "result", "may_call"),
    [("untrained", "Here", False), ("untrained", "Gone", True), ("hermes", "Here", True)],
    indirect=["model"],
)
def test_only_an_untrained_model_that_repeats_itself_to_no_effect_must_answer(model, result, may_call):
    prepared = model.prepare(
        Conversation(QUESTION + tool_round(1, "Here") + tool_round(2, result), TOOLS, schema=OWNER)
    )
    call = prepared.style.form.write([Call("", "locate", {"city": "Oslo"})])
    assert (allows(model, prepared, ANSWER), allows(model, prepared, call)) == (True, may_call)


async def test_every_protocol_enforces_a_schema_and_names_what_it_refuses(serve, tiny_model):
    server, hello = await serve(model=str(tiny_model)), [{"role": "user", "content": "Hello"}]

    async def replies(schema):
        form = {"type": "json_schema", "name": "x", "schema": schema}
        bodies = {
            "chat/completions": {"messages": hello, "response_format": {"type": "json_schema", "json_schema": form}},
            "responses": {"input": hello, "text": {"format": form}},
            "messages": {"messages": hello, "max_tokens": 200, "output_config": {"format": form}},
        }
        return [await server.call("POST", f"/v1/{route}", json=body | {"seed": 1}) for route, body in bodies.items()]

    chat, response, message = (reply.json for reply in await replies(OWNER))
    validate(chat["choices"][0]["message"]["content"], OWNER)
    validate(response["output"][0]["content"][0]["text"], OWNER)
    validate(message["content"][0]["text"], OWNER)
    for reply in await replies({"properties": {"tags": {"type": "array", "uniqueItems": True}}}):
        assert (reply.status, reply.error["code"]) == (400, "unsupported_schema")
        assert "#/properties/tags/uniqueItems" in reply.error["message"]


@pytest.mark.long
async def test_the_default_model_calls_a_tool_and_then_gives_its_typed_answer(serve):
    server = await serve(model=REAL_MODEL)
    function = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
    request = {
        "tools": [{"type": "function", "function": function}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": Weather.model_json_schema()}},
        "temperature": 0,
    }
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    first = (await server.chat(messages, tool_choice="required", **request)).json
    called = first["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "It is 17 degrees in Paris."}
    second = (await server.chat([*messages, called, result], **request)).json
    assert Weather.model_validate_json(second["choices"][0]["message"]["content"]).temperature_c == 17
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > first["usage"]["prompt_tokens"] - 16
