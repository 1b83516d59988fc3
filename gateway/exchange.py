"""One authenticated request for generation, whatever protocol it came by.

Routes can reach the engine only through here, so none can skip admission, the delivery check or
the log.
"""

import logging
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from types import TracebackType
from typing import NamedTuple, Self

from tenure.engine.api import (
    Events,
    Failure,
    FinishReason,
    Output,
    Overloaded,
    Progress,
    Rejected,
    Sample,
    Sampling,
    Submission,
)
from tenure.engine.audit.clock import now_ms
from tenure.engine.audit.facts import DeliveryFact, Holder, Outcome, OutcomeFact, RequestFact, note
from tenure.engine.audit.writer import LogUnavailable
from tenure.engine.guards import GuardTripped
from tenure.engine.messages import tripped
from tenure.gateway.controls import Caller
from tenure.gateway.errors import ApiError, unavailable
from tenure.gateway.service import Service, log_unavailable, model_disabled
from tenure.gateway.text.transcript import Transcript
from tenure.gateway.tracing import RequestTrace

log = logging.getLogger(__name__)


class Generation(NamedTuple):
    prompt: Sequence[int]
    max_tokens: int | None
    sampling: Sampling
    stops: Sequence[str] = ()
    user: str | None = None
    cache_salt: str | None = ""  # None bypasses the prefix cache


class Piece(NamedTuple):
    """Output that is cleared to be sent."""

    text: str
    samples: list[tuple[int, Sample]]  # each with the offset of its text in the whole output
    finish: FinishReason | None


