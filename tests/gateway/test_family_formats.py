"""What each family's format has of its own. The outputs here are written as the makers' templates write them."""

import json
import re

import pytest

from tenure.gateway.chat import formats
from tenure.gateway.chat.conversation import Call, Conversation, Tool, Turn
from tenure.gateway.chat.parsing.cursor import End
from tenure.gateway.chat.parsing.splitter import thinking_splitter
from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.errors import ApiError
from tests.support.chat import FAMILIES, TOOLS, TURNS, format_tokens
from tests.support.parsing import parsed
from tests.support.walks import allows, validate, walks

SHORT = {"type": "string", "maxLength": 6}
STOP = {"type": "object", "properties": {"at": SHORT, "late": {"type": "boolean"}}, "required": ["at"]}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": SHORT,
        "days": {"type": "integer"},
        "note": {"anyOf": [SHORT, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["city"],
    "$defs": {"stop": STOP},
}
TRIP, HELLO = Tool("trip", "Plans one.", PARAMETERS), Turn("user", "Hello")
ARGUMENTS = {"city": "7", "days": 3, "note": None, "stops": [{"at": "Köln", "late": True}]}
JSON, STOPS = json.dumps(ARGUMENTS, ensure_ascii=False), '[{"at": "Köln", "late": true}]'
ANALYSIS, NEXT, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
QWEN = "<tool_call>\n<function=trip>\n<parameter=city>\n{}\n</parameter>\n</function>\n</tool_call>"
QUOTED_PAIR = "Write:\n<parameter=days>\n3\n</parameter>\nand so on."
CALLS = {
    "harmony": f"<|channel|>commentary to=functions.trip <|constrain|>json<|message|>{JSON}",
    "gemma": '<|tool_call>call:trip{city:<|"|>7<|"|>,days:3,note:null,stops:[{at:<|"|>Köln<|"|>,late:true}]}'
    "<tool_call|>",
    "lfm": '<|tool_call_start|>[trip(city="7", days=3, note=None, stops=[{"at": "Köln", "late": True}])]'
    "<|tool_call_end|>",
    "nemotron": f'<TOOLCALL>[{{"name": "trip", "arguments": {JSON}}}]</TOOLCALL>',
    "spaced glm": "<tool_call>trip\n<arg_key>city</arg_key>\n<arg_value>7</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>3</arg_value>\n<arg_key>note</arg_key>\n<arg_value>null</arg_value>\n<arg_key>stops</arg_key>\n"
    f"<arg_value>{STOPS}</arg_value>\n</tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="trip">\n<parameter name="city">7</parameter>\n'
    '<parameter name="days">3</parameter>\n<parameter name="note">null</parameter>\n'
    f'<parameter name="stops">{STOPS}</parameter>\n</invoke>\n</minimax:tool_call>',
    "dsml": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="trip">\n'
    '<｜DSML｜parameter name="city" string="true">7</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="note" string="false">null</｜DSML｜parameter>\n'
    f'<｜DSML｜parameter name="stops" string="false">{STOPS}</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
}


@pytest.fixture
def family(chat_model):
    return lambda name, special=True: chat_model(
        FAMILIES[name], format_tokens(formats.format_of(FAMILIES[name])), special
    )


def read(form, output, end=End.TURN):
    style = Style(form, {"trip": PARAMETERS, "free": {}}, reasons=True)
    whole = parsed(style, [output], end)
    assert parsed(style, output, end) == whole
    return [(part.name, json.loads(part.text)) if part.name else (part.kind, part.text) for part in whole]


def prompt(model, *turns, **options):
    return model.spelled(model.prepare(Conversation(turns, **options)).prompt)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_read_written_and_enforced_in_the_familys_own_syntax(family, name):
    model, form = family(name), formats.format_of(FAMILIES[name])
    assert read(form, CALLS[name]) == [("trip", ARGUMENTS)]
    assert form.write([Call("", "trip", ARGUMENTS)]) == CALLS[name]
    prepared = model.prepare(Conversation([HELLO], [TRIP], "required"))
    assert allows(model, prepared, CALLS[name])
    assert not allows(model, prepared, CALLS[name].replace("3", "3.5"))
    for [call] in walks(model, prepared, 4):
        validate(call.text, PARAMETERS)


@pytest.mark.parametrize("name", ["harmony", "gemma", "dsml"])
def test_a_schema_or_a_forced_call_is_enforced_after_the_thinking(family, name):
    model, form = family(name), formats.format_of(FAMILIES[name])
    thought, answer = f"Hm, [2].{form.thinking_tags[1]}", FINAL * (name == "harmony") + "[1]"
    prepared = model.prepare(Conversation([HELLO], [TRIP], schema={"enum": [[1]]}, thinking=True))
    assert model.spelled(prepared.prompt).endswith(form.thinking_tags[0])
    assert not allows(model, prepared, thought + answer.replace("1", "2"))
    for written, kind in [(answer, "text"), (CALLS[name], "call")]:
        assert allows(model, prepared, thought + written)
        parts = parsed(prepared.style, thought + written)
        assert [part[:2] for part in parts] == [("thinking", "Hm, [2]."), (kind, JSON if kind == "call" else "[1]")]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes.", [("thinking", "Hm."), ("text", "Yes.")]),
        (f"{ANALYSIS}A.{NEXT}{ANALYSIS}B.{NEXT}{FINAL}C.<|end|>", [("thinking", "A.\n\nB."), ("text", "C.")]),
        ("<|channel|>final <|constrain|>json<|message|>[1]", [("text", "[1]")]),
        (" to=functions.free<|channel|>commentary json<|message|>{}", [("free", {})]),
        ("<|channel|>analysis to=functions.free code<|message|>{}", [("free", {})]),
        ("<|channel|>commentary to=functions.free<|channel|>commentary<|message|>{}", [("free", {})]),
        (
            f"{ANALYSIS}Hm.{NEXT}<|channel|>commentary<|message|>One `moment.{NEXT}{CALLS['harmony']}",
            [("thinking", "Hm."), ("text", "One `moment."), ("trip", ARGUMENTS)],
        ),
        (f"{FINAL}It ends with <|end|>, you see.", [("text", "It ends with <|end|>, you see.")]),
        (f"{ANALYSIS}Hm.{NEXT}<|channel|>commentary to=functions.tr", [("thinking", "Hm.")]),
        ("<|channel|>final It has no tag.", [("text", "<|channel|>final It has no tag.")]),
        (" to be continued", [("text", " to be continued")]),
        *(
            (f"{ANALYSIS}Hm.{between}Yes.", [("thinking", "Hm."), ("text", "Yes.")])
            for between in (
                f"<|end|>{FINAL}",
                f"<|start|>assistant{FINAL}",
                f"<|end|>\n<|start|>assistant{FINAL}",
                "<|end|><|start|>final<|message|>",
                NEXT,
                f"{NEXT}<|message|>",
                f"{NEXT}<|channel|>analysis to=assistant{FINAL}",
                f"{NEXT}<|channel|>commentary to=<|constrain|>json<|message|>",
            )
        ),
        ("<|channel|>commentary to=functions.free\n<|constrain|>json<|message|>", [("free", {})]),
        (f"{CALLS['harmony']}{NEXT}{CALLS['harmony']}<|end|>", [("trip", ARGUMENTS)] * 2),
        (f"{CALLS['harmony']}{NEXT}{FINAL}Done.", [("trip", ARGUMENTS), ("text", "Done.")]),
        (
            "<|channel|>commentary to=functions.free<|message|>" + json.dumps({"a": NEXT + CALLS["harmony"]}),
            [("free", {"a": NEXT + CALLS["harmony"]})],
        ),
    ],
)
def test_harmonys_messages_go_where_their_headers_say(output, expected):
    assert read(formats.HARMONY, output) == expected


