import itertools

import pytest

from tenure.gateway.chat.parts import Splitter, Style

CALL = '{"name": "f", "arguments": {"a": "é"}}'
CALLED = ("call", '{"a": "é"}')
TOOLS, THINKER = Style({"f"}), Style({"f"}, reasons=True)


@pytest.mark.parametrize(
    ("style", "output", "expected"),
    [
        (Style(), f" <think><tool_call>{CALL}</tool_call> ", None),
        (TOOLS, " a <tool b < ", None),
        (
            TOOLS,
            f"Well.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n",
            [("text", "Well."), CALLED, CALLED],
        ),
        (TOOLS._replace(one_call=True), f"<tool_call>{CALL}</tool_call>" * 2, [CALLED]),
        (TOOLS, f"<tool_call>{CALL}", [CALLED]),
        (TOOLS, '<tool_call>{"name": "f", "argum', None),
        (TOOLS, '<tool_call>{"name": "unknown"}</tool_call>', None),
        (TOOLS, '<tool_call>["f"]</tool_call>', None),
        (Style({"f"}, "bare"), CALL.replace("arguments", "parameters"), [CALLED]),
        (Style({"f"}, "bare"), '{"just": "JSON"}', None),
        (Style({"f"}, "bare"), f"Say {CALL}", None),
        (THINKER, "<think>Hm, <tool_call>.\n</think>\n\nNo.", [("thinking", "Hm, <tool_call>."), ("text", "No.")]),
        (THINKER, f"<think>\n\n</think>\n\n<tool_call>{CALL}</tool_call>", [CALLED]),
        (THINKER, "<think>Cut sh", [("thinking", "Cut sh")]),
        (THINKER, "<thin air", None),
        (THINKER._replace(thinking=True), "Hm</think>Yes", [("thinking", "Hm"), ("text", "Yes")]),
    ],
)
@pytest.mark.parametrize("size", [1, 4, 1000])
def test_output_divides_the_same_however_it_arrives_and_what_is_no_call_stays_text(style, output, expected, size):
    splitter = Splitter(style)
    parts = [part for i in range(0, len(output), size) for part in splitter.add(output[i : i + size], last=False)]
    parts += splitter.add("", last=True)
    blocks = itertools.groupby(parts, key=lambda part: (part.kind, part.id))
    assert [(kind, "".join(part.text for part in group)) for (kind, _), group in blocks] == (
        expected or [("text", output)]
    )