class Exchange:
    """A context manager. However it ends, the request's pages are released and its outcome is logged."""

    def __init__(self, service: Service, caller: Caller, operation: str, headers: Mapping[str, str]) -> None:
        self.id = f"req_{secrets.token_hex(16)}"  # random, because a counter would show others' traffic
        self.started = now_ms()
        self.prompt_tokens: int | None = None
        self.cached_tokens = 0
        self.generated_tokens = 0
        self._service = service
        self._caller = caller
        self._holder = Holder(service.log.mint_id(), 0, 0)
        self._trace = RequestTrace(service.tracer, headers, operation, service.model, self.id, caller.tenant)
        self._generation: Generation | None = None
        self._events: Events | None = None
        self._recorded = self._refused = False
        self._producers: dict[Holder, bool] = {}  # and whether the log says that their delivery began
        self._evidence = 0
        self._delivered_tokens = 0

    @property
    def key(self) -> int:
        """The request's name inside the engine and the log."""
        return self._holder.request

    def __enter__(self) -> Self:
        self._service.in_flight += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        service, key = self._service, self.key
        service.in_flight -= 1
        service.engine.cancel(key)
        outcome, code = _outcome(error)
        if self._refused or not (self._recorded or service.log.accepting):
            service.refusals.count(self._caller.tenant, code or outcome.value)
        else:
            self._record_request()
            service.log.append(OutcomeFact(key, outcome.value, code, self.generated_tokens, self._delivered_tokens))
        self._trace.end(outcome.value, code, self.prompt_tokens or 0, self.generated_tokens)

    def check_open(self) -> None:
        if refusal := self._service.refusal():
            raise refusal

    async def admit(self, generation: Generation) -> None:
        self.check_open()
        self._generation, self.prompt_tokens = generation, len(generation.prompt)
        prompt, max_tokens, sampling, *_ = generation
        salt = None if self._caller.tenant in self._service.controls.uncached else generation.cache_salt
        try:
            self._events = self._service.engine.submit(
                Submission(self.key, self._caller.tenant, tuple(prompt), max_tokens, sampling, salt)
            )
        except Rejected as error:
            raise ApiError(400, error.code, str(error)) from error
        except Overloaded as error:
            self._refused = True
            raise unavailable("overloaded", str(error)) from error

        # The engine is already at work. Waiting here gives a 503, not a silence, if the log has just failed.
        self._record_request()
        try:
            await self._service.log.durable_or_fail(self._service.log.last_seq)
        except LogUnavailable as error:
            raise log_unavailable() from error

    async def stream(self) -> AsyncGenerator[Piece, None]:
        async for piece in self._pieces():
            await self._clear_to_send()
            yield piece

    async def whole(self) -> Piece:
        pieces = [piece async for piece in self._pieces()]
        await self._clear_to_send()
        samples = [sample for piece in pieces for sample in piece.samples]
        return Piece("".join(piece.text for piece in pieces), samples, pieces[-1].finish)

    async def _pieces(self) -> AsyncIterator[Piece]:
        if self._events is None or self._generation is None:
            yield Piece("", [], "length")
            return
        vocabulary, transcript = self._service.vocabulary, Transcript(self._generation.stops)
        finish: FinishReason | None = None
        while not finish:
            output = await self._next_output(self._events)
            token, offset = output.sample.token, transcript.length
            silent = output.finish == "stop" or vocabulary.is_control(token)
            text = transcript.add(b"" if silent else vocabulary.spelling(token), last=bool(output.finish))
            finish = "stop" if transcript.stopped else output.finish
            if finish:
                self._service.engine.cancel(self.key)
            yield Piece(text, [(offset, output.sample)], finish)

    async def _next_output(self, events: Events) -> Output:
        while isinstance(event := await events.get(), Progress):
            self._trace.enter(event)
            self._holder = self._holder._replace(attempt=event.holder.attempt)
            if event.holder.attempt == 0:  # a later one finds what the first left behind
                self.cached_tokens += event.cached_tokens
        if isinstance(event, Failure):
            raise self._failed(event)
        try:
            self._service.delivery.check(event, self._caller.tenant, self._holder, self.generated_tokens)
        except GuardTripped as error:
            raise self._failed(tripped(self._holder, error)) from error
        self.generated_tokens += 1
        self._producers.setdefault(event.holder, False)
        self._evidence = max(self._evidence, event.evidence)
        return event

    async def _clear_to_send(self) -> None:
        """A3: nothing leaves until all that is needed to judge it, and the fact that it is leaving, are durable."""
        for producer, logged in self._producers.items():
            if not logged:
                self._evidence = self._service.log.append(DeliveryFact(self.key, *producer))
                self._producers[producer] = True
        await self._service.log.durable(self._evidence)
        if self._service.controls.disabled_because:  # the engine may have finished long before a slow client has
            raise model_disabled()
        self._delivered_tokens = self.generated_tokens

    def _failed(self, failure: Failure) -> ApiError:
        """The detail goes to the operator. The client is told nothing about pages or other requests."""
        if failure.code == "model_disabled":
            return model_disabled()
        if failure.code == "shutting_down":
            return unavailable(failure.code, "The server shut down before this request was finished.")
        kind = "guard_tripped" if failure.guard else "request_failed"
        self._service.log.append(note(kind, request=self.key, guard=failure.guard, detail=failure.detail))
        log.error("Request %s failed (%s): %s", self.id, failure.guard or failure.code, failure.detail)
        if failure.guard:
            self._service.guard_trips[failure.guard] += 1
            return ApiError(500, failure.code, "An isolation check stopped this request. It is safe to send it again.")
        return ApiError(500, failure.code, f"This request failed: {failure.detail}.")

    def _record_request(self) -> None:
        if self._recorded:
            return
        self._recorded = True
        service, (key_id, tenant) = self._service, self._caller
        user = self._generation and self._generation.user
        service.log.append(
            RequestFact(
                self.key,
                self.id,
                self.started,
                tenant,
                key_id,
                service.digests.user(tenant, user) if user else None,
                self._trace.trace_id,
                service.model,
                self.prompt_tokens,
            )
        )


def _outcome(error: BaseException | None) -> tuple[Outcome, str | None]:
    if error is None:
        return Outcome.COMPLETED, None
    if isinstance(error, ApiError):
        return Outcome.REJECTED if error.status < 500 else Outcome.FAILED, error.code
    if isinstance(error, ConnectionError) or not isinstance(error, Exception):
        return Outcome.CANCELLED, None
    return Outcome.FAILED, "internal_error"
