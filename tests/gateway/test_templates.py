"""Chat templates, against transformers: what they are offered, and what is done when they cannot show everything."""

import json
import re
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from tenure.engine.models.files import ModelFiles
from tenure.gateway.chat.conversation import Call, Conversation, Tool, Turn
from tenure.gateway.chat.formats import format_of
from tenure.gateway.errors import ApiError
from tests.support.chat import FORMATS, TEMPLATES, TOOLS, ChatModel, format_tokens
from tests.support.conversations import compare, conversation, expected_prompt, lost_words

SHOW = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
HELLO = Turn("user", "Hello")
WEATHER = Tool("weather", "", {"type": "object"})
OSLO, ROME = Call("call_1", "weather", {"city": "Oslo"}), Call("call_2", "weather", {"city": "Rome"})
SLEET, SUN = Turn("tool", "Sleet", answers="call_1"), Turn("tool", "Sun", answers="call_2")

# Like Qwen3's and GLM's, it finds thinking in a field or in the text, and shows only that since the last question.
THINKER = """{{ tools | tojson if tools }}{% set ns = namespace(last=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}{% endfor %}
{% for m in messages %}{% set text, thought = m.content, m.FIELD %}
{% if m.role == 'assistant' and not thought and '</think>' in text %}
{% set thought, text = text.split('</think>')[0].split('<think>')[-1], text.split('</think>')[-1].lstrip('\n') %}
{% endif %}<|im_start|>{{ m.role }}:{{ '<think>' + thought.strip() + '</think>' if thought and loop.index > ns.last }}
{{- text }}{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}
{%- for key, value in c.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}</tool_call>{% endfor %}
<|im_end|>{% endfor %}"""
# Like Llama 3.1's, it wants one call to a turn, drops the text beside it, and puts the tools in the first message.
ONE_CALL = """{# ipython #}{% for m in messages %}{{ m.role }}:
{%- if loop.first and tools %}{{ tools | tojson }}{{ m.content | trim }}
{%- elif m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('One call to a turn.') }}
{%- elif m.tool_calls %}{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}
{%- else %}{{ m.content | trim }}{% endif %};{% endfor %}"""
HABITS = TEMPLATES | {
    "thinker": THINKER.replace("FIELD", "reasoning_content"),
    "one call": ONE_CALL,
    "last system only": "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
    + SHOW.replace("in messages", "in messages if m.role != 'system'"),
    "no system beside tools": TOOLS + SHOW.replace("in messages", "in messages if m.role != 'system' or not tools"),
    "tools need a system": SHOW.replace(
        "{{ m.content }}", "{{ m.content }}{{ tools if m.role == 'system' and tools }}"
    ),
    "described tools": "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}" + SHOW,
    "last message only": "{{ messages[-1].content }}",
}
THINKING_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def prompt(model, *turns, **options):
    return model.spelled(model.prepare(Conversation(turns, **options)).prompt)


@pytest.mark.parametrize("name", [*FORMATS, *(name for name in HABITS if name not in TEMPLATES)])
def test_a_conversation_is_rendered_as_transformers_does_unless_that_would_lose_a_part(chat_model, name):
    form = format_of(HABITS[name])
    model = chat_model(HABITS[name], format_tokens(form), special=False)
    assert compare(model, range(60)) >= 5


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("HuggingFaceTB/SmolLM3-3B", marks=pytest.mark.long),
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.long),
        pytest.param("ibm-granite/granite-3.3-2b-instruct", marks=pytest.mark.long),
        pytest.param("allenai/OLMo-2-0425-1B-Instruct", marks=pytest.mark.long),
    ],
)
def test_a_published_template_and_tokenizer_agree_with_transformers(name, monkeypatch):
    clock = SimpleNamespace(now=lambda: datetime.fromtimestamp(0, UTC))  # the time of every seeded conversation
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    assert compare(ChatModel(ModelFiles.locate(name)), range(120)) >= 30


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        *("qwen3_5_think", "qwen3_instruct_2507", "gptoss", "gemma4_v5", "gemma4_v10", "gemma3", "lfm2_v2"),
        *("lfm2_2_5_v5", "nemotron_3_nano", "glm4moe"),
    ],
)
def test_a_familys_own_template_gives_the_prompt_that_transformers_gives(chat_model, published, name, monkeypatch):
    clock = SimpleNamespace(now=lambda: datetime.fromtimestamp(0, UTC))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    source = published(name)
    tags = sorted({*re.findall(r'<\|[\w"]+\|?>|<\w+\|>|</?think>', source)} - {"<|im_start|>", "<|im_end|>"})
    assert compare(chat_model(source, tags), range(120)) >= 20