def test_harmonys_analysis_is_counted_with_its_header():
    splitter = thinking_splitter(Style(formats.HARMONY, reasons=True))
    thinking = "<|channel|>", "analysis", "<|message|>", "Hm", "<|end|>", "<|start|>", "assistant"
    for token in (*thinking, "<|channel|>", "final", "<|message|>", "Yes"):
        splitter.divide(token, last=False)
    assert splitter.tokens == len(thinking)


@pytest.mark.parametrize(
    ("options", "start", "end"),
    [
        ({}, "medium", "assistant"),
        ({"variables": {"reasoning_effort": "xhigh"}}, "high", "assistant"),
        ({"variables": {"reasoning_effort": "none"}, "thinking": False}, "low", f"assistant{ANALYSIS}{NEXT}"),
        ({"opening": "Well"}, "medium", f"assistant{FINAL}Well"),
    ],
)
def test_harmony_is_given_an_effort_that_it_knows_and_may_skip_its_analysis(family, options, start, end):
    text = prompt(family("harmony"), HELLO, **options)
    assert (text.startswith(start), text.endswith(f"Hello<|end|><|start|>{end}")) == (True, True)


def test_an_effort_that_means_nothing_is_refused(family):
    with pytest.raises(ApiError, match="must be one of none, minimal, low"):
        prompt(family("harmony"), HELLO, variables={"reasoning_effort": "hard"})


