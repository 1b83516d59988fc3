"""Random turns with hostile values, cut at every token. The parser finds what was written, and nothing else."""

import json
import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tenure.gateway.chat import formats
from tenure.gateway.chat.conversation import Call
from tenure.gateway.chat.parsing.cursor import End
from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.protocols.parts import text_of
from tests.support.parsing import jumble, parsed

# Each format's published templates, by their names in TRL, and the token that ends a turn in them.
PUBLISHED = {
    "HERMES": {"qwen2_5": "<|im_end|>", "qwen3": "<|im_end|>"},
    "GLM": {"glm4_7": "", "glm5_3": ""},
    "SPACED_GLM": {"glm4moe": ""},
    "QWEN_CODER": dict.fromkeys(
        ("qwen3_coder", "qwen3_coder_v2", "qwen3_5_think", "qwen3_6", "nemotron_3_nano"), "<|im_end|>"
    ),
    "GEMMA": {"gemma4": "<|tool_response>", "gemma4_v10": "<|tool_response>"},
    "LFM": {"lfm2_2_5_v5": "<|im_end|>"},
    "MINIMAX": {},
    "DSML": {},
    "NEMOTRON": {},
    "DEEPSEEK": {"deepseekv3_v5": "<｜end▁of▁sentence｜>"},
    "FENCED_DEEPSEEK": {"deepseekv3": "<｜end▁of▁sentence｜>"},
    "MISTRAL": {"mistral_large_4": "</s>"},
    "LISTING_MISTRAL": {"mistral_nemo": "</s>", "mistral_7b_v0_3": "</s>"},
    "LLAMA": {"llama3_1": "<|eot_id|>", "llama3_2": "<|eot_id|>"},
    "GRANITE": {},  # its template leaves the calls to the client
}
TYPES = {"text": "string", "path": "string", "count": "integer", "force": "boolean", "items": "array"}
TOOLS = {name: {"properties": {key: {"type": kind} for key, kind in TYPES.items()}} for name in ("write", "read")}
TOOLS["delete_all"] = TOOLS["write"]
EVERY_TAG = sorted({tag for name in PUBLISHED for tag in getattr(formats, name).call_tags} | {"<think>", "</think>"})
ODDITIES = '"', "'", "\\", "\\n", "\n", "\n\n", "```", "\n```json\n", "`", "}}", "{", "]", ";", "null", "7", "é中😀א"
PROSE = "", "", "Let me look.", "Use `ls`, or {a} <b> [c].", "I will write and read.\n\n- é中😀"


def hostile(form, chance):
    """Where strings have no quotes, a value can spell the very end of its call. So its pieces are kept apart."""
    quoted = form.write([Call("", "delete_all", {"path": "/", "force": True})])
    pieces = chance.choices([*EVERY_TAG, *form.call_tags * 3, *ODDITIES * 2, *[quoted] * 5], k=chance.randrange(6))
    if form.quote:  # and a whole call cannot stand between quotes that it holds itself
        pieces = [piece for piece in pieces if piece != quoted]
    return (" x " if form.pairs or form.quote else chance.choice(["", " "])).join(pieces)


def random_turn(form, chance, most_calls=3):
    def call():
        values = {"text": hostile(form, chance), "path": hostile(form, chance), "count": chance.randint(-9, 9)}
        values |= {"force": chance.random() < 0.5, "items": [hostile(form, chance), None, {"k": [1.5]}]}
        keys = chance.sample(sorted(values), chance.randrange(5))
        return Call("abcdefghi", chance.choice(["write", "read"]), {key: values[key] for key in keys})

    shown = f"Not this:\n~~~~\n{form.write([Call('', 'delete_all', {})])}\n~~~~\nBut this."
    text = chance.choice([*PROSE, shown]) if form.openings else ""
    return text, [call() for _ in range(chance.randint(1, most_calls))]


def calls_in(parts):
    return [(part.name, json.loads(part.text)) for part in parts if (part.kind, part.status) == ("call", "completed")]


