"""Compares a response's body with the one that a rerun gave."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, Literal

from tenure.gateway.errors import ApiError
from tenure.gateway.protocols.answering import Json
from tenure.gateway.protocols.framing import Framing
from tenure.verify.canonical import canonical_event

# These parts of a response are not computed by the model. They depend on chance, the prefix cache or timing.
_INCIDENTAL = {"id", "call_id", "item_id", "usage"}
# Under these, the keys are the model's or the client's own words, so one may be spelt like any of those.
_VERBATIM = {"input", "top_logprobs", "tools", "document"}


def without_error(events: list[Any], framing: Framing) -> list[Any]:
    """A stream that failed ends with an error. An event that holds anything more is kept, and so is compared."""
    form = framing.error_event(ApiError(500, "", ""), 0)
    is_error = events and isinstance(events[-1], dict) and "error" in events[-1] and events[-1].keys() <= form.keys()
    return events[:-1] if is_error else events


def matching(served: list[Any], again: list[Json], stopped: Collection[int]) -> Literal["whole", "start"] | None:
    """How much of the rerun's body the served one is, or None if it has something else.

    `stopped` are the choices that the rerun took further than they were served, and then stopped. Their last event
    says that they reached a limit, which is not so.
    """
    sent, expected = _by_choice(served), _by_choice(again)
    if any(events != expected[choice][: len(events)] for choice, events in sent.items()):
        return None
    if any(len(sent[choice]) >= len(expected[choice]) for choice in stopped):
        return None
    return "whole" if len(served) == len(again) else "start"


def _by_choice(events: list[Any]) -> defaultdict[int | None, list[bytes]]:
    """The choices of a stream may take turns in any order."""
    grouped = defaultdict(list)
    for event in events:
        grouped[_choice_of(event)].append(canonical_event(_computed(event)))
    return grouped


def _choice_of(event: Any) -> int | None:
    match event:
        case {"choices": [{"index": int(index)}, *_]}:
            return index
        case {"choices": _}:
            return None
    return 0  # the other APIs have only one choice


def _computed(value: Any) -> Any:
    if isinstance(value, dict):
        kept = ((name, member) for name, member in value.items() if name not in _INCIDENTAL)
        return {name: member if name in _VERBATIM else _computed(member) for name, member in kept}
    return list(map(_computed, value)) if isinstance(value, list) else value
