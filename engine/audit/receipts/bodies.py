"""Reads a request and a response as a client saved them, and checks them against a receipt."""

import json
from dataclasses import dataclass
from typing import Any

from tenure.engine.audit.receipts.canonical import PING, LinesDigest, canonical_event, canonical_request
from tenure.engine.audit.receipts.documents import Receipt
from tenure.engine.audit.records.signing import without_repeats

UNBOUND = "It binds no request and no response, so neither can be checked against it."
_OTHER_FIELDS = b"event:", b"id:", b"retry:", b":"  # of a server-sent event


class OtherBody(Exception):
    """A body is not the one that the receipt binds. The message is a sentence that says why."""


class OtherRequest(OtherBody):
    pass


class OtherResponse(OtherBody):
    pass


@dataclass(frozen=True)
class SavedResponse:
    events: list[Any]  # a response that was not streamed counts as one event
    is_torn: bool = False  # the file ends in the middle of a further event


def checked_request(receipt: Receipt, saved: bytes) -> dict[str, Any]:
    _require_binding(receipt, OtherRequest)
    try:
        body: dict[str, Any] = _parsed(saved)
        digest = _digest(receipt, [canonical_request(body)])
    except (ValueError, RecursionError) as error:
        raise OtherRequest(f"The request's file cannot be read as JSON: {error}.") from error
    if digest != receipt.request_digest:
        raise OtherRequest(f"This is not the request that {receipt.request_id} answered.")
    return body


def checked_response(receipt: Receipt, saved: bytes, request: dict[str, Any] | None) -> SavedResponse:
    """The start of a stream is accepted only if the server knows that it was cut, and only with its request."""
    _require_binding(receipt, OtherResponse)
    name, sent, prefixes = receipt.request_id, receipt.events, receipt.prefix_digests
    if not receipt.response_digest:
        raise OtherResponse(f"No output was sent for {name}, whose outcome was `{receipt.outcome}`.")
    try:
        response = parse_events(saved)
        lines = list(map(canonical_event, response.events))
    except (ValueError, RecursionError) as error:
        raise OtherResponse(f"The response's file cannot be read as JSON or as a stream: {error}.") from error

    if _digest(receipt, lines) == receipt.response_digest and (prefixes or not response.is_torn):
        return response
    if 0 < len(lines) < len(prefixes):
        if request is None:
            raise OtherResponse("The stream was cut, and a part of it can be checked only together with its request.")
        if _digest(receipt, [canonical_request(request), *lines]) == prefixes[len(lines) - 1]:
            return response
    counts = f" It has {len(lines)} whole events, and {sent} were sent." if sent and sent != len(lines) else ""
    raise OtherResponse(f"This is not the response that was sent for {name}.{counts}")


def _require_binding(receipt: Receipt, problem: type[OtherBody]) -> None:
    if not receipt.salt:
        raise problem(UNBOUND)


def _digest(receipt: Receipt, lines: list[bytes]) -> str:
    return LinesDigest(bytes.fromhex(receipt.salt or ""), lines).value().hex()


def _parsed(saved: bytes) -> Any:
    return json.loads(saved, object_pairs_hook=without_repeats)


def parse_events(saved: bytes) -> SavedResponse:
    """Takes one JSON document, a JSON list of events, server-sent events, or one event on each line.

    Keep-alives are left out.
    """
    try:
        whole = _parsed(saved)
    except ValueError:
        response = _saved_stream(saved.decode(json.detect_encoding(saved), "surrogateescape"))
    else:
        response = SavedResponse(whole if isinstance(whole, list) else [whole])
    return SavedResponse([event for event in response.events if event != PING], response.is_torn)


def _saved_stream(text: str) -> SavedResponse:
    lines = [line.strip() for line in text.encode(errors="surrogateescape").splitlines()]
    data = [line.removeprefix(b"data:").strip() for line in lines if line and not line.startswith(_OTHER_FIELDS)]
    events = []
    for number, line in enumerate(data, 1):
        try:
            events += [] if line == b"[DONE]" else [_parsed(line)]
        except ValueError as error:
            if number == len(data) and events:
                return SavedResponse(events, is_torn=True)
            raise ValueError(f"its event {number} is not JSON") from error
    return SavedResponse(events)
