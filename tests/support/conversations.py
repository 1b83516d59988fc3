"""Seeded conversations, and their comparison with `apply_chat_template` of transformers."""

import itertools
import json
import random
import re

from tenure.gateway.chat.conversation import Call, Conversation, Tool, Turn

_WORD = re.compile(r"word\d+x")
_DECORATIONS = ["{}", "{}", " {} ", "\n\n{}\n", "{} naïve 😀 世界", '<b>[{}] "a" \\ {{{{ 7*7 }}}}', "{}:\n\n12.  345"]
_SPEAKERS, _TOOL_LOOP = ["system", "user", "assistant"], ["calls", "unanswered", "tool"]


def conversation(seed):
    """Every text holds a word of its own. An even seed gives the usual order of roles, and an odd one any order."""
    chance, words = random.Random(seed), (f"word{n}x" for n in itertools.count())

    def text(likelihood=1):
        return chance.choice(_DECORATIONS).format(next(words)) if chance.random() < likelihood else ""

    def call():
        number = next(words)[4:-1].zfill(5)
        return Call(chance.choice([f"call{number}", f"call_{number * 4}"]), next(words), {"city": text(), "days": 3})

    has_tools = chance.random() < 0.6
    kinds = ["system"] * chance.randrange(2) + ["user"]
    for _ in range(chance.randrange(3)):
        kinds += ["calls"] * chance.randrange(2) + ["assistant", "user"]
    kinds += ["calls"] * chance.randrange(3)
    kinds, turns = chance.choices(_SPEAKERS + _TOOL_LOOP, k=chance.randint(1, 7)) if seed % 2 else kinds, []
    for kind in [kind for kind in kinds if has_tools or kind in _SPEAKERS] or ["user"]:
        if kind in ("calls", "unanswered"):
            calls = [call() for _ in range(chance.choice([1, 1, 2]))]
            turns.append(Turn("assistant", text(0.4), calls, thinking=text(0.5)))
            turns += [Turn("tool", text(), answers=call.id) for call in calls if kind == "calls"]
        else:
            thinking = text(0.5) if kind == "assistant" else ""
            turns.append(Turn(kind, text(0.95), answers="call00000" if kind == "tool" else None, thinking=thinking))
    schema = {"type": "object", "properties": {"city": {"type": "string", "description": "<Köln>"}}}
    tools = [Tool(next(words), text(0.8), schema) for _ in range(chance.randrange(3) * has_tools)]
    return Conversation(turns, tools, thinking=chance.choice([None, True]), time=0)


def expected_prompt(oracle, conversation):
    """What transformers renders for the conversation as OpenAI's clients write it."""
    messages = []
    for turn in conversation.turns:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.calls
        ]
        extras = {"tool_calls": calls, "tool_call_id": turn.answers}
        extras |= dict.fromkeys(["reasoning_content", "thinking"], turn.thinking)
        messages.append({"role": turn.role, "content": turn.text} | {k: v for k, v in extras.items() if v})
    tools = [
        {"type": "function", "function": {key: value for key, value in tool._asdict().items() if value != ""}}
        for tool in conversation.tools
    ]
    switches = {} if conversation.thinking is None else dict.fromkeys(["enable_thinking", "thinking"], True)
    options = {"tools": tools or None, "add_generation_prompt": True, **switches, **conversation.variables}
    text = oracle.apply_chat_template(messages, tokenize=False, **options)
    return text, oracle.apply_chat_template(messages, **options)["input_ids"]


def lost_words(conversation, prompt):
    """Which thinking a model is shown is its template's choice, so that does not count."""
    turns = [(turn.text, [call[1:] for call in turn.calls]) for turn in conversation.turns]
    said = _WORD.findall(json.dumps([turns, conversation.tools]))
    return [word for word in said if word not in prompt]


def compare(model, seeds):
    """Returns how many conversations transformers shows whole. Those must match, and the others must lose nothing."""
    matched, oracle = 0, model.oracle
    for seed in seeds:
        given = conversation(seed)
        try:
            text, tokens = expected_prompt(oracle, given)
        except Exception:  # a template refuses by raising whatever it likes
            text, tokens = "", None
        prompt = model.prepare(given).prompt
        assert lost_words(given, model.spelled(prompt)) == [], seed
        forgets_turn = text.removesuffix("<|channel>thought\n").endswith("<turn|>\n")  # as Gemma 4's templates can
        if tokens and not lost_words(given, text) and not forgets_turn:
            assert model.spelled(prompt) == model.spelled(tokens), seed
            assert prompt == tokens, seed
            matched += 1
    return matched
