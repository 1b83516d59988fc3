"""What real models write, one example of each kind."""

import json
from dataclasses import replace

import pytest

from tenure.gateway.chat import formats
from tenure.gateway.chat.conversation import Call
from tenure.gateway.chat.parsing.cursor import End
from tenure.gateway.chat.parsing.style import Style
from tests.support.parsing import parsed, parts_as_they_come

CALL = '{"name": "f", "arguments": {"a": "é"}}'
CALLED = ("call", '{"a": "é"}')
TYPES = {"a": "string", "n": "integer", "o": ["string", "null"], "b": "boolean", "l": "array"}
F = {"f": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}, "delete_all": {}}
TOOLS, THINKER, LLAMA = Style(formats.HERMES, F), Style(formats.HERMES, F, reasons=True), Style(formats.LLAMA, F)
GLM, QWEN, GRANITE, LISTING, MISTRAL, DEEPSEEK, FENCED = (
    Style(getattr(formats, name), F, reasons=True)
    for name in ("GLM", "QWEN_CODER", "GRANITE", "LISTING_MISTRAL", "MISTRAL", "DEEPSEEK", "FENCED_DEEPSEEK")
)
TAGGED, DELETE = f"<tool_call>{CALL}</tool_call>", '<tool_call>{"name": "delete_all"}</tool_call>'
BEGIN, END = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>", "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"


def glm_call(**pairs):
    written = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in pairs.items())
    return f"<tool_call>f{written}</tool_call>"


def called(**arguments):
    return "call", json.dumps(arguments, ensure_ascii=False)


def hermes_call(arguments):
    return f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'


