"""How each API writes a stream: its events, its end, its keep-alives and its errors. A frame is an event as written."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pydantic_core import to_json

from tenure.gateway.chat.conversation import Json
from tenure.gateway.errors import ApiError
from tenure.verify.transcripts import COMMENT, DONE, PING

_COMMENT = f"{COMMENT}\n\n".encode()
_DONE = f"data: {DONE}\n\n".encode()


class Framing(NamedTuple):
    names_events: bool  # whether an `event` line gives each event's type
    keep_alive: bytes
    end: bytes  # what follows the last event of a stream that did not fail
    error_event: Callable[[ApiError, int], Json]  # it is also given the number of events that came before

    def frames(self, events: Sequence[Json]) -> bytes:
        frames = [b"data: %b\n\n" % to_json(event, ensure_ascii=True) for event in events]
        if self.names_events:
            frames = [f"event: {event['type']}\n".encode() + frame for event, frame in zip(events, frames, strict=True)]
        return b"".join(frames)


def _responses_error(error: ApiError, number: int) -> Json:
    """Gives the error twice: at the top level, as the API defines it, and under `error`, so that the SDK raises."""
    return {**error.body()["error"], **error.body(), "type": "error", "sequence_number": number}


CHUNKS = Framing(names_events=False, keep_alive=_COMMENT, end=_DONE, error_event=lambda e, _: e.body())
RESPONSE_EVENTS = Framing(names_events=True, keep_alive=_COMMENT, end=b"", error_event=_responses_error)
MESSAGE_EVENTS = Framing(
    names_events=True,
    keep_alive=b"event: ping\ndata: %b\n\n" % to_json(PING),
    end=b"",
    error_event=lambda error, _: error.anthropic_body(),
)