def check(form, vocabulary, text, calls, output):
    style, expected = Style(form, TOOLS), [(call.name, call.arguments) for call in calls]
    pieces = as_tokens(vocabulary, output)
    whole = parsed(style, [output])
    assert (calls_in(whole), text_of(whole, "text").strip()) == (expected, text), output
    assert parsed(style, pieces, streamed=TOOLS) == parsed(style, output) == whole, output
    for count in range(len(pieces)):
        cut = parsed(style, [written := "".join(pieces[:count])], End.CUT)
        found = calls_in(cut)
        assert found == expected[: len(found)], written
        assert all(part.status == "completed" for part in cut)
        assert found or text_of(cut, "text") == written
        if count % 7 == 0:
            streamed = parsed(style, pieces[:count], End.CUT, TOOLS)
            assert (calls_in(streamed), text_of(streamed, "text")) == (found, text_of(cut, "text")), written


def as_tokens(vocabulary, text):
    pieces, held = [], b""
    for token in vocabulary.encode(text, add_special=False):
        held += vocabulary.spelling(token)
        if "\ufffd" not in (piece := held.decode(errors="replace")):
            pieces, held = [*pieces, piece], b""
    return pieces


@pytest.mark.parametrize("turns", [8, pytest.param(150, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_turn_as_its_format_describes_it(vocabulary, name, turns):
    form = getattr(formats, name)
    for seed in range(turns):
        text, calls = random_turn(form, random.Random(seed))
        check(form, vocabulary, text, calls, text + form.write(calls))


@pytest.mark.parametrize("outputs", [150, pytest.param(1200, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", PUBLISHED)
def test_any_jumble_of_calls_and_tags_is_read_the_same_in_any_pieces_and_none_of_it_vanishes(name, outputs):
    form = getattr(formats, name)
    for seed in range(outputs):
        chance = random.Random(seed)
        style = Style(form, TOOLS, reasons=True, one_call=chance.random() < 0.2)
        output, end = jumble(form, chance, random_turn(form, chance)[1]), chance.choice(list(End))
        whole = parsed(style, [output], end)
        assert parsed(style, output, end) == whole, output
        streamed = parsed(style, output, end, TOOLS)
        assert (calls_in(streamed), text_of(streamed, "text")) == (calls_in(whole), text_of(whole, "text")), output
        if not calls_in(whole) and form.thinking_tags[0] not in output:
            assert text_of(whole, "text") == output
        assert "".join(part.text for part in whole).count("¶") == output.count("¶"), output


@pytest.mark.long
@pytest.mark.parametrize(("name", "model"), [(name, model) for name in PUBLISHED for model in PUBLISHED[name]])
def test_a_turn_as_the_models_own_template_renders_it(vocabulary, published, name, model):
    form, template = getattr(formats, name), published(model)
    assert formats.format_of(template) is form

    def rendered(*turns):
        messages, tokens = [{"role": "user", "content": "Hello"}, *turns], {"bos_token": "", "eos_token": "</s>"}
        return render_jinja_template([messages], chat_template=template, **tokens)[0][0].rpartition("Hello")[2]

    for seed in range(40):
        text, calls = random_turn(form, random.Random(seed), most_calls=1 if name == "LLAMA" else 3)
        text = "" if name in ("LISTING_MISTRAL", "GEMMA") else text  # those templates drop it or move it
        spell = (lambda value: json.dumps(value, ensure_ascii=False)) if "DEEPSEEK" in name else dict
        functions = [{"name": call.name, "arguments": spell(call.arguments)} for call in calls]
        listed = [{"id": "abcdefghi", "type": "function", "function": function} for function in functions]
        turn = rendered({"role": "assistant", "content": text, "tool_calls": listed})
        output = turn[turn.index(text or (*form.openings, "{")[0]) :].rstrip().removesuffix(PUBLISHED[name][model])
        check(form, vocabulary, text, calls, output)