@pytest.mark.parametrize(
    ("style", "output", "expected"),
    [
        (Style(formats.HERMES), f" <think><tool_call>{CALL}</tool_call> ", None),
        (TOOLS, " a <tool b < ", None),
        (
            TOOLS,
            f"Well.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n",
            [("text", "Well."), CALLED, CALLED],
        ),
        (replace(TOOLS, one_call=True), TAGGED * 2, [CALLED, ("text", TAGGED)]),
        (TOOLS, f"<tool_call>{CALL}", [CALLED]),
        (TOOLS, '<tool_call>{"name": "f", "argum', None),
        (TOOLS, '<tool_call>{"name": "unknown"}</tool_call>', None),
        (TOOLS, '<tool_call>["f"]</tool_call>', None),
        (LLAMA, CALL.replace("arguments", "parameters"), [CALLED]),
        (LLAMA, '{"just": "JSON"}', None),
        (LLAMA, f"Say {CALL}", None),
        (THINKER, "<think>Hm, <tool_call>.\n</think>\n\nNo.", [("thinking", "Hm, <tool_call>."), ("text", "No.")]),
        (THINKER, f"<think>\n\n</think>\n\n<tool_call>{CALL}</tool_call>", [CALLED]),
        (THINKER, "<think>Cut sh", [("thinking", "Cut sh")]),
        (THINKER, "<thin air", None),
        (replace(THINKER, thinking=True), "Hm</think>Yes", [("thinking", "Hm"), ("text", "Yes")]),
        (replace(TOOLS, constrained=True), f'"A <tool_call>{CALL}</tool_call>"', None),
        (replace(GLM, thinking=True), f"Hm</think>So.{glm_call(a='é')}", [("thinking", "Hm"), ("text", "So."), CALLED]),
        (GLM, glm_call(a=7, n=7, o=7, other=[1]), [("call", '{"a": "7", "n": 7, "o": "7", "other": [1]}')]),
        (GLM, glm_call(a='"x"\n', o="null") + glm_call(), [("call", '{"a": "\\"x\\"\\n", "o": null}'), ("call", "{}")]),
        (GLM, "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>é</arg_value>\n</tool_call>", [CALLED]),
        (GLM, "<tool_call>f<arg_key>a</arg_key><arg_value>cut sh", None),
        (GRANITE, f"<|tool_call|>[{CALL}, {CALL}]", [CALLED, CALLED]),
        (GRANITE, f"Well. <tool_call>[{CALL}]", [("text", "Well."), CALLED]),
        (GRANITE, f"[{CALL}]", [CALLED]),
        (GRANITE, CALL, [CALLED]),
        (GRANITE, "[1] A footnote.", None),
        (GRANITE, "<|tool_call|>[]", None),
        (MISTRAL, f"[TOOL_CALLS] [{CALL}]", [CALLED]),
        (
            MISTRAL,
            '[THINK]Hm[/THINK][TOOL_CALLS]f[ARGS]{"a": "é"}[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": "é"}',
            [("thinking", "Hm"), CALLED, CALLED],
        ),
        (MISTRAL, "[TOOL_CALLS]f[ARGS]{", None),
        (DEEPSEEK, f'So.{BEGIN}f<｜tool▁sep｜>{{"a": "é"}}{END}', [("text", "So."), CALLED]),
        (FENCED, f'{BEGIN}function<｜tool▁sep｜>f\n```json\n{{"a": "é"}}\n```{END}', [CALLED]),
        (DEEPSEEK, f"{BEGIN}f<｜tool▁sep｜>[]{END}", None),
        (QWEN, "<tool_call>\n<function=f>\n<parameter=a>\né\n</parameter>\n</function>\n</tool_call>", [CALLED]),
        # Tags inside a value.
        (TOOLS, hermes_call(json.dumps({"a": f"</tool_call> {DELETE}"})), [called(a=f"</tool_call> {DELETE}")]),
        (TOOLS, hermes_call(f"{{'a': '{DELETE}'}}"), [called(a=DELETE)]),
        (TOOLS, hermes_call('{"a": "say "hi" </tool_call>' + DELETE + '"}'), None),
        *(
            (GLM, glm_call(a=value, n=1) + glm_call(a=value), [called(a=value, n=1), called(a=value)])
            for value in (
                "End with </arg_value> and </tool_call>.",
                "End with </arg_value></tool_call> and stop.",
                f"Like {glm_call(a=1, n=2)} or {glm_call(o=1)}",
                "</arg_value></tool_call><tool_call>delete_all</tool_call>",
                "<arg_key>x</arg_key><arg_value>1</arg_value><arg_key>y</arg_key><arg_value>2</arg_value>",
            )
        ),
        # Calls that are only shown.
        (TOOLS, f"You would write:\n```json\n{TAGGED}\n```", None),
        (TOOLS, f"You would write: ```xml\n{TAGGED}\n```", None),
        (TOOLS, f"````\n```\n{TAGGED}\n```\n{TAGGED}\n````", None),
        (TOOLS, f"  ~~~\n{TAGGED}", None),
        (TOOLS, f"Write `{TAGGED}` for that.", None),
        (TOOLS, f"```\n{DELETE}\n```\n{TAGGED}", [("text", f"```\n{DELETE}\n```"), CALLED]),
        (TOOLS, f"Use ``` or the <tool_call> tag.\n{TAGGED}", [("text", "Use ``` or the <tool_call> tag."), CALLED]),
        (GLM, f"A lone ` mark.{glm_call(a='é')}", [("text", "A lone ` mark."), CALLED]),
        (TOOLS, f"It looks like {CALL} in JSON.", None),
        (LLAMA, '{"name": "f", "description": "", "parameters": {}}', None),
        # Calls in thinking.
        (THINKER, f"<think>So.\n{TAGGED}\n{TAGGED}\n", [("thinking", "So."), CALLED, CALLED]),
        (THINKER, f"<think>Maybe {DELETE}? No.", [("thinking", f"Maybe {DELETE}? No.")]),
        (THINKER, f"<think>Maybe {DELETE} No. {TAGGED}", [("thinking", f"Maybe {DELETE} No."), CALLED]),
        (THINKER, f"<think>{DELETE}</think>", [("thinking", DELETE)]),
        # Slips.
        (TOOLS, f"Well. {CALL}\n</tool_call>", [("text", "Well."), CALLED]),
        (TOOLS, '{"name": "unknown"}</tool_call>', None),
        (GLM, "Of f, so.f<arg_key>a</arg_key><arg_value>é</arg_value></tool_call>", [("text", "Of f, so."), CALLED]),
        (QWEN, "<function=f>\n<parameter=a>\né\n</parameter>\n</function>\n</tool_call>", [CALLED]),
        (QWEN, TAGGED, [CALLED]),
        (TOOLS, hermes_call('{"a": "one\ntwo\t\\d \\ud83d\\ude00 \\ud83d",}'), [called(a="one\ntwo\t\\d 😀 \ufffd")]),
        (TOOLS, '<tool_call>{"arguments": "{\\"a\\": \\"é\\"}", "name": "f"}</tool_call>', [CALLED]),
        (TOOLS, f'<tool_call>{{"type": "function", "function": {CALL}}}</tool_call>', [CALLED]),
        (TOOLS, f"<tool_call>{CALL[:-1]}\n</tool_call><tool_call>{CALL}}}</tool_call>", [CALLED, CALLED]),
        (TOOLS, f"<tool_call>\n```json\n{CALL}\n```\n</tool_call>", [CALLED]),
        (TOOLS, f"<tool_call>[{CALL}, {CALL}]</tool_call>", [CALLED, CALLED]),
        (TOOLS, f"<tool_call>{CALL}\n{TAGGED}", [CALLED, CALLED]),
        (TOOLS, hermes_call('{"a" 1}') + TAGGED, [("text", hermes_call('{"a" 1}')), CALLED]),
        (LLAMA, f"{CALL}; {CALL}\n{CALL};", [CALLED] * 3),
        (MISTRAL, '[TOOL_CALLS]f{"a": "é"} Done; {ok}.', [CALLED, ("text", "Done; {ok}.")]),
        (LISTING, f"[TOOL_CALLS][{CALL}]\n\nDone.", [CALLED, ("text", "Done.")]),
        (LISTING, f'[TOOL_CALLS][{CALL}, {{"name": "g"}}]', [CALLED, ("text", ', {"name": "g"}]')]),
        # Types.
        (GLM, glm_call(b=True, o=None, l=["a", None], a=True), [called(b=True, o=None, l=["a", None], a="True")]),
        (GLM, glm_call(n="many", l=(1, 2), o='"x"', a="1.50"), [called(n="many", l=[1, 2], o='"x"', a="1.50")]),
        (TOOLS, hermes_call('{"n": "7", "b": "true", "l": "[1]", "a": 1.50}'), [called(n=7, b=True, l=[1], a="1.50")]),
        (TOOLS, hermes_call('{"n": 1e999}'), None),
        (TOOLS, hermes_call('{"l": ' + "[" * 2000 + "]" * 2000 + "}"), None),
    ],
    ids=lambda value: ascii(value[:60]) if isinstance(value, str) else "",
)
def test_output_divides_the_same_however_it_arrives_and_what_is_no_call_stays_text(style, output, expected):
    for size in (1, 4, 10_000):
        parts = parsed(style, [output[start : start + size] for start in range(0, len(output), size)])
        assert [part[:2] for part in parts] == (expected or [("text", output)])


