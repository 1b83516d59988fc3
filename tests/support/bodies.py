"""Requests on every route, with their bodies as a client would keep them."""

import json
from dataclasses import dataclass

from tests.support.servers import HELLO

WEATHER = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F", None]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["unit", "days"],
}
ROUTES = {
    "/v1/completions": {"prompt": ["Once upon", "Once upon"], "n": 2, "logprobs": 2, "echo": True, "max_tokens": 6},
    "/v1/chat/completions": {"messages": HELLO, "n": 2, "max_tokens": 6, "stream_options": {"include_usage": True}},
    "/v1/responses": {"input": "Grüße 🌍", "max_output_tokens": 6, "temperature": 1.0},
    "/v1/messages": {"messages": HELLO, "max_tokens": 6, "seed": 2**64 - 1},
}


@dataclass
class Served:
    id: str
    request: dict
    text: str
    key: str | None = None  # its tenant's, unless that is the server's first

    @property
    def events(self):
        lines = [line[6:] for line in self.text.splitlines() if line.startswith("data: {")] or [self.text]
        return list(map(json.loads, lines))

    def save(self, folder):
        """Returns the flags that name the two files."""
        (folder / "request.json").write_text(json.dumps(self.request, sort_keys=True, indent=1))
        (folder / "response.txt").write_text(self.text)
        return "--request", folder / "request.json", "--response", folder / "response.txt"


async def served(server, route, body, key=None):
    reply = await server.call("POST", route, key=key, json=body)
    assert reply.status == 200, reply.text
    return Served(reply.request_id, body, reply.text, key)


async def cut_stream(server, route, body, events):
    """Reads so many events of a stream that would go on for long, and hangs up."""
    body, text = body | {"stream": True, "ignore_eos": True}, ""
    async with server.open("POST", route, json=body) as response:
        while text.count("\n\n") < events:
            text += (await response.content.readline()).decode()
        response.close()
    await server.settle()
    request_id = response.headers["x-request-id"]
    assert server.outcome(request_id)[0] == "cancelled"
    return Served(request_id, body, text)


async def receipt_of(server, request_id, key=None):
    return (await server.call("GET", f"/v1/receipts/{request_id}", key=key)).json
