"""`answer` takes every request for a model from its route to the engine, and writes the response.

Each API supplies only a `Route`, whose function translates the request's body into a `Generation` and an `ApiReply`.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

from aiohttp import web
from pydantic_core import to_json

from tenure.engine.api import Task
from tenure.engine.audit.receipts.binder import Binder
from tenure.gateway.errors import as_api_error
from tenure.gateway.generation.choice import Delta
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.request import Generation
from tenure.gateway.generation.service import SERVICE
from tenure.gateway.http.auth import CALLER
from tenure.gateway.http.body import read_json, validated
from tenure.gateway.http.response_writer import REQUEST_ID, ResponseWriter, large_json
from tenure.gateway.protocols.fields import ModelRequest
from tenure.gateway.protocols.framing import Framing
from tenure.verify.canonical import canonical_event

Json = dict[str, Any]
_Rendered = tuple[bytes, list[bytes]]  # the bytes to send, and the canonical form of each event in them

KEEP_ALIVE_SECONDS = 8  # streams promise 10 s, and the rest is a margin for a busy event loop
# Output with more tokens than this is rendered on a thread. Log-probability alternatives and echoed prompts count too.
_INLINE_TOKENS = 500


class WholeReply(Protocol):
    """Renders one request's output in one API's format."""

    def whole(self, deltas: Sequence[Delta]) -> Json | bytes:
        """Returns the body of a response that is not streamed, or its canonical form. Each delta is a whole choice."""


class ApiReply(WholeReply, Protocol):
    """The reply of a route that can also stream."""

    def events(self, delta: Delta, *, last: bool) -> list[Json]: ...


class Route(NamedTuple):
    path: str
    operation: str  # its name in OpenTelemetry's conventions
    wire: type[ModelRequest]
    translate: Callable[[Exchange, Any], Awaitable[tuple[Generation, WholeReply]]]
    framing: Framing
    task: Task = "generate"


class Recipient(Protocol):
    async def send_whole(self, document: bytes) -> None: ...

    async def send_event(self, frames: bytes, *, last: bool) -> None: ...


class Recording:
    """A recipient that keeps what a client would have received."""

    def __init__(self) -> None:
        self.data = b""

    async def send_whole(self, document: bytes) -> None:
        self.data = document

    async def send_event(self, frames: bytes, *, last: bool) -> None:
        self.data += frames


async def answer(request: web.Request, route: Route) -> web.StreamResponse:
    service = request.app[SERVICE]
    writer = ResponseWriter(request, service.client_seconds)
    exchange = Exchange(service, request[CALLER], route.operation, request.headers)
    try:
        with exchange:
            request[REQUEST_ID] = exchange.id
            exchange.open()
            response = await read_json(request, partial(Answer, route))
            if response.is_streamed:
                writer.keep_alive(route.framing.keep_alive, KEEP_ALIVE_SECONDS)
            await response.send(exchange, writer)
    except ConnectionError:
        pass  # the client has gone
    except Exception as error:
        if not writer.response.prepared:
            writer.stop_keeping_alive()  # the error is known in time to have its own status
        if exchange.is_admitted:  # a client that has been told how its request ended must not find it logged as lost
            await service.audit.log.settled()
        if not writer.response.prepared:
            raise
        with suppress(ConnectionError):  # without an error frame, the client would take the stream's end for success
            await writer.send_event(response.error_frame(error), last=True)
    finally:
        writer.stop_keeping_alive()
    return writer.response


class Answer:
    """One response, from its request's parsed body to the bytes that are sent. It knows nothing of sockets."""

    def __init__(self, route: Route, document: Json, salt: bytes | None = None) -> None:
        self._route = route
        self._body = validated(document, route.wire)
        self.is_streamed = self._body.is_streamed
        self.binder = Binder(route.path, document, salt, streamed=self.is_streamed)
        self._bound_error: Json | None = None  # set if a stream fails after its first output

    async def send(self, exchange: Exchange, recipient: Recipient) -> None:
        await exchange.choose_model(self._body.model, self._route.task)
        self._body = self._body.with_defaults(exchange.sampling_defaults)
        generation, reply = await self._route.translate(exchange, self._body)
        await exchange.admit(generation, self.binder)
        echoed = generation.echo * generation.choices * sum(map(len, generation.prompts))

        async def rendered(deltas: Sequence[Delta]) -> _Rendered:
            # A vector is hundreds of numbers, and a reranker's reply repeats documents of any size.
            is_small = self._route.task == "generate" and echoed + sum(delta.size for delta in deltas) <= _INLINE_TOKENS
            if self.is_streamed:
                render = partial(self._burst, cast(ApiReply, reply), deltas, not exchange.choices.unfinished)
            else:
                render = partial(_document, reply, deltas, is_small)
            return render() if is_small else await exchange.budget.run(render)

        if not self.is_streamed:
            await recipient.send_whole(await exchange.outlet.whole(rendered))
            return
        has_begun = False
        try:
            # Headers wait for the first token or keep-alive, so a request that fails sooner gets a real error status.
            async for frames in exchange.outlet.stream(rendered):
                if frames:
                    has_begun = True
                    await recipient.send_event(frames, last=not exchange.choices.unfinished)
        except Exception as error:
            if has_begun and not isinstance(error, ConnectionError):
                self._bound_error = self._error_event(error)
                self.binder.add([canonical_event(self._bound_error)])
            raise

    def error_frame(self, error: Exception) -> bytes:
        """The end of a stream that failed, to be sent once the exchange has ended.

        After nothing but keep-alives, it stands for the body of an error response, and like that it is not bound.
        """
        return self._route.framing.frames([self._bound_error or self._error_event(error)])

    def _error_event(self, error: Exception) -> Json:
        return self._route.framing.error_event(as_api_error(error), self.binder.events)

    def _burst(self, reply: ApiReply, burst: Sequence[Delta], last: bool) -> _Rendered:
        events = [event for delta in burst for event in reply.events(delta, last=last and delta is burst[-1])]
        frames = self._route.framing.frames(events)
        return frames + self._route.framing.end if last else frames, list(map(canonical_event, events))


def _document(reply: WholeReply, deltas: Sequence[Delta], is_small: bool) -> _Rendered:
    if isinstance(body := reply.whole(deltas), bytes):
        return body, [body]
    return to_json(body, ensure_ascii=True) if is_small else large_json(body), [canonical_event(body)]