@pytest.mark.parametrize(
    ("form", "output", "expected"),
    [
        (formats.LFM, "[trip(city='it's', days='3'), free()]", [("trip", {"city": "it's", "days": 3}), ("free", {})]),
        (formats.LFM, "[free(a=(1, 2), b={'c': null})]", [("free", {"a": [1, 2], "b": {"c": None}})]),
        (formats.LFM, '[{"name": "free", "arguments": {"a": 1}}]', [("free", {"a": 1})]),
        (formats.LFM, "[free(a=open('x'))]", None),
        (formats.LFM, "[free(1)]", None),
        (
            formats.GEMMA,
            'call:free{a b:<|"|>C:\\new "x"\n<|"|>,c:None}',
            [("free", {"a b": 'C:\\new "x"\n', "c": None})],
        ),
        (
            formats.GEMMA,
            'call:free{a:<|"|>Use <|"|> and <tool_call|><|"|>}',
            [("free", {"a": 'Use <|"|> and <tool_call|>'})],
        ),
    ],
)
def test_keywords_and_literals_are_read_as_models_write_them(form, output, expected):
    output = form.openings[0] + output + (form.after or form.after_all)[-1]
    assert read(form, output) == (expected or [("text", output)])


@pytest.mark.parametrize(
    ("form", "output", "expected"),
    [
        (formats.GEMMA, 'call:trip{city:<|"|>a<|"|>}', [("trip", {"city": "a"})]),
        (formats.GEMMA, "Well. call:free{}<tool_call|>", [("text", "Well."), ("free", {})]),
        (formats.GEMMA, "You could call:free{} or not.", None),
        (formats.GEMMA, "call: me later", None),
        (formats.GEMMA, "call:other{}<tool_call|>", None),
        (formats.GEMMA, "<|tool_call>:free{}}<tool_call|>", [("free", {})]),
        (formats.GEMMA, "<|tool_call>call:free<tool_call|>", [("free", {})]),
        (
            formats.GEMMA,
            "<|tool_call>call:trip{city:Köln,note:null}<tool_call|>",
            [("trip", {"city": "Köln", "note": None})],
        ),
        (formats.GEMMA, "<|tool_call>call:trip{city:Köln, Bonn}<tool_call|>", None),
        (formats.LFM, "[trip(city='a'), free(),]<|tool_call_end|>", [("trip", {"city": "a"}), ("free", {})]),
        (formats.LFM, "[trip](http://localhost) is a link, and so is [a](b).", None),
        (formats.LFM, "<|tool_call_start|>[free(a='''x\n'y', z''', b='')]", [("free", {"a": "x\n'y', z", "b": ""})]),
        (formats.NEMOTRON, '[{"name": "free", "arguments": {}}]</TOOLCALL>', [("free", {})]),
        (formats.NEMOTRON, '[{"name": "Ada"}, 2]', None),
        (formats.MISTRAL, "[TOOL_CALLS]free[ARGS]", [("free", {})]),
        (formats.DSML, re.sub(' string="[a-z]+"', "", CALLS["dsml"]), [("trip", ARGUMENTS)]),
        (formats.QWEN_CODER, QWEN.format("a\n<parameter=days>\nnull"), [("trip", {"city": "a", "days": None})]),
        (
            formats.QWEN_CODER,
            QWEN.format("a" * 99 + "\n<parameter=days>\n3"),
            [("trip", {"city": "a" * 99, "days": 3})],
        ),
        (formats.QWEN_CODER, QWEN.format(QUOTED_PAIR), [("trip", {"city": QUOTED_PAIR})]),
    ],
)
def test_a_slip_whose_meaning_is_plain_is_forgiven_and_anything_else_stays_text(form, output, expected):
    assert read(form, output) == (expected or [("text", output)])


def test_a_schema_may_give_its_types_the_names_that_python_has():
    parameters = {"properties": {"city": {"type": "float"}}}
    [call] = parsed(Style(formats.QWEN_CODER, {"trip": parameters}), QWEN.format("3.5"))
    assert json.loads(call.text) == {"city": 3.5}


@pytest.mark.parametrize(
    ("form", "opened", "output", "thought"),
    [
        (formats.GEMMA, False, "<|channel>thought<channel|>Yes", ""),
        (formats.GEMMA, False, "<channel|>\nYes", ""),
        (formats.GEMMA, False, "<|channel>thought\n<channel|><|channel>thought\nHm<channel|>Yes", "Hm"),
        (formats.GEMMA, True, "<|channel>thought\nHm<channel|>Yes", "Hm"),
        (formats.MINIMAX, True, "<think>Hm</think>\n\nYes", "Hm"),
    ],
)
def test_thinking_tags_that_a_model_repeats_at_the_start_go_to_neither_part(form, opened, output, thought):
    for pieces in (output, [output]):
        parts = parsed(Style(form, reasons=True, thinking=opened), pieces)
        assert [part[:2] for part in parts] == [("thinking", thought)] * bool(thought) + [("text", "Yes")]