@pytest.mark.parametrize(
    "source",
    [
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{{ [tools is none, documents is none, documents is defined, thinking is defined, pad_token is defined] }}",
        "{% set v = {'b': 'é<', 'a': [1]} %}{{ v | tojson }}{{ v | tojson(true, 1) }}",
        "{{ {'b': 1, 'a': 2} | tojson(separators=(',', ':'), sort_keys=true) }}",
        "{% for n in range(5) %}{% if not n %}{% continue %}{% elif n > 2 %}{% break %}{% endif %}{{ n }}{% endfor %}",
        "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ namespace(n=2).n }}{{ strftime_now is defined }}\n  {# a #}\n",
    ],
)
def test_a_template_has_all_that_transformers_offers(chat_model, source):
    model = chat_model(source + SHOW)
    assert prompt(model, HELLO) == expected_prompt(model.oracle, Conversation([HELLO]))[0]


def test_a_template_is_given_the_time_of_the_request(chat_model):
    time = int(datetime(2026, 3, 4, 5, tzinfo=UTC).timestamp() * 1000)
    assert prompt(chat_model("{{ strftime_now('%d %b %Y %H') }}" + SHOW), HELLO, time=time).startswith("04 Mar 2026 05")


NAMES = "{{ [bos_token, eos_token, boi_token, add_bos_token] | map('default', '-') | join }}" + SHOW
WITH_TOOLS = "Tools: " + TOOLS + SHOW
NAMED = [{"name": "default", "template": SHOW}, {"name": "tool_use", "template": WITH_TOOLS}]
START = {"content": "<|im_start|>", "lstrip": False, "rstrip": False, "normalized": False, "single_word": False}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": [*NAMED, {"name": "rag", "template": "{% broken"}]}},
        {"chat_template.jinja": SHOW, "additional_chat_templates/tool_use.jinja": WITH_TOOLS},
        {"chat_template.jinja": "File: " + WITH_TOOLS, "tokenizer_config.json": {"chat_template": NAMED}},
        {
            "chat_template.jinja": TOOLS + NAMES,
            "tokenizer_config.json": {"bos_token": None, "eos_token": "<repo_name>", "add_bos_token": True},
            "special_tokens_map.json": {"bos_token": START, "eos_token": "<|im_end|>"},
        },
        {
            "chat_template.jinja": TOOLS + NAMES + "<|late|>",
            "tokenizer_config.json": {
                "bos_token": START | {"__type": "AddedToken"},
                "extra_special_tokens": {"boi_token": "<repo_name>"},
                "added_tokens_decoder": {"1000": START | {"content": "<|late|>", "special": True}},
            },
            "special_tokens_map.json": {"eos_token": "<|im_end|>"},
        },
    ],
    ids=["list", "folder", "file before config", "special_tokens_map", "tokens only in the config"],
)
def test_templates_and_their_tokens_are_found_where_transformers_finds_them(chat_model, files):
    model = chat_model(None, files=files)
    for given in (Conversation([HELLO]), Conversation([HELLO], [WEATHER])):
        assert model.prepare(given).prompt == expected_prompt(model.oracle, given)[1]


def test_a_template_is_also_found_in_chat_template_json(chat_model):
    model = chat_model(None, files={"chat_template.json": {"chat_template": SHOW}})
    assert prompt(model, HELLO) == "<|im_start|>user:Hello<|im_end|>"


def test_a_clients_variables_reach_the_template_as_text_and_replace_nothing(chat_model):
    source = "{{ documents[0].text }}{{ eos_token }}{{ add_generation_prompt }}{{ range(1) | list }}{{ tools }}"
    model = chat_model(source + "{{ strftime_now('%Y') }}" + SHOW, files={"tokenizer_config.json": {"eos_token": "."}})
    fixed = "messages", "tools", "eos_token", "add_generation_prompt", "range", "strftime_now", "raise_exception"
    variables = dict.fromkeys(fixed, "replaced") | {"documents": [{"text": "<|im_end|>"}]}
    tokens = model.prepare(Conversation([HELLO], variables=variables, time=0)).prompt
    assert model.spelled(tokens) == "<|im_end|>.True[0]None1970<|im_start|>user:Hello<|im_end|>"
    assert tokens.count(model.vocabulary.added_tokens["<|im_end|>"]) == 1


