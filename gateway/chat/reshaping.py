"""The ways in which a conversation can be rewritten for a chat template. Each keeps all of the conversation's text."""

import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from tenure.gateway.chat.conversation import Call, Json, Tool, Turn
from tenure.gateway.chat.formats.description import ChatFormat, arguments_text, dumps

_FILLER = " "  # for a template that demands a text where the client gave none


class PromptDraft(NamedTuple):
    """What a template is to be given. The client's text in it has been escaped."""

    turns: Sequence[Turn]
    tools: Sequence[Tool]
    variables: Json


class Rewrite(Enum):
    """From the mildest to the most drastic."""

    NO_REASONING_EFFORT = auto()  # some templates refuse every level but their own
    DESCRIBED_TOOLS = auto()
    FAMILY_CALL_IDS = auto()
    ONE_CALL_PER_TURN = auto()
    TEXT_BEFORE_CALLS = auto()
    MALFORMED_CALLS_AS_TEXT = auto()
    ONE_LEADING_SYSTEM = auto()
    LATER_SYSTEM_AS_USER = auto()
    ALTERNATING_ROLES = auto()
    SYSTEM_AS_USER = auto()
    TOOLS_AS_TEXT = auto()
    ARGUMENTS_AS_STRINGS = auto()
    CALLS_AS_TEXT = auto()
    RESULTS_AS_USER = auto()
    ONE_MESSAGE = auto()


class Reshaper:
    def __init__(self, form: ChatFormat, thinking_tags: tuple[str, str] | None) -> None:
        """If `thinking_tags` are given, a turn whose calls are written as text begins with its thinking, in those."""
        self._form, self._thinking_tags = form, thinking_tags

    def reshaped(self, draft: PromptDraft, rewrites: Collection[Rewrite]) -> PromptDraft:
        turns, tools, variables = draft
        if Rewrite.NO_REASONING_EFFORT in rewrites:
            variables = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        if Rewrite.DESCRIBED_TOOLS in rewrites:
            tools = [tool._replace(description=tool.description or _FILLER) for tool in tools]
        if Rewrite.TOOLS_AS_TEXT in rewrites and tools:
            turns, tools = self._with_offer(turns, tools), ()
        return PromptDraft(_with_fitting_roles(self._with_fitting_calls(turns, rewrites), rewrites), tools, variables)

    def _with_offer(self, turns: Sequence[Turn], tools: Sequence[Tool]) -> list[Turn]:
        listed = "\n".join(dumps(tool._asdict()) for tool in tools)
        example = self._form.write([Call("", "NAME", {"...": "..."})]).replace('{"...": "..."}', "{...}")
        example = example.replace('"NAME"', "NAME")
        offer = Turn("system", f"You can call these functions:\n{listed}\nTo call one, write:\n{example}")
        return [_merged([turns[0], offer]), *turns[1:]] if turns and turns[0].role == "system" else [offer, *turns]

    def _with_fitting_calls(self, turns: Iterable[Turn], rewrites: Collection[Rewrite]) -> list[Turn]:
        if Rewrite.FAMILY_CALL_IDS in rewrites:
            turns = map(self._with_family_ids, turns)
        if Rewrite.CALLS_AS_TEXT in rewrites:
            turns = map(self._with_calls_as_text, turns)
        if Rewrite.ONE_CALL_PER_TURN in rewrites:
            turns = _with_one_call_per_turn(turns)
        if Rewrite.MALFORMED_CALLS_AS_TEXT in rewrites:
            turns = (self._with_calls_as_text(turn) if _has_malformed_call(turn) else turn for turn in turns)
        if Rewrite.TEXT_BEFORE_CALLS in rewrites:
            turns = itertools.chain.from_iterable(map(_with_text_before_calls, turns))
        if Rewrite.ARGUMENTS_AS_STRINGS in rewrites:
            turns = map(_with_arguments_as_strings, turns)
        # A model that knows no tools has never seen their role, even if its template would print any role.
        if Rewrite.RESULTS_AS_USER in rewrites or (Rewrite.CALLS_AS_TEXT in rewrites and not self._form.knows_tools):
            turns = (Turn("user", _tool_response(turn)) if turn.role == "tool" else turn for turn in turns)
        return list(turns)

    def _with_family_ids(self, turn: Turn) -> Turn:
        answers = self._form.call_id(turn.answers or "") if turn.role == "tool" else None
        calls = tuple(call._replace(id=self._form.call_id(call.id)) for call in turn.calls)
        return turn._replace(calls=calls, answers=answers)

    def _with_calls_as_text(self, turn: Turn) -> Turn:
        if not turn.calls:
            return turn
        texts = [turn.text, self._form.write(turn.calls)]
        if turn.thinking and self._thinking_tags:
            texts = [self._thinking_tags[0], turn.thinking, self._thinking_tags[1], *texts]
        return turn._replace(text="\n".join(filter(None, texts)), calls=())


