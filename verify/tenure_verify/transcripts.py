"""Checks a request and a response, as a client saved them, against a receipt.

A digest covers a response's events alone. So whatever else a file holds must be just what the server sends around
them, or a forger could use it to make the file read differently.
"""

import functools
import json
import math
import re
from typing import Any, NamedTuple

from .canonical import LinesDigest, canonical_event, canonical_request
from .documents import SignedReceipt
from .errors import OtherRequest, OtherResponse
from .files import saved_text, without_repeats

PING = {"type": "ping"}  # the keep-alive of /v1/messages
COMMENT = ": keep-alive"  # the keep-alive of the other routes
DONE = "[DONE]"

_UNBOUND = "It binds no request and no response, so neither can be checked against it."
_MESSAGES = "/v1/messages"
_NAMING_ROUTES = _MESSAGES, "/v1/responses"  # these name each event in an `event` line, and send no [DONE]
_FRAME = re.compile(r"(?:event: ?(.*)\n)?data: ?([^\n\x85\u2028\u2029]*)")  # some readers end a line at each of those
_FIELD_NAME = re.compile(r"[a-z0-9_]{1,40}")
_USERS_OWN = {"input", "metadata", "schema", "tools"}  # under these keys, a response repeats the user's own names
_DIGITS = 17  # no more are needed to write any number that the server sends


class Transcript(NamedTuple):
    events: list[Any]  # without keep-alives. A response that was not streamed counts as one event.
    is_done: bool = False  # it ends with [DONE]
    is_framed: bool = False  # it was saved as it arrived
    is_waiting: bool = False  # it ends with a keep-alive


def checked_request(receipt: SignedReceipt, saved: bytes) -> dict[str, Any]:
    if not receipt.salt:
        raise OtherRequest(_UNBOUND)
    try:
        body: dict[str, Any] = json.loads(saved_text(saved), object_pairs_hook=without_repeats)
        digest = _digest(receipt, [canonical_request(body)])
    except (ValueError, RecursionError) as error:
        raise OtherRequest(f"The request's file cannot be read as JSON: {error}.") from error
    if digest != receipt.request_digest:
        raise OtherRequest(f"This is not the request that {receipt.request_id} answered.")
    return body


def checked_response(receipt: SignedReceipt, saved: bytes, request: dict[str, Any] | None) -> list[Any]:
    """Returns its events. The start of a stream counts only if the server knows that it was cut."""
    name, sent, prefixes = receipt.request_id, receipt.events, receipt.prefix_digests
    if not receipt.salt:
        raise OtherResponse(_UNBOUND)
    if not receipt.response_digest:
        raise OtherResponse(f"No output was sent for {name}, whose outcome was `{receipt.outcome}`.")
    other = f"This is not the response that was sent for {name}"
    try:
        transcript = read_transcript(saved, receipt.route, is_streamed=sent is not None)
        lines = list(map(canonical_event, transcript.events))
        _require_plain_nulls(transcript.events)
    except (ValueError, RecursionError) as error:
        raise OtherResponse(f"{other}: {error}.") from error

    if 0 < len(lines) < len(prefixes):
        if request is None:
            raise OtherResponse("The stream was cut, and a part of it can be checked only together with its request.")
        is_bound = _digest(receipt, [canonical_request(request), *lines]) == prefixes[len(lines) - 1]
    else:
        is_bound = _digest(receipt, lines) == receipt.response_digest
    if not is_bound:
        counts = f" It has {len(lines)} whole events, and {sent} were sent." if sent and sent != len(lines) else ""
        raise OtherResponse(f"{other}.{counts}")

    was_done = not prefixes and receipt.route not in _NAMING_ROUTES
    if transcript.is_done and not was_done:
        raise OtherResponse(f"{other}: it ends with {DONE}, which the server did not send.")
    if transcript.is_framed and was_done and not transcript.is_done:
        raise OtherResponse(f"{other}: it lacks its last line, `data: {DONE}`.")
    if transcript.is_waiting and not prefixes:
        raise OtherResponse(f"{other}: it has a keep-alive after its end.")
    return transcript.events


def read_transcript(saved: bytes, route: str | None, *, is_streamed: bool) -> Transcript:
    """A stream may be saved as it arrived, as a JSON list, or with one event on each line. Raises ValueError."""
    text = saved_text(saved).rstrip("\n")
    if "\r" in text:
        raise ValueError("it has a carriage return within a line")
    if not is_streamed:
        return Transcript(whole if isinstance(whole := _parsed(text), list) else [whole])

    is_framed, is_done = text.startswith(("data:", "event:", ":")), False
    if text.lstrip().startswith("["):
        events = _parsed(text)
    else:
        parts = text.split("\n\n") if is_framed else [line for line in text.split("\n") if line.strip(" \t")]
        if is_done := bool(parts) and parts[-1] in ((f"data: {DONE}", f"data:{DONE}") if is_framed else (DONE,)):
            parts.pop()
        events = []
        for number, part in enumerate(parts, 1):
            try:
                events.append(_unframed(part, route) if is_framed else _parsed(part))
            except ValueError as error:
                advice = ". If the stream broke off there, remove that event" if number == len(parts) else ""
                raise ValueError(f"its event {number} is not as the server writes one ({error}){advice}") from error

    keep_alive = PING if route == _MESSAGES else _unframed(COMMENT, route)
    is_waiting = events[-1:] == [keep_alive] and not is_done
    return Transcript([event for event in events if event != keep_alive], is_done, is_framed, is_waiting)


def _unframed(frame: str, route: str | None) -> Any:
    """The event in one frame of a stream of server-sent events."""
    if frame == COMMENT and route != _MESSAGES:
        return ...  # which no JSON can stand for
    if not (lines := _FRAME.fullmatch(frame)):
        raise ValueError("it has a line that is not its name or its data")
    if not isinstance(event := _parsed(lines[2]), dict):
        raise ValueError("it is not a JSON object")
    if lines[1] != (event.get("type") if route in _NAMING_ROUTES else None):
        raise ValueError("its `event` line is missing or false")
    return event


def _number(text: str) -> float:
    """Refuses a spelling that says more than the number for which it is taken."""
    value, digits = float(text), re.sub(r"[eE].*|\D", "", text).strip("0")
    if len(digits) > _DIGITS or math.isinf(value) or (digits and not value):
        raise ValueError(f"the number {text[:40]} has been altered")
    return value


_parsed = functools.partial(json.loads, object_pairs_hook=without_repeats, parse_float=_number)


def _require_plain_nulls(value: Any) -> None:
    """No digest covers a null member, since SDKs add some. So its name must not be able to say anything."""
    for name, member in value.items() if isinstance(value, dict) else enumerate(value):
        if member is None and isinstance(name, str) and not _FIELD_NAME.fullmatch(name):
            raise ValueError(f"it has the null member {name[:40]!r}, which no SDK adds")
        if isinstance(member, dict | list) and name not in _USERS_OWN:
            _require_plain_nulls(member)


def _digest(receipt: SignedReceipt, lines: list[bytes]) -> str:
    return LinesDigest(bytes.fromhex(receipt.salt or ""), lines).value().hex()