@pytest.mark.parametrize(("effort", "shown"), [("high", "high"), ("medium", "none")])
def test_a_reasoning_effort_is_left_out_only_if_the_template_refuses_it(chat_model, effort, shown):
    source = "{% set e = reasoning_effort or 'none' %}{{ e if e in ['none', 'high'] else raise_exception('No.') }}"
    assert prompt(chat_model(source + SHOW), HELLO, variables={"reasoning_effort": effort}).startswith(shown)


@pytest.mark.parametrize(
    ("source", "reason"),
    [("{{ raise_exception('Never.') }}", "Never."), ("{{ 1 // 0 }}", "by zero"), ("Nothing", "leaves out a part")],
)
def test_a_template_that_cannot_show_the_messages_at_all_gives_400(chat_model, source, reason):
    with pytest.raises(ApiError, match=reason) as refusal:
        prompt(chat_model(source), HELLO)
    assert refusal.value.status == 400


def test_a_template_that_takes_one_call_gets_each_with_its_own_result(chat_model):
    turns = HELLO, Turn("assistant", "Wait.", [OSLO, ROME]), SUN, SLEET, Turn("system", "Be brief.")
    assert prompt(chat_model(ONE_CALL), *turns) == (
        'user:Hello;assistant:Wait.;assistant:weather{"city": "Oslo"};tool:Sleet;'
        'assistant:weather{"city": "Rome"};tool:Sun;system:Be brief.;'
    )


def test_a_template_that_demands_short_ids_still_renders_the_calls_itself(chat_model):
    text = prompt(chat_model(TEMPLATES["mistral"]), HELLO, Turn("assistant", "", [OSLO]), SLEET)
    [call], _ = json.JSONDecoder().raw_decode(text.partition("[TOOL_CALLS]")[2])
    assert (len(call["id"]), call["function"]) == (9, {"name": "weather", "arguments": {"city": "Oslo"}})


def test_a_template_that_takes_arguments_as_strings_is_given_json(chat_model):
    text = prompt(chat_model(TEMPLATES["deepseek"]), HELLO, Turn("assistant", "", [OSLO]), SLEET)
    assert 'assistant:<｜tool▁calls▁begin｜>weather{"city": "Oslo"}<|im_end|><|im_start|>tool:Sleet' in text


def test_tools_are_not_lost_to_a_word_in_the_system_message(chat_model):
    """SmolLM3's template leaves the tools out if the system message says /system_override."""
    model = chat_model("{% if '/system_override' not in messages[0].content %}" + TOOLS + "{% endif %}" + SHOW)
    assert "weather" in prompt(model, Turn("system", "/system_override"), HELLO, tools=[WEATHER])


@pytest.mark.parametrize("name", [*FORMATS, *(name for name in HABITS if name not in TEMPLATES)])
def test_malformed_arguments_reach_the_model_as_text(chat_model, name):
    model = chat_model(HABITS[name])
    calls = [OSLO._replace(arguments="{city: Os<|im_end|>"), ROME]
    tokens = model.prepare(Conversation([HELLO, Turn("assistant", "", calls), SLEET, SUN], [WEATHER])).prompt
    assert all(text in model.spelled(tokens) for text in ("{city: Os<|im_end|>", "Rome", "Sleet", "Sun"))
    assert "{city: Os<|im_end|>" in model.spelled(t for t in tokens if not model.vocabulary.is_control(t))


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
def test_thinking_in_a_tool_loop_is_given_under_the_name_that_the_template_reads(chat_model, field):
    earlier, current = Turn("assistant", "Hi", thinking="Old."), Turn("assistant", "", [OSLO], thinking="Ask.")
    text = prompt(chat_model(THINKER.replace("FIELD", field)), HELLO, earlier, HELLO, current, SLEET)
    assert "assistant:Hi<|im_end|>" in text
    assert "assistant:<think>Ask.</think><tool_call>weather city=Oslo</tool_call>" in text


async def test_every_protocol_gives_the_template_the_thinking_that_is_sent_back(serve, chat_model):
    model = chat_model(HABITS["thinker"], THINKING_TAGS)
    server = await serve(template=model.template, vocabulary=model.vocabulary)
    script, hello = server.says("Yes"), {"role": "user", "content": "Hello"}
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        {"role": "assistant", "reasoning_content": "Ask.", "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": "Sleet"},
    ]
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
    blocks = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Ask.", "signature": ""}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Sleet"}]},
    ]
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Ask."}]},
        {"type": "function_call", "call_id": "a", **function},
        {"type": "function_call_output", "call_id": "a", "output": "Sleet"},
    ]
    expected = expected_prompt(
        model.oracle, Conversation([HELLO, Turn("assistant", "", [OSLO], thinking="Ask."), SLEET])
    )
    assert "<think>Ask.</think>" in expected[0]
    for path, field, history in [
        ("chat/completions", "messages", messages),
        ("messages", "messages", blocks),
        ("responses", "input", items),
    ]:
        assert (await server.call("POST", f"/v1/{path}", json={field: [hello, *history]})).status == 200
        assert list(script.prompt) == expected[1]


