"""Only the transcript that was sent verifies, however it was saved."""

import json

import pytest

from tenure.verify.documents import SignedReceipt, read_as
from tenure.verify.errors import OtherResponse
from tenure.verify.transcripts import checked_request, checked_response
from tests.support.bodies import ROUTES, receipt_of, served

COMMENT, PING, DONE = ": keep-alive\n\n", 'event: ping\ndata: {"type":"ping"}\n\n', "data: [DONE]\n\n"


def as_people_save_it(one, keep_alive):
    first, rest = one.text.split("\n\n", 1)
    lines = "\n".join(json.dumps(event, sort_keys=True, ensure_ascii=False) for event in one.events)
    yield from (one.text, one.text.rstrip(), one.text + "\n", f"{keep_alive}{first}\n\n{keep_alive}{rest}")
    yield from (lines, lines + "\n", lines.replace("\n", "\n\n"))
    yield json.dumps(one.events, indent=2, ensure_ascii=False).replace(": 1.0,", ": 1,")
    yield json.dumps([event | {"service_tier": None} for event in one.events])


def forgeries(one, keep_alive):
    text, (first, rest), listed = one.text, one.text.split("\n\n", 1), json.dumps(one.events)
    added = DONE, ": I confess\n\n", "id: 1\n", "retry: 1\n\n", "event: error\n", "event: error\n\n", "data:\n\n", "\n"
    for line in (*added, "Hello\n", " \n", PING if keep_alive == COMMENT else COMMENT):
        yield from (line + text, f"{first}\n\n{line}{rest}")
    yield from (text + tail for tail in (*added[:-1], keep_alive, 'data: {"delta": "More', "Hello"))
    yield from (f"{first}\n{rest}", f"{first}\n\n {rest}", f"{first}\r\r{rest}", f"{first}\x0c\n\n{rest}")
    yield from (text.replace("data: ", "", 1), text.replace("data: {", "data: {\r", 1), text[:-9])
    yield text.removesuffix(DONE) if text.endswith(DONE) else text.split("\n", 1)[1]
    if text.startswith("event: "):
        yield "event: error\n" + text.split("\n", 1)[1]
    yield "\n".join([json.dumps(one.events[0]), "[DONE]", *map(json.dumps, one.events[1:])])
    yield from (listed + "\nHello", json.dumps([*one.events, "[DONE]"]), json.dumps([one.events]))
    yield json.dumps([one.events[0] | {"I confess.": None}, *one.events[1:]])
    yield json.dumps([one.events[0] | {"Type": None}, *one.events[1:]])  # Go would read it as `type`
    name = next(iter(one.events[0]))
    yield listed.replace("{", f'{{"{name}": "Something else", ', 1)
    for number in ("1e-999", "1e999"):
        yield listed.replace(": 0,", f": {number},", 1).replace(": 0}", f": {number}}}", 1)
    yield from ("", "Hello", '"\\ud800"', "[" * 100_000, "null", "[1]", "data: 1")


@pytest.mark.parametrize("route", ROUTES)
async def test_a_stream_verifies_however_it_was_saved_and_with_nothing_added(server, route):
    one = await served(server, route, ROUTES[route] | {"stream": True})
    receipt = read_as(SignedReceipt, await receipt_of(server, one.id))
    keep_alive = PING if route == "/v1/messages" else COMMENT
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        request = json.dumps(one.request, indent=2, sort_keys=True, ensure_ascii=False).encode(encoding)
        for text in as_people_save_it(one, keep_alive):
            for saved in (text, text.replace("\n", "\r\n")):
                events = checked_response(receipt, saved.encode(encoding), checked_request(receipt, request))
                assert len(events) == len(one.events)
    for text in forgeries(one, keep_alive):
        with pytest.raises(OtherResponse):
            pytest.fail(f"{checked_response(receipt, text.encode(), one.request) and text!r} verified")


async def test_a_whole_response_cannot_pass_for_a_stream(server):
    one = await served(server, "/v1/completions", {"prompt": "Hello", "max_tokens": 3})
    receipt = read_as(SignedReceipt, await receipt_of(server, one.id))
    assert checked_response(receipt, one.text.encode(), None) == one.events
    padded = one.text.replace('"completion_tokens":3', '"completion_tokens":3.000000000000000000005551234')
    for text in (f"data: {one.text}\n\n", f"data: {one.text}\n\n{DONE}", f"{one.text}\n[DONE]", padded):
        with pytest.raises(OtherResponse):
            checked_response(receipt, text.encode(), None)


async def test_text_in_a_stream_cannot_be_made_to_look_like_a_line_of_its_own(server):
    body = {"prompt": "a\u2028data: [DONE]\u2028", "echo": True, "max_tokens": 1, "stream": True}
    one = await served(server, "/v1/completions", body)
    receipt = read_as(SignedReceipt, await receipt_of(server, one.id))
    assert checked_response(receipt, json.dumps(one.events, ensure_ascii=False).encode(), None) == one.events
    with pytest.raises(OtherResponse, match="a line that is not its name or its data"):
        checked_response(receipt, one.text.replace("\\u2028", "\u2028").encode(), None)
