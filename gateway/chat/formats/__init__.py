"""How each family of models writes its thinking and its tool calls. One parser and one grammar serve them all."""

from dataclasses import replace

from tenure.gateway.chat.formats.description import ChatFormat, Pairs

# Qwen, SmolLM3 and Granite 4 use it too.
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

QWEN_CODER = ChatFormat(
    signs=("<function=", "<parameter="),
    openings=("<tool_call>", "<function="),
    before=("<tool_call>", "\n", "<function="),
    after_name=(">", "\n"),
    pairs=Pairs("<parameter=", ">", "", "</parameter>", padding="\n"),
    after=("</function>", "\n", "</tool_call>"),
    separator="\n",
)

_MOST_PARTICULAR_FIRST = GLM, QWEN_CODER, FENCED_DEEPSEEK, DEEPSEEK, MISTRAL, LISTING_MISTRAL, GRANITE, HERMES, LLAMA


def format_of(template: str) -> ChatFormat:
    """A format is told from what the model's own chat template mentions."""
    known = (form for form in _MOST_PARTICULAR_FIRST if all(sign in template for sign in form.signs))
    return next(known, HERMES if "tools" in template else UNTRAINED)