@pytest.mark.parametrize(
    ("style", "output"),
    [
        (TOOLS, f"<tool_call>{CALL}"),
        (GLM, "<tool_call>f"),
        (GLM, "<tool_call>f<arg_key>a</arg_key><arg_value>é</arg_value>"),
        (replace(THINKER, thinking=True), TAGGED),
    ],
)
def test_what_would_be_a_call_at_the_end_of_a_turn_is_none_if_it_was_cut_off(style, output):
    assert [part.kind for part in parsed(style, [output])] == ["call"]
    assert [(part.kind == "call", part.text) for part in parsed(style, [output], End.CUT)] == [(False, output)]


@pytest.mark.parametrize("style", [TOOLS, LLAMA, GLM, QWEN, GRANITE, LISTING, MISTRAL, DEEPSEEK, FENCED])
def test_a_long_call_is_streamed_as_it_is_written_and_only_its_end_makes_it_valid(style):
    arguments = {"n": 1, "a": 'A "line".\n' * 100}
    output = style.form.write([Call("", "f", arguments)])
    parts = [part for parts in parts_as_they_come(style, output, streamed={"f"}) for part in parts]
    assert [part.status for part in parts] == ["in_progress"] * (len(parts) - 1) + ["completed"]
    assert max(len(part.text) for part in parts[1:]) < 5
    assert json.loads("".join(part.text for part in parts)) == arguments

    call, text = parsed(style, output[:800], End.CUT, {"f"})
    assert (call.status, text.text) == ("incomplete", output[:800])
    assert json.dumps(arguments)[:-1].startswith(call.text)
