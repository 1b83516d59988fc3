"""Fits a conversation to a chat template, so that the template neither refuses it nor drops any of it.

What a template drops can depend on the order of the roles, on its variables and even on the text. So each conversation
is first rendered with a numbered mark after each of its texts. If every mark comes out, it is left as it is. Otherwise
it gets the mildest rewrites with which they all do.
"""

import re
from contextlib import suppress

from tenure.gateway.chat.conversation import Call, Json, Tool, Turn
from tenure.gateway.chat.formats.description import ChatFormat
from tenure.gateway.chat.reshaping import PromptDraft, Reshaper, Rewrite
from tenure.gateway.errors import ApiError
from tenure.gateway.text.escaping import random_mark
from tenure.gateway.text.template import ChatTemplate

_THINKING_FIELDS = "reasoning_content", "thinking", "reasoning"  # each template reads one of these


class Fitter:
    def __init__(self, template: ChatTemplate, form: ChatFormat, *, can_think: bool) -> None:
        self._template, self._tags = template, form.thinking_tags
        user, (opening, closing) = Turn("user", "Hello"), form.thinking_tags
        # A template for images may take only lists of parts, and Mistral's reads thinking from a part.
        self._text_in_parts = self._thinking_in_part = False
        if "Hello" not in self._sample(user):
            self._text_in_parts = True
            self._text_in_parts = "Hello" in self._sample(user)
        thinker = Turn("assistant", "Yes", thinking="Hmm")
        if "Hmm" not in self._sample(user, thinker):
            self._thinking_in_part = True
            self._thinking_in_part = f"{opening}Hmm{closing}" in self._sample(user, thinker)
        reads_thinking = "Hmm" in self._sample(user, thinker)
        inline_tags = form.thinking_tags if can_think and not form.has_channels else ("", "")
        self._reshaper = Reshaper(form, None if reads_thinking else inline_tags)

        # Some templates look for thinking in an answer's text, and some of those remove the line breaks after it.
        inline = self._sample(user, Turn("assistant", f"{opening}Hmm{closing}\n\nYes"), user)
        kept, stripped = (self._sample(user, Turn("assistant", t, thinking="Hmm"), user) for t in ("\n\nYes", "Yes"))
        self._finds_thinking, self._stripped = inline in (kept, stripped), "" if inline == kept else "\n"

    def with_thinking_apart(self, turn: Turn) -> Turn:
        """Takes the thinking from the start of an answer as the template would, since escaping hides its tags."""
        thinking, closing, text = turn.text.lstrip().partition(self._tags[1])
        is_inline = turn.role == "assistant" and closing and thinking.startswith(self._tags[0]) and not turn.thinking
        if not (is_inline and self._finds_thinking):
            return turn
        return turn._replace(text=text.lstrip(self._stripped), thinking=thinking.removeprefix(self._tags[0]))

    def render(self, draft: PromptDraft, time: int | None) -> str:
        return self._template.render(self._variables(self._fitted(draft, time)), time)

    def _fitted(self, draft: PromptDraft, time: int | None) -> PromptDraft:
        marks = _Marks(draft)
        tried: list[tuple[PromptDraft, bool]] = []  # most rewrites do nothing to a given conversation

        def suffice(rewrites: list[Rewrite]) -> bool:
            reshaped = self._reshaper.reshaped(marks.draft, rewrites)
            is_whole = next((is_whole for earlier, is_whole in tried if earlier == reshaped), None)
            if is_whole is None:
                is_whole = False
                with suppress(ApiError):
                    is_whole = marks.are_all_in(self._template.render(self._variables(reshaped), time))
                tried.append((reshaped, is_whole))
            return is_whole

        ladder = (list(Rewrite)[:count] for count in range(len(Rewrite) + 1))
        if (rewrites := next(filter(suffice, ladder), None)) is None:
            self._template.render(self._variables(draft), time)  # if it refuses, it gives its own reason
            message = "The model's chat template leaves out a part of these messages, however they are arranged."
            raise ApiError(400, "invalid_parameter", message, param="messages")
        for rewrite in reversed(rewrites[:-1]):
            if suffice(fewer := [other for other in rewrites if other is not rewrite]):
                rewrites = fewer
        return self._reshaper.reshaped(draft, rewrites)

    def _sample(self, *turns: Turn) -> str:
        with suppress(ApiError):
            return self._template.render(self._variables(PromptDraft(turns, (), {})), time=0)
        return ""

    def _variables(self, draft: PromptDraft) -> Json:
        messages = [_message(turn) | {"content": self._content(turn)} for turn in draft.turns]
        return draft.variables | {"messages": messages, "tools": list(map(_tool, draft.tools)) or None}

    def _content(self, turn: Turn) -> str | list[Json]:
        text = {"type": "text", "text": turn.text}
        if self._thinking_in_part and turn.thinking and turn.role == "assistant":
            return [{"type": "thinking", "thinking": turn.thinking}, text]
        return [text] if self._text_in_parts else turn.text


class _Marks:
    """A draft with a mark after each text that must reach the model. Which thinking does is the template's choice."""

    def __init__(self, draft: PromptDraft) -> None:
        self._prefix, self._count = random_mark(), 0
        tools = [tool._replace(name=self._text(tool.name)) for tool in draft.tools]
        turns = [
            turn._replace(text=self._text(turn.text), calls=tuple(map(self._call, turn.calls))) for turn in draft.turns
        ]
        self.draft = PromptDraft(turns, tools, draft.variables)

    def are_all_in(self, prompt: str) -> bool:
        return len(set(re.findall(rf"{self._prefix}\d+@", prompt))) == self._count

    def _next(self) -> str:
        self._count += 1
        return f"{self._prefix}{self._count}@"

    def _text(self, text: str) -> str:
        return text + self._next() if text.strip() else text

    def _call(self, call: Call) -> Call:
        arguments = call.arguments
        if isinstance(arguments, str):
            arguments = self._text(arguments)
        elif strings := [key for key, value in arguments.items() if isinstance(value, str)]:
            mark = self._next()
            arguments = arguments | {key: arguments[key] + mark for key in strings}
        return Call(call.id, call.name + self._next(), arguments)


def _tool(tool: Tool) -> Json:
    described = {"description": tool.description} if tool.description else {}
    return {"type": "function", "function": {"name": tool.name, **described, "parameters": tool.parameters}}


def _message(turn: Turn) -> Json:
    message: Json = {"role": turn.role}
    if turn.thinking:
        message |= dict.fromkeys(_THINKING_FIELDS, turn.thinking)
    for call in turn.calls:
        function = {"name": call.name, "arguments": call.arguments}
        message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    if turn.role == "tool":
        message["tool_call_id"] = turn.answers or ""
    return message
