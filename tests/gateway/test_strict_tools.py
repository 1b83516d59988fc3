"""Under `tool_choice: auto`, a model is free until it opens a call, and a strict tool's arguments always fit."""

import json
import random
import re

import pytest
from llguidance import LLMatcher

from tenure.gateway.chat.conversation import Call, Conversation, Language, Tool, Turn
from tenure.gateway.chat.formats import format_of
from tenure.gateway.chat.parsing.cursor import End
from tenure.gateway.errors import ApiError
from tests.support.chat import FORMATS, TEMPLATES, format_tokens
from tests.support.parsing import jumble, parsed, without_ids
from tests.support.servers import END_TOKEN
from tests.support.walks import allowed, validate

SHORT = {"type": "string", "minLength": 1, "maxLength": 4}
PROPERTIES = {"city": SHORT, "days": {"enum": [1, 2]}, "stops": {"type": "array", "items": SHORT, "maxItems": 1}}
SCHEMAS = {
    "weather": {"type": "object", "properties": PROPERTIES, "required": ["city", "days"]},
    "either": {"type": "object", "anyOf": [{"properties": {key: SHORT}, "required": [key]} for key in "ab"]},
}
TOOLS = [*(Tool(name, "", schema) for name, schema in SCHEMAS.items()), Tool("loose", "", SCHEMAS["weather"])]
HELLO = [Turn("user", "Hello")]
STRICT = Conversation(HELLO, TOOLS, strict=frozenset(SCHEMAS), thinking=False)
GOOD, BAD = Call("", "weather", {"city": "Köln", "days": 2}), Call("", "weather", {"city": "Köln", "days": 3})
PATCH = """start: "*** Begin" LF line{1,2} "*** End"
line: "+" /[a"\\\\\\/é]{0,3}/ LF
%import common.LF"""


@pytest.fixture(params=[name for name in FORMATS if name.values != ("smollm3",)])
def name(request):
    return request.param


@pytest.fixture(params=["special", "plain text"])
def model(request, name, chat_model):
    form = format_of(TEMPLATES[name])
    return chat_model(TEMPLATES[name], () if request.param == "plain text" else format_tokens(form))


def written(prepared, *calls):
    return without_ids(prepared.style.form.write(calls))


def output(model, prepared, wish, seed=0):
    """The model writes what it wishes until that is not allowed. From there it writes anything, until it is free."""
    grammar = model.prompter.grammars.from_source(prepared.sampling.grammar.source)  # as a cluster's worker does
    state, chance, tokens = grammar.start(), random.Random(seed), []
    wished = [*model.vocabulary.encode(wish, add_special=False), END_TOKEN]
    ends = {model.vocabulary.encode(text, add_special=False)[0] for text in '"]}'}
    while END_TOKEN not in tokens and len(tokens) < 900:
        options = None if state.allowed() is None else allowed(state)
        if wished and (options is None or wished[0] in options):
            tokens.append(wished.pop(0))
        else:
            wished, options = [], [END_TOKEN] if options is None or END_TOKEN in options else options
            options = [token for token in options if b")," not in model.vocabulary.spelling(token)]  # no further call
            ending = sorted(ends.intersection(options))
            tokens.append(chance.choice(ending if ending and chance.random() < 0.3 else options))
        state.advance(tokens[-1:])
    return model.spelled(tokens[:-1])


def test_text_and_fitting_calls_are_written_freely(model):
    prepared = model.prepare(STRICT)
    loose, shown = BAD._replace(name="loose"), f"See:\n```\n{written(prepared, BAD)}\n```\n"
    for wish, calls in [
        ('{"name": "Ada"} <b> [1] `<tool_call>`', []),
        (shown, []),
        (written(prepared, loose, GOOD, loose), [loose, GOOD, loose]),
    ]:
        assert output(model, prepared, wish) == wish
        found = [(part.name, json.loads(part.text)) for part in parsed(prepared.style, [wish]) if part.name]
        assert found == [call[1:] for call in calls]


def test_a_call_that_would_not_fit_is_made_to_wherever_it_stands(model):
    prepared = model.prepare(STRICT)
    lead = "Well.\n" if prepared.style.form.openings else ""
    for seed, calls in enumerate([[BAD], [GOOD, BAD], [BAD._replace(name="loose"), BAD], [Call("", "either", {})]]):
        parts = parsed(prepared.style, [output(model, prepared, lead + written(prepared, *calls), seed)])
        found = [part for part in parts if part.kind == "call"]
        assert [part.name for part in found] == [call.name for call in calls], parts
        validate(found[-1].text, SCHEMAS[found[-1].name])