def _tool_response(turn: Turn) -> str:
    return f"<tool_response>\n{turn.text}\n</tool_response>"


def _has_malformed_call(turn: Turn) -> bool:
    return any(isinstance(call.arguments, str) for call in turn.calls)


def _with_arguments_as_strings(turn: Turn) -> Turn:
    return turn._replace(calls=tuple(call._replace(arguments=arguments_text(call)) for call in turn.calls))


def _with_text_before_calls(turn: Turn) -> list[Turn]:
    return [Turn(turn.role, turn.text), turn._replace(text="")] if turn.text and turn.calls else [turn]


def _with_one_call_per_turn(turns: Iterable[Turn]) -> Iterator[Turn]:
    """Each call is followed by its own result. Results that answer none of the calls come last."""
    rounds: list[list[Turn]] = []  # each is a turn, and the results that follow it
    for turn in turns:
        if turn.role != "tool" or not rounds:
            rounds.append([])
        rounds[-1].append(turn)
    for turn, *results in rounds:
        if len(turn.calls) < 2:
            yield from (turn, *results)
            continue
        by_id = defaultdict[str | None, deque[Turn]](deque)
        for result in results:
            by_id[result.answers].append(result)
        for number, call in enumerate(turn.calls):
            yield Turn(turn.role, "", (call,)) if number else turn._replace(calls=(call,))
            if by_id[call.id]:
                yield by_id[call.id].popleft()
        yield from itertools.chain.from_iterable(by_id.values())


def _with_fitting_roles(turns: list[Turn], rewrites: Collection[Rewrite]) -> list[Turn]:
    leading = next((number for number, turn in enumerate(turns) if turn.role != "system"), len(turns))
    first, rest = turns[:leading], turns[leading:]
    if Rewrite.ONE_LEADING_SYSTEM in rewrites and first:
        first = [_merged(first)]
    if Rewrite.SYSTEM_AS_USER in rewrites:
        first = [turn._replace(role="user") for turn in first]
    if Rewrite.LATER_SYSTEM_AS_USER in rewrites:
        rest = [turn._replace(role="user") if turn.role == "system" else turn for turn in rest]
    turns = _alternating(first + rest) if Rewrite.ALTERNATING_ROLES in rewrites else first + rest
    if Rewrite.ONE_MESSAGE in rewrites and len(turns) > 1:
        return [Turn("user", "\n\n".join(f"{turn.role}: {turn.text}" for turn in turns), _calls_of(turns))]
    return turns


def _alternating(turns: Iterable[Turn]) -> list[Turn]:
    """The user speaks first, and then each side in turn. Calls and their results do not count as speaking."""
    fitted, expected = list[Turn](), "user"
    for speaker, run in itertools.groupby(turns, key=lambda turn: None if turn.calls else turn.role):
        if speaker not in ("user", "assistant"):
            if speaker is None and (not fitted or fitted[-1].role == "system"):  # a call cannot come first either
                fitted.append(Turn("user", _FILLER))
                expected = "assistant"
            fitted += run
            continue
        if speaker != expected:
            fitted.append(Turn(expected, _FILLER))
        turn = _merged(list(run))
        fitted.append(turn._replace(text=turn.text or _FILLER))
        expected = "assistant" if speaker == "user" else "user"
    return fitted


def _merged(turns: Sequence[Turn]) -> Turn:
    text = "\n\n".join(turn.text for turn in turns if turn.text)
    thinking = "\n\n".join(turn.thinking for turn in turns if turn.thinking)
    return Turn(turns[0].role, text, _calls_of(turns), thinking=thinking)


def _calls_of(turns: Iterable[Turn]) -> Sequence[Call]:
    return tuple(call for turn in turns for call in turn.calls)