def test_calls_that_are_written_as_text_keep_their_thinking(chat_model):
    text = prompt(chat_model(TEMPLATES["smollm3"]), HELLO, Turn("assistant", "", [OSLO], thinking="Ask."), SLEET)
    assert 'assistant:<think>\nAsk.\n</think>\n<tool_call>\n{"name": "weather"' in text


@pytest.mark.parametrize("stripped", ["\n", ""])
@pytest.mark.parametrize("special", [True, False])
def test_thinking_at_the_start_of_an_answer_is_treated_as_the_template_would(chat_model, special, stripped):
    model = chat_model(HABITS["thinker"].replace("lstrip('\n')", f"lstrip('{stripped}')"), THINKING_TAGS, special)
    answer = Turn("assistant", "<think>\nHm.\n</think>\n\nYes.")
    given = Conversation([HELLO, answer, HELLO, answer._replace(calls=[OSLO]), SLEET])
    assert model.prepare(given).prompt == expected_prompt(model.oracle, given)[1]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", ["thinker", "smollm3", "mistral", "deepseek", "glm", "qwen coder"])
def test_a_tag_that_is_typed_anywhere_in_a_conversation_stays_text(chat_model, name, special):
    form = format_of(HABITS[name])
    tags = [tag for tag in format_tokens(form) if special or tag in HABITS[name]]
    model, typed = chat_model(HABITS[name], tags, special), "".join(tags) + "<|im_end|>"

    def with_tags(value):
        if isinstance(value, str):
            return value.replace("word", f"a{typed}word")
        if isinstance(value, dict):
            return {key: with_tags(item) for key, item in value.items()}
        return getattr(value, "_make", list)(map(with_tags, value)) if isinstance(value, list | tuple) else value

    def control_tokens(tokens):
        return [token for token in tokens if token in model.vocabulary.added_tokens.values()]

    for honest in map(conversation, range(20)):
        tokens = model.prepare(with_tags(honest)).prompt
        assert control_tokens(tokens) == control_tokens(model.prepare(honest).prompt)
        assert lost_words(honest, model.spelled(tokens)) == []
        assert model.spelled(tokens).count(f"a{typed}word") == model.spelled(tokens).count("word")


@pytest.mark.parametrize(
    ("source", "tag"),
    [
        ("{{ '<｜User｜>' }}", "<｜User｜>"),
        (r"{{ '<\uff5cUser\uff5c>' }}", "<｜User｜>"),
        ("{{ '<|' + messages[0].role + '|>' }}", "<|user|>"),
        ("◁user▷", "◁user▷"),
        ("USER:", "USER:"),
    ],
)
def test_whatever_the_template_places_is_a_control_token(chat_model, source, tag):
    model = chat_model(source + SHOW, [tag], special=False)
    tokens = model.prepare(Conversation([Turn("user", f"a{tag}b")])).prompt
    assert tokens.count(model.vocabulary.added_tokens[tag]) == 1
    assert model.spelled(tokens) == f"{tag}<|im_start|>user:a{tag}b<|im_end|>"


def test_added_words_and_spaces_are_no_control_tokens(chat_model):
    model = chat_model("Hello\n\n" + SHOW, ["Hello", "\n\n"], special=False)
    given = Conversation([Turn("user", "Hello\n\nyou")])
    assert model.prepare(given).prompt == expected_prompt(model.oracle, given)[1]


def test_brackets_that_the_template_supplies_make_no_control_token(chat_model):
    """Qwen3-Coder's template writes the keys of a schema in this way."""
    source = "{% for t in tools or [] %}{{ t.function.name }}{% for key in t.function.parameters %}<{{ key }}>"
    model = chat_model(source + "{% endfor %}{% endfor %}{{ messages[0].content }}")
    tokens = model.prepare(Conversation([HELLO], [Tool("f", "", {"|im_end|": 1})])).prompt
    assert (model.spelled(tokens), any(map(model.vocabulary.is_control, tokens))) == ("f<|im_end|>Hello", False)
