"""Made-up chat models: the real tokenizer with more tags, and small templates with each family's habits."""

import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tenure.engine.api import Sampling
from tenure.engine.models.files import ModelFiles
from tenure.gateway.chat import formats
from tenure.gateway.chat.grammar import Grammars
from tenure.gateway.chat.prompting import Prompter
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary
from tests.support.servers import END_TOKEN

TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}CALLS<|im_end|>{% endfor %}<|im_start|>assistant:"
)
CALLS = "{% for c in m.tool_calls %}CALL{% endfor %}"
# Like Mistral's, it wants short ids and strict alternation, and it drops the text beside a call.
STRICT = """{% set turn = namespace(user=true) %}{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('A system message comes first.') }}
{% elif m.role == 'system' %}{{ m.content if messages[-1].role == 'user' }}
{% elif m.role == 'tool' %}{{ m.content if m.tool_call_id | length == 9 else raise_exception('Bad id.') }}
{% elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | tojson }}
{% elif (m.role == 'user') != turn.user or not m.content %}{{ raise_exception('Roles must alternate.') }}
{% else %}{% set turn.user = not turn.user %}{{ m.role }}:{{ m.content }}
{% endif %}{% endfor %}"""
DEEPSEEK = "<｜tool▁calls▁begin｜>{{ c.function.name + c.function.arguments }}"  # it takes arguments only as a string

TEMPLATES = {
    "hermes": TOOLS
    + TURNS.replace("CALLS", CALLS.replace("CALL", "<tool_call>{{ c.function | tojson }}"))
    + "{# </think> #}",
    "smollm3": TOOLS + TURNS.replace("CALLS", "{% generation %}{% endgeneration %}") + "{# <tool_call> </think> #}",
    "llama": TOOLS + TURNS.replace("CALLS", "{{ m.tool_calls[0].function if m.tool_calls }}") + "{# ipython #}",
    "granite": TOOLS + TURNS.replace("CALLS", "") + "{# <|tool_call|> #}",
    "glm": TOOLS
    + TURNS.replace("CALLS", CALLS.replace("CALL", "{{ c.function }}"))
    + "<think>{# <arg_key> </think> #}",
    "qwen coder": TOOLS + TURNS.replace("CALLS", "") + "{# <function= <parameter= #}",
    "deepseek": TURNS.replace("CALLS", CALLS.replace("CALL", DEEPSEEK)) + "{{ '<think>' if thinking else '</think>' }}",
    "fenced deepseek": TURNS.replace("CALLS", CALLS.replace("CALL", DEEPSEEK + "```json")),
    "mistral": TOOLS + STRICT + "{# [ARGS] [/THINK] #}",
    "listing mistral": TOOLS + STRICT,
    "untrained": "{% for m in messages if m.role != 'system' %}{{ m.role }}:{{ m.content }}{% endfor %}",
}
FAMILIES = {
    "harmony": "{{ reasoning_effort or 'medium' }}"
    + TOOLS
    + "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    + "<|start|>assistant{# <|channel|> #}",
    "gemma": TOOLS + TURNS.replace("CALLS", "") + '{# <|tool_call> <|"|> <channel|> #}',
    "lfm": "List of tools: " + TOOLS + TURNS.replace("CALLS", "") + "{# </think> #}",
    "nemotron": TOOLS + TURNS.replace("CALLS", "") + "{# <TOOLCALL> </think> #}",
    "spaced glm": TOOLS + TURNS.replace("CALLS", "") + "{# <arg_key></arg_key>\n<arg_value> </think> #}",
    "minimax": TOOLS + TURNS.replace("CALLS", "") + "{# <minimax:tool_call> </think> #}",
    "dsml": TOOLS + TURNS.replace("CALLS", "") + "{# <｜DSML｜function_calls> </think> #}",
}
TEMPLATES |= FAMILIES
# For the tests that are run on every format. Each family also has quick tests of its own.
FORMATS = [pytest.param(name, marks=[pytest.mark.long] * (name in FAMILIES)) for name in TEMPLATES]


def format_tokens(form):
    """The tokens that the family's tokenizer has for its tags. Some tags are several tokens, or hold one in text."""
    if form is formats.MINIMAX:
        return *form.thinking_tags, form.before_all[0], form.after_all[-1]
    inner = (re.findall(r"｜DSML｜|<\|[\w\"]+\|?>", tag) or [tag] for tag in form.tags)
    return tuple(dict.fromkeys(token for tokens in inner for token in tokens))


class ChatModel:
    def __init__(self, files):
        self.files, self.vocabulary = files, Vocabulary(files)
        self.template = ChatTemplate(files, self.vocabulary)
        self.prompter = Prompter(self.template, self.vocabulary, Grammars(self.vocabulary, frozenset({END_TOKEN})))

    def prepare(self, conversation):
        return self.prompter.prepare(conversation, Sampling())

    @functools.cached_property
    def oracle(self):
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        has_class = "tokenizer_class" in self.files.read_json("tokenizer_config.json", required=False)
        return (AutoTokenizer if has_class else PreTrainedTokenizerFast).from_pretrained(self.files.folder)

    def spelled(self, tokens):
        return b"".join(map(self.vocabulary.spelling, tokens)).decode(errors="replace")


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory, real_checkpoint):
    """Only the single bytes and the first merges of the real tokenizer are kept, so that it loads quickly."""
    real = real_checkpoint.read_json("tokenizer.json")
    kept = {piece: number for piece, number in real["model"]["vocab"].items() if number < 1000}
    merges = [merge for merge in real["model"]["merges"][:700] if "".join(merge).replace(" ", "") in kept]

    @functools.cache
    def build(template, tags, special, files):
        folder, like = tmp_path_factory.mktemp("chat"), real["added_tokens"][0]
        added = [like | {"id": len(kept) + n, "content": tag, "special": special} for n, tag in enumerate(tags)]
        small = {
            "model": real["model"] | {"vocab": kept, "merges": merges},
            "added_tokens": real["added_tokens"] + added,
        }
        (folder / "tokenizer.json").write_text(json.dumps(real | small))
        for name, content in ({"chat_template.jinja": template} | json.loads(files)).items():
            if content:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return ChatModel(ModelFiles("made up", folder))

    return lambda template, tags=(), special=True, files=None: build(
        template, tuple(tags), special, json.dumps(files or {})
    )


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The chat templates that TRL has collected from their makers, by name."""
    folder = tmp_path_factory.mktemp("trl")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, "trl==1.21.0"], check=True)
    return lambda name: Path(folder, f"trl/chat_templates/{name}.jinja").read_text()