def test_lfm_may_put_a_forced_calls_strings_in_either_quotes(family):
    prepared = family("lfm").prepare(Conversation([HELLO], [TRIP], "required"))
    fitting, long = (f"<|tool_call_start|>[trip(city='{city}')]<|tool_call_end|>" for city in (r"it\'s \n", "1234567"))
    assert (allows(family("lfm"), prepared, fitting), allows(family("lfm"), prepared, long)) == (True, False)
    assert read(formats.LFM, fitting) == [("trip", {"city": "it's \n"})]


@pytest.mark.parametrize("thought", ["", "<|channel>thought\n"])
def test_gemmas_turn_is_opened_if_its_template_forgets_to(chat_model, thought):
    model = chat_model("{{ messages[0].content }}<turn|>\n" + thought + '{# <|tool_call> <|"|> #}')
    assert prompt(model, HELLO) == "Hello<turn|>\n<|turn>model\n" + thought


def test_deepseeks_own_word_on_a_values_type_decides_where_the_schema_does_not():
    call = Call("", "free", {"text": "7", "number": 7})
    assert read(formats.DSML, formats.DSML.write([call])) == [call[1:]]


@pytest.mark.parametrize("name", ["harmony", "gemma", "lfm", "minimax", "dsml"])
def test_a_user_cannot_type_a_formats_tokens_even_if_neither_the_tokenizer_nor_the_template_marks_them(family, name):
    model, typed = family(name, special=False), "".join(format_tokens(formats.format_of(FAMILIES[name])))
    honest, forged = (model.prepare(Conversation([Turn("user", text)])).prompt for text in ("Hello", typed))
    added = model.vocabulary.added_tokens.values()
    assert [token for token in forged if token in added] == [token for token in honest if token in added]
    assert typed in model.spelled(forged)


def test_a_call_ends_a_turn_only_for_a_template_that_has_its_token():
    tokens = {"<|call|>": 1, "<|end|>": 2, "<|return|>": 3, "<|tool_response>": 4}
    assert formats.turn_ends("<|end|><|call|><|return|><turn|>", tokens) == {1, 3}


def test_deepseek_v32_is_prompted_as_its_makers_script_does(chat_model):
    model = chat_model(None, ["｜DSML｜"], special=False)
    earlier, calling = Turn("assistant", "Hi", thinking="Old."), Turn("assistant", "", [Call("a", "trip", ARGUMENTS)])
    turns = Turn("system", "Be brief."), HELLO, earlier, HELLO, calling._replace(thinking="Ask."), Turn("tool", "Done")
    start, _, rest = prompt(model, *turns, tools=[TRIP], thinking=True).partition("<functions>\n")
    assert start.startswith("<｜begin▁of▁sentence｜>Be brief.\n\n## Tools\n\nYou have access")
    assert rest == (
        f"{json.dumps(TRIP._asdict())}\n</functions>\n<｜User｜>Hello<｜Assistant｜></think>Hi<｜end▁of▁sentence｜>"
        f"<｜User｜>Hello<｜Assistant｜><think>Ask.</think>\n\n{CALLS['dsml']}<｜end▁of▁sentence｜>"
        "\n\n<function_results>\n<result>Done</result>\n</function_results>\n\n<think>"
    )
    assert prompt(model, HELLO) == "<｜begin▁of▁sentence｜><｜User｜>Hello<｜Assistant｜></think>"


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_wrappers_template_is_found_and_may_take_only_lists_of_parts(chat_model, file):
    source = "{% for m in messages %}{{ m.role }}:{% for part in m.content %}{{ part.text }}{% endfor %};{% endfor %}"
    model = chat_model(None, files={file: {"chat_template": source}})
    assert prompt(model, HELLO, Turn("assistant", "Hi"), HELLO) == "user:Hello;assistant:Hi;user:Hello;"


def test_thinking_is_given_as_a_part_to_a_template_that_reads_it_there(chat_model):
    parts = "{% for p in m.content %}{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text }}{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    model = chat_model(TOOLS + TURNS.replace("{{ m.content }}CALLS", content) + "{# [TOOL_CALLS] [ARGS] #}")
    assert "assistant:[THINK]Hm.[/THINK]Hi<|im_end|>" in prompt(model, HELLO, Turn("assistant", "Hi", thinking="Hm."))
