"""Turns a conversation into a prompt for one model, and says how the model's answer is to be read."""

from typing import NamedTuple

from tenure.engine.api import Sampling
from tenure.gateway.chat.answering import must_answer, with_schema_shown
from tenure.gateway.chat.constraints import Constraints
from tenure.gateway.chat.conversation import Conversation, Language, Schema, Turn
from tenure.gateway.chat.fitting import Fitter
from tenure.gateway.chat.formats import BARE_JSON, format_of
from tenure.gateway.chat.formats.description import ChatFormat, tokens_in
from tenure.gateway.chat.grammar import Grammars
from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.chat.reshaping import PromptDraft
from tenure.gateway.errors import ApiError
from tenure.gateway.text.escaping import Escaper
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary

_EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"


class Prepared(NamedTuple):
    prompt: list[int]
    sampling: Sampling
    style: Style


class Prompter:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, grammars: Grammars) -> None:
        self.grammars = grammars
        self._vocabulary = vocabulary
        self._form = format_of(template.source)
        closing = self._form.thinking_tags[1]
        self._can_think = self._form.has_channels or closing in template.source or closing in vocabulary.control_tokens
        self._control = template.control_tokens(self._form.tags)
        self._fitter = Fitter(template, self._form, can_think=self._can_think)

    def prepare(self, conversation: Conversation, sampling: Sampling) -> Prepared:
        tools, forced = _callable(conversation), conversation.use == "required"
        answer: Schema | Language | None = None if forced else conversation.language or conversation.schema
        constrained = forced or answer is not None
        tools = {} if must_answer(conversation, self._form) else tools
        # A model that knows no tools is forced to call in plain JSON. But if it may answer instead, it keeps the tags
        # that its prompt asks for, so that its first token chooses between the two.
        form = BARE_JSON if forced and not self._form.knows_tools else self._form
        inputs = {name: language for name, language in conversation.inputs.items() if name in tools}
        _check_combination(conversation, form, answer, has_tools=bool(tools), has_inputs=bool(inputs))

        strict = {*conversation.strict, *inputs}
        enforced = {name: parameters for name, parameters in tools.items() if constrained or name in strict}
        constraints = Constraints(self.grammars, answer, enforced, inputs) if constrained or enforced else None
        tools |= constraints.tools if constraints else {}

        # Under a constraint, a model thinks only if it is asked to.
        thinking = bool(conversation.thinking) if constrained else conversation.thinking
        escaper = Escaper(self._control)
        text, thinks = self._rendered(with_schema_shown(conversation, self._form), escaper, thinking, constrained)
        reasons = self._can_think and not constrained
        tags = self._tag_tokens(form, calls=bool(tools), thinking=reasons or thinks)
        style = Style(form, tools, reasons, thinks, conversation.one_call, constrained, frozenset(enforced), tags)
        return Prepared(escaper.encode(text), constraints.applied(sampling, style) if constraints else sampling, style)

    def constrained(self, sampling: Sampling, answer: Schema | Language) -> Sampling:
        """For a prompt that the client wrote whole."""
        return Constraints(self.grammars, answer, {}, {}).applied(sampling, Style(BARE_JSON, constrained=True))

    def _rendered(
        self, conversation: Conversation, escaper: Escaper, thinking: bool | None, constrained: bool
    ) -> tuple[str, bool]:
        """The prompt's text, and whether the model's next token is part of its thinking."""
        turns = [self._escaped(turn, escaper) for turn in conversation.turns]
        switches = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        variables = escaper.escape(dict(conversation.variables)) | switches
        variables["add_generation_prompt"] = conversation.add_generation_prompt
        if (efforts := self._form.efforts) and "reasoning_effort" in variables:
            variables["reasoning_effort"] = _nearest_effort(variables["reasoning_effort"], efforts)
        text = self._fitter.render(PromptDraft(turns, escaper.escape(conversation.tools), variables), conversation.time)
        opening, closing = self._form.thinking_tags
        earlier, turn_tags = text.removesuffix(opening), self._form.turn_tags
        if turn_tags and conversation.add_generation_prompt and earlier.endswith(turn_tags[0]):
            text = earlier + turn_tags[1] + text[len(earlier) :]
        opened = self._can_think and text.rstrip().endswith(opening.rstrip())
        closed = text.rstrip().endswith(closing) and not self._form.has_channels
        if opened and (thinking is False or conversation.opening):  # some templates have no switch
            text += closing
        elif constrained and thinking and self._can_think and not (opened or closed):
            text += opening
        elif conversation.opening:
            text += "".join(self._form.before_answer)
        elif self._form.has_channels and thinking is False and conversation.add_generation_prompt:
            text += opening + closing  # there is no switch, but after an empty analysis the model goes on to its answer
        text += escaper.escape(conversation.opening)
        return text, self._can_think and text.rstrip().endswith(opening.rstrip())

    def _escaped(self, turn: Turn, escaper: Escaper) -> Turn:
        return escaper.escape(self._fitter.with_thinking_apart(turn))._replace(role=turn.role)

    def _tag_tokens(self, form: ChatFormat, *, calls: bool, thinking: bool) -> frozenset[int]:
        tags = form.tags if form.has_channels else form.call_tags * calls + self._form.thinking_tags * thinking
        return frozenset(tokens_in(tags, self._vocabulary.control_tokens).values())


def _nearest_effort(effort: object, known: tuple[str, ...]) -> str:
    if effort not in _EFFORTS:
        problem = f"The reasoning effort must be one of {', '.join(_EFFORTS)}."
        raise ApiError(400, "invalid_parameter", problem, param="reasoning_effort")
    return min(known, key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(effort)))


def _check_combination(
    conversation: Conversation, form: ChatFormat, answer: object, *, has_tools: bool, has_inputs: bool
) -> None:
    if conversation.opening and (answer is not None or conversation.use == "required"):
        problem = "An answer cannot be continued under a schema or a forced call."
    elif has_tools and isinstance(answer, Language):
        problem = f"`structured_outputs.{answer.kind}` leaves no way to call a tool. Set `tool_choice` to none."
    elif has_inputs and answer is not None and not form.openings:
        problem = "In this model's format, a response's schema cannot be enforced beside a tool's Lark grammar."
    else:
        return
    raise ApiError(400, "invalid_parameter", problem)


def _callable(conversation: Conversation) -> dict[str, Schema]:
    tools, only = (*conversation.tools, *conversation.unlisted), conversation.only
    offered = {tool.name: tool.parameters for tool in tools if only is None or tool.name in only}
    return {} if conversation.use == "none" else offered
