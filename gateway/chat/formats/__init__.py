"""How each family of models writes its thinking and its tool calls. One parser and one grammar serve them all."""

from collections.abc import Mapping
from dataclasses import replace

from tenure.gateway.chat.formats.description import ChatFormat, Keywords, Pairs

# Qwen before 3.5, SmolLM3 and Granite 4 use it too.
HERMES = ChatFormat(
    signs=("<tool_call>",),
    openings=("<tool_call>",),
    before=("<tool_call>", "\n"),
    after=("\n", "</tool_call>"),
    separator="\n",
)

# A model whose template knows nothing of tools is asked for Hermes's format in its system message.
UNTRAINED = replace(HERMES, knows_tools=False)

BARE_JSON = ChatFormat(bare_starts=("{",), separator="\n")

LLAMA = replace(BARE_JSON, signs=("ipython",), arguments_key="parameters")

GRANITE = ChatFormat(
    signs=("<|tool_call|>",),
    openings=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 is asked for the first, and often writes the second
    bare_starts=("[", "{"),
    before_all=("<|tool_call|>", "["),
    separator=", ",
    after_all=("]",),
)

# Nemotron Nano 2. Nemotron 3 has Qwen3-Coder's format.
NEMOTRON = ChatFormat(
    signs=("<TOOLCALL>",),
    openings=("<TOOLCALL>",),
    bare_starts=("[",),
    before_all=("<TOOLCALL>", "["),
    separator=", ",
    after_all=("]", "</TOOLCALL>"),
)

LISTING_MISTRAL = ChatFormat(
    signs=("[TOOL_CALLS]",),
    thinking_tags=("[THINK]", "[/THINK]"),
    openings=("[TOOL_CALLS]",),
    before_all=("[TOOL_CALLS]", "["),
    separator=", ",
    after_all=("]",),
    has_short_ids=True,
)

MISTRAL = ChatFormat(
    signs=("[TOOL_CALLS]", "[ARGS]"),
    thinking_tags=("[THINK]", "[/THINK]"),
    openings=("[TOOL_CALLS]",),
    before=("[TOOL_CALLS]",),
    id_tag="[CALL_ID]",
    after_name=("[ARGS]",),
    has_short_ids=True,
)

