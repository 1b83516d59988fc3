"""Leads a model that has both tools and a response schema to give its answer in the end.

What is added to a conversation depends only on the turns before it, so each prompt begins with the last one, and the
prefix cache still hits.
"""

import itertools
from collections.abc import Sequence

from tenure.gateway.chat.conversation import Conversation, Turn
from tenure.gateway.chat.formats.description import ChatFormat, dumps

# A model that was not trained for tools takes its last call as an example to copy, unless it is told otherwise.
_REMINDER = Turn("user", "Now give your answer as a JSON object.")


def with_schema_shown(conversation: Conversation, form: ChatFormat) -> Conversation:
    if conversation.schema is None or not (conversation.tools or conversation.unlisted):
        return conversation
    text = (
        f"When you need no more function calls, answer with JSON that fits this schema:\n{dumps(conversation.schema)}"
    )
    turns = list[Turn]()
    for role, run in itertools.groupby(conversation.turns, key=lambda turn: turn.role):
        turns += run
        if role == "tool" and not form.knows_tools:
            turns.append(_REMINDER)
    if turns and turns[0].role == "system":
        text = f"{turns.pop(0).text}\n\n{text}"
    return conversation._replace(turns=[Turn("system", text), *turns])


def must_answer(conversation: Conversation, form: ChatFormat) -> bool:
    """Whether a model that was not trained for tools has just repeated a call and got the same result again."""
    if form.knows_tools or conversation.schema is None or conversation.use != "auto":
        return False
    turns = conversation.turns
    starts = [index for index, turn in enumerate(turns) if turn.calls][-2:]
    if len(starts) < 2 or turns[-1].role != "tool":
        return False
    return _without_ids(turns[starts[0] : starts[1]]) == _without_ids(turns[starts[1] :])


def _without_ids(turns: Sequence[Turn]) -> list[object]:
    return [(turn.role, turn.text, [(call.name, call.arguments) for call in turn.calls]) for turn in turns]