def test_no_slip_gets_a_call_past_the_schema(model):
    prepared, closing = model.prepare(STRICT), "".join(format_of(model.template.source).after)
    whole, arguments = written(prepared, BAD), json.dumps(BAD.arguments)
    slips = [whole[start:] for start in range(1, len(whole) // 2, 3)]
    slips += [f'{{"name":"weather","arguments":{arguments}}}', f'{{"arguments": {arguments}, "name": "weather"}}']
    slips += [f'{{"name": "w\\u0065ather", "arguments": {arguments}}}', f"<think>{whole}"]
    for slip in slips:
        for part in parsed(prepared.style, [output(model, prepared, slip + closing * slip.endswith("}"))]):
            if part.name in SCHEMAS:
                validate(part.text, SCHEMAS[part.name])


@pytest.mark.parametrize("outputs", [10, pytest.param(150, marks=pytest.mark.long)])
def test_nor_does_any_jumble_of_calls_and_tags(model, outputs):
    prepared = model.prepare(STRICT._replace(thinking=None))
    for seed in range(outputs):
        chance = random.Random(seed)
        wish = jumble(prepared.style.form, chance, chance.choices([GOOD, BAD, BAD._replace(name="loose")], k=2))
        for part in parsed(prepared.style, [output(model, prepared, wish, seed)]):
            if part.name in SCHEMAS:
                validate(part.text, SCHEMAS[part.name])


@pytest.mark.parametrize("use", ["auto", "required"])
def test_a_custom_tools_input_keeps_to_its_grammar(model, use):
    tool = Tool("patch", "", {"type": "object", "properties": {"input": {"type": "string"}}})
    inputs = {"patch": Language("grammar", [PATCH])}
    prepared = model.prepare(Conversation(HELLO, [tool], use, inputs=inputs, thinking=False))
    seen = set()
    for seed in range(6):
        wish = written(prepared, Call("", "patch", {"input": "Nonsense"}))
        [call] = parsed(prepared.style, [output(model, prepared, wish, seed)], End.CUT)
        seen.add(text := json.loads(call.text)["input"])
        assert re.fullmatch(r'\*\*\* Begin\n(\+[a"\\/é]{0,3}\n){1,2}\*\*\* End', text)
    assert len(seen) > 1


@pytest.mark.parametrize(
    ("grammar", "named"),
    [
        ("start: missing", 'unknown name: "missing"'),
        ("start: %json {}", "`%json` is not supported"),
        ("start: <|im_end|>", "`<|im_end|>` is not supported"),
        ('start: a\na[stop="x"]: /.*/', "is not supported"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_with_its_tool(chat_model, grammar, named):
    conversation = Conversation(HELLO, [Tool("patch", "", {})], inputs={"patch": Language("grammar", [grammar])})
    with pytest.raises(ApiError, match=f"The grammar of the tool 'patch' cannot be enforced: .*{re.escape(named)}"):
        chat_model(TEMPLATES["hermes"]).prepare(conversation)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(("grammar", "named"), [('start: "a" missing', "at 1("), ('start: "a"\n}\nb: "b"{1', "2(1)")])
def test_an_answers_grammar_is_refused_by_its_own_line(chat_model, grammar, named, thinking):
    conversation = Conversation(HELLO, language=Language("grammar", [grammar]), thinking=thinking)
    with pytest.raises(ApiError, match=f"`structured_outputs` cannot be enforced: .*{re.escape(named)}"):
        chat_model(TEMPLATES["hermes"]).prepare(conversation)


def test_a_clients_grammar_is_compiled_once(chat_model, monkeypatch):
    model, sources = chat_model(TEMPLATES["hermes"]), []

    def compile_noted(tokenizer, source, **options):
        sources.append(source)
        return LLMatcher(tokenizer, source, **options)

    compile_noted.grammar_from_lark = LLMatcher.grammar_from_lark
    monkeypatch.setattr("tenure.gateway.chat.grammar.LLMatcher", compile_noted)
    language = Language("grammar", [PATCH])
    model.prepare(Conversation(HELLO, language=language))
    model.prepare(Conversation(HELLO, [Tool("patch", "", {})], inputs={"patch": language}))
    assert sum("*** Begin" in source for source in sources) == 2


def test_a_schema_is_refused_before_the_prompt_is_rendered(chat_model):
    model = chat_model("{{ raise_exception('It was rendered.') }}")
    with pytest.raises(ApiError, match="`type` at #/type"):
        model.prepare(Conversation(HELLO, schema={"type": "text"}))


def test_an_ambiguous_grammar_is_stopped_before_it_holds_up_other_tenants(chat_model):
    model = chat_model(TEMPLATES["hermes"])
    language = Language("grammar", ['start: a\na: a a | "x" | ""'])
    state = model.prepare(Conversation(HELLO, language=language)).sampling.grammar.start()
    while isinstance(mask := state.allowed(), bytes):
        state.advance(model.vocabulary.encode("x" * 8, add_special=False))
    assert "too much work" in mask
