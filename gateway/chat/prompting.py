"""Turns a conversation into a prompt for one model, and says how the model's answer is to be read."""

import dataclasses
from typing import NamedTuple

from tenure.engine.api import Sampling
from tenure.gateway.chat.answering import must_answer, with_schema_shown
from tenure.gateway.chat.conversation import Conversation, Schema, Turn
from tenure.gateway.chat.fitting import Fitter
from tenure.gateway.chat.formats import format_of
from tenure.gateway.chat.formats.base import ChatFormat
from tenure.gateway.chat.formats.llama import BareJson
from tenure.gateway.chat.grammar import Grammars, check_size
from tenure.gateway.chat.parts import Style
from tenure.gateway.chat.reshaping import Draft
from tenure.gateway.chat.schemas.narrowing import Narrower
from tenure.gateway.errors import ApiError
from tenure.gateway.text.escaping import Escaper
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary


class Prepared(NamedTuple):
    prompt: list[int]
    sampling: Sampling
    style: Style


class Prompter:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, grammars: Grammars) -> None:
        self.grammars = grammars
        self._template, self._vocabulary = template, vocabulary
        self._form = format_of(template.source)
        closing = self._form.thinking_tags[1]
        self._can_think = closing in template.source or closing in vocabulary.control_tokens
        self._fitter = Fitter(template, self._form, can_think=self._can_think)

    def prepare(self, conversation: Conversation, sampling: Sampling) -> Prepared:
        tools, forced = _callable(conversation), conversation.use == "required"
        constrained = forced or conversation.schema is not None
        if constrained and conversation.opening:
            raise ApiError(400, "invalid_parameter", "An answer cannot be continued under a schema or a forced call.")

        answer, form = None, self._form
        if constrained:
            check_size([conversation.schema, tools])
            narrower = Narrower(self.grammars.tokenizer)
            answer = None if forced or conversation.schema is None else narrower.answer(conversation.schema)
            tools = {name: narrower.parameters(name, parameters) for name, parameters in tools.items()}
            tools = {} if must_answer(conversation, form) else tools
            form = _enforceable(form, tools, may_answer=answer is not None)
        conversation = with_schema_shown(conversation, own=self._form, enforced=form)

        # Under a constraint, a model thinks only if it is asked to.
        thinking = bool(conversation.thinking) if constrained else conversation.thinking
        text, thinks = self._rendered(conversation, escaper := self._template.escaper(), thinking, constrained)
        if constrained:
            with narrower.compiling():
                grammar = self.grammars.compile(answer, tools, form, thinks=thinks)
            sampling = dataclasses.replace(sampling, grammar=grammar, ignore_eos=False)

        reasons = self._can_think and not constrained
        tags = self._tag_tokens(form, calls=bool(tools), thinking=reasons or thinks)
        style = Style(form, tools, reasons, thinks, conversation.one_call, constrained, tags)
        return Prepared(escaper.encode(text), sampling, style)

    def _rendered(
        self, conversation: Conversation, escaper: Escaper, thinking: bool | None, constrained: bool
    ) -> tuple[str, bool]:
        """The prompt's text, and whether the model's next token is part of its thinking."""
        turns = [self._escaped(turn, escaper) for turn in conversation.turns]
        switches = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        variables = escaper.escape(dict(conversation.variables)) | switches
        text = self._fitter.render(Draft(turns, escaper.escape(conversation.tools), variables), conversation.time)
        opening, closing = self._form.thinking_tags
        opened = self._can_think and text.rstrip().endswith(opening)
        if opened and (thinking is False or conversation.opening):  # some templates have no switch
            text += closing
        elif constrained and thinking and self._can_think and not text.rstrip().endswith((opening, closing)):
            text += opening
        text += escaper.escape(conversation.opening)
        return text, self._can_think and text.rstrip().endswith(opening)

    def _escaped(self, turn: Turn, escaper: Escaper) -> Turn:
        return escaper.escape(self._fitter.with_thinking_apart(turn))._replace(role=turn.role)

    def _tag_tokens(self, form: ChatFormat, *, calls: bool, thinking: bool) -> frozenset[int]:
        tags, tokens = form.call_tags * calls + self._form.thinking_tags * thinking, self._vocabulary.control_tokens
        return frozenset(tokens[tag] for tag in tags if tag in tokens)


def _enforceable(form: ChatFormat, tools: dict[str, Schema], *, may_answer: bool) -> ChatFormat:
    """The format that calls are held to. It is plain JSON where the model's own cannot be enforced.

    A model that knows no tools is forced to call in plain JSON too. But if it may answer instead, it keeps the tags
    that its prompt asks for, so that its first token chooses between the two.
    """
    if all(map(form.can_enforce, tools.values())) or (may_answer and not form.knows_tools):
        return form
    return BareJson(form.thinking_tags)


def _callable(conversation: Conversation) -> dict[str, Schema]:
    tools, only = (*conversation.tools, *conversation.unlisted), conversation.only
    offered = {tool.name: tool.parameters for tool in tools if only is None or tool.name in only}
    return {} if conversation.use == "none" else offered