DEEPSEEK = ChatFormat(
    signs=("<｜tool▁calls▁begin｜>",),
    openings=("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),
    before_all=("<｜tool▁calls▁begin｜>",),
    before=("<｜tool▁call▁begin｜>",),
    after_name=("<｜tool▁sep｜>",),
    after=("<｜tool▁call▁end｜>",),
    after_all=("<｜tool▁calls▁end｜>",),
)

# Before V3.1, the arguments lay in a Markdown fence.
FENCED_DEEPSEEK = replace(
    DEEPSEEK,
    signs=(*DEEPSEEK.signs, "```json"),
    before=(*DEEPSEEK.before, "function", "<｜tool▁sep｜>"),
    after_name=("\n", "```json", "\n"),
    after=("\n", "```", *DEEPSEEK.after),
    separator="\n",
)

GLM = ChatFormat(
    signs=("<arg_key>",),
    openings=("<tool_call>",),
    before=("<tool_call>",),
    after_name=(),
    pairs=Pairs("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    after=("</tool_call>",),
)

# Before GLM-4.7, each key and each value had a line of its own.
SPACED_GLM = replace(
    GLM,
    signs=("</arg_key>\n<arg_value>",),
    after_name=("\n",),
    pairs=Pairs("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", line_end="\n", after_key="\n"),
    separator="\n",
)

# Qwen3.5 and Nemotron 3 use it too.
QWEN_CODER = ChatFormat(
    signs=("<function=", "<parameter="),
    openings=("<tool_call>", "<function="),
    before=("<tool_call>", "\n", "<function="),
    after_name=(">", "\n"),
    pairs=Pairs("<parameter=", ">", "", "</parameter>", padding="\n", line_end="\n"),
    after=("</function>", "\n", "</tool_call>"),
    separator="\n",
)

MINIMAX = ChatFormat(
    signs=("<minimax:tool_call>",),
    openings=("<minimax:tool_call>", '<invoke name="'),
    before_all=("<minimax:tool_call>", "\n"),
    before=('<invoke name="',),
    after_name=('">', "\n"),
    pairs=Pairs('<parameter name="', '">', "", "</parameter>", line_end="\n"),
    after=("</invoke>",),
    separator="\n",
    after_all=("\n", "</minimax:tool_call>"),
)

# DeepSeek V3.2.
DSML = replace(
    MINIMAX,
    signs=("｜DSML｜", "function_calls"),
    openings=("<｜DSML｜function_calls>", '<｜DSML｜invoke name="'),
    before_all=("<｜DSML｜function_calls>", "\n"),
    before=('<｜DSML｜invoke name="',),
    pairs=Pairs(
        '<｜DSML｜parameter name="',
        '" string="',
        'true">',
        "</｜DSML｜parameter>",
        line_end="\n",
        json_opening='false">',
    ),
    after=("</｜DSML｜invoke>",),
    after_all=("\n", "</｜DSML｜function_calls>"),
)

# gpt-oss. A call is meant to end the turn.
HARMONY = ChatFormat(
    signs=("<|channel|>", "<|message|>"),
    thinking_tags=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    has_channels=True,
    before_answer=("<|channel|>final<|message|>",),
    efforts=("low", "medium", "high"),
    openings=("<|channel|>commentary to=functions.",),
    before=("<|channel|>commentary to=functions.",),
    after_name=(" ", "<|constrain|>json<|message|>"),
)

GEMMA = ChatFormat(
    signs=("<|tool_call>", '<|"|>'),
    thinking_tags=("<|channel>thought\n", "<channel|>"),
    openings=("<|tool_call>",),
    bare_starts=("call:",),
    before=("<|tool_call>", "call:"),
    name_prefixes=("call:", ":"),
    after_name=(),
    keywords=Keywords("{", ":", ",", "}", quote='<|"|>', sorts_keys=True),
    after=("<tool_call|>",),
    turn_tags=("<turn|>\n", "<|turn>model\n"),  # they forget after the results of calls that had text beside them
)

# A list of calls in Python. Most of the family's templates do not write calls, and so never mention the tags.
LFM = ChatFormat(
    signs=("List of tools: ", "<|im_start|>"),
    openings=("<|tool_call_start|>",),
    bare_starts=("[",),
    before_all=("<|tool_call_start|>", "["),
    after_name=(),
    keywords=Keywords("(", "=", ", ", ")", constants=("True", "False", "None"), unpacking="(**"),
    separator=", ",
    after_all=("]", "<|tool_call_end|>"),
)

_MOST_PARTICULAR_FIRST = (
    *(HARMONY, GEMMA, DSML, MINIMAX, NEMOTRON, SPACED_GLM, GLM, QWEN_CODER, FENCED_DEEPSEEK, DEEPSEEK),
    *(MISTRAL, LISTING_MISTRAL, GRANITE, HERMES, LFM, LLAMA),
)

# Harmony's and Gemma's. Many checkpoints of those families leave some of them out of their `eos_token_id`.
_TURN_ENDS = "<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>"


def turn_ends(template: str, tokens: Mapping[str, int]) -> frozenset[int]:
    """Those of a tokenizer's added tokens with which a model that has this template ends its turn."""
    return frozenset(tokens[tag] for tag in _TURN_ENDS if tag in template and tag in tokens)


def format_of(template: str) -> ChatFormat:
    """A format is told from what the model's own chat template mentions."""
    known = (form for form in _MOST_PARTICULAR_FIRST if all(sign in template for sign in form.signs))
    return next(known, HERMES if "tools" in template else UNTRAINED)
