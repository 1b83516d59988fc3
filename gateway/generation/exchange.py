"""The life of one authenticated request for generation, whichever API it arrived through.

Routes can reach the engine only through an `Exchange`, so no route can skip limits, admission, the delivery gate or
the audit log.
"""

import asyncio
import dataclasses
import itertools
import json
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from types import TracebackType
from typing import NamedTuple, Self

from tenure.engine.api import Event, Failure, Output, Overloaded, Progress, Rejected, Sampling, Submission, TenantPolicy
from tenure.engine.audit.errors import LogUnavailable
from tenure.engine.audit.log.running_usage import UsedSoFar
from tenure.engine.audit.receipts.bindings import SamplingDefaults, sealed
from tenure.engine.audit.records.facts import Outcome, OutcomeFact, RequestFact
from tenure.engine.guards import GuardTripped
from tenure.gateway.chat.conversation import Conversation
from tenure.gateway.chat.prompting import Prepared
from tenure.gateway.errors import ApiError, suspended, too_many, unavailable
from tenure.gateway.generation.binder import Binder
from tenure.gateway.generation.choice import Choice, Delta, joined
from tenure.gateway.generation.delivery import DeliveryGate
from tenure.gateway.generation.failures import outcome_of, reported
from tenure.gateway.generation.outlet import Outlet, Render, T
from tenure.gateway.generation.request import FirstRun, Generation
from tenure.gateway.generation.service import Service, log_unavailable, model_disabled
from tenure.gateway.telemetry.observer import Observer
from tenure.gateway.tenancy.controls import Caller
from tenure.gateway.tenancy.meter import Lease
from tenure.gateway.tenancy.usage import Usage
from tenure.gateway.tenancy.user_caches import UserCaches

_BURST = 64  # the most deltas that are sent together
_SEED_BITS = 52  # so that a minted seed is exact in a receipt that JavaScript has read


class _Ending(NamedTuple):
    outcome: Outcome
    code: str | None
    usage: Usage


class Exchange:
    """A context manager for one request. On exit, it has released the request's pages and logged its outcome.

    Call `open`, `choose_model` and `admit` in that order, and then read the output from `stream` or `whole`, or
    from their `rendered_` forms.
    """

    def __init__(
        self,
        service: Service,
        caller: Caller,
        operation: str,
        headers: Mapping[str, str],
        first_run: FirstRun | None = None,
    ) -> None:
        self.model = service.model(None, caller.tenant)  # until `choose_model`, it counts as one for the default model
        self.id = f"req_{secrets.token_hex(16)}"  # random, because a counter would reveal other tenants' traffic
        self.key = service.log.mint_id()  # the integer that identifies this request in the engine and the log
        self.tenant = caller.tenant
        self.started = first_run.started if first_run else service.meter.clock()
        self.unfinished = 0  # how many choices are still generating
        self.prompt_tokens: int | None = None
        self.generated_tokens = 0
        self.output_tokens = 0  # a prompt's scores count as output too
        self.budget = service.budgets.of(caller.tenant)
        self._service = service
        self._caller = caller
        self._identity = service.controls.identity(caller.tenant)
        label = service.label(caller.tenant)
        self._observer = Observer(service.tracer, service.metrics, label, headers, operation, self.id, caller.tenant)
        self._observer.name_model(self.model.name, self.model.label)
        self._gate = DeliveryGate[Delta](service.log, service.delivery, request=self.key, tenant=caller.tenant)
        self._outlet = Outlet(self._gate, service.log, service.tally, self._observer)
        self._lease = Lease(service.meter, caller.tenant, self.started)
        self._first_run = first_run
        self._seed = first_run.seed if first_run else secrets.randbits(_SEED_BITS)
        self._binder: Binder | None = None
        self._open_ended = self._begins_text = False
        self._user: str | None = None
        self._submissions: list[Submission] = []
        self._choices: list[Choice] = []
        # This queue has no limit, so that a slow client never keeps pages in use. The context window bounds its length.
        self._events = asyncio.Queue[Event]()
        self._due = False  # whether the engine has any output to compute for this request
        self._cut: set[int] = set()  # the sequences that were ended early because the tenant's limits ran out
        self._recorded = False
        self._ending: _Ending | None = None  # set once the outcome is in the log

    @property
    def is_admitted(self) -> bool:
        return self._binder is not None

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self._choices)

    @property
    def thinking_tokens(self) -> int:
        return sum(choice.thinking.tokens for choice in self._choices)

    @property
    def window(self) -> int:
        return self._first_run.window if self._first_run else self.model.engine.window

    @property
    def sampling_defaults(self) -> SamplingDefaults:
        return (self._first_run or self.model).sampling_defaults

    def __enter__(self) -> Self:
        self._service.in_flight += 1
        self._service.requests_taken += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        service, key = self._service, self.key
        service.in_flight -= 1
        service.pacer.leave(key)
        for sequence in range(len(self._choices)):
            self.model.engine.cancel(key, sequence)
        outcome, code = outcome_of(error)
        for_load = isinstance(error, ApiError) and (error.status == 429 or error.code == "overloaded")
        if not self._recorded and (for_load or not service.log.accepting):
            self._refuse(code or outcome.value)
            return
        if not self._recorded and (wait := self._lease.note_unadmitted()):
            self._refuse(code or outcome.value)
            if outcome is Outcome.REJECTED:
                raise too_many(f"Too many of your requests in a minute were invalid. So is this: {error}", wait)
            return

        outcome, code, usage = self._ending or self._log_outcome(outcome, code)
        self._lease.settle(usage if usage.requests else None)
        self._observer.ended(outcome.value, code, usage, [choice.finish for choice in self._choices if choice.finish])

    def open(self) -> None:
        """Checks what can be checked before the body is read: the server's state and the tenant's request limits."""
        if refusal := self._service.refusal(*self._service.models_of(self.tenant)):
            raise refusal
        self._lease.enter()

    def choose_model(self, name: str | None) -> None:
        self.model = self._service.model(name, self.tenant)
        self._observer.name_model(self.model.name, self.model.label)

    async def prepare(self, conversation: Conversation, sampling: Sampling) -> Prepared:
        """The template is given the logged time of the request, so that its prompt can be made again."""
        self._begins_text = not conversation.opening
        return await self.model.prepare(self.budget, conversation._replace(time=self.started), sampling)

    async def admit(self, generation: Generation, binder: Binder | None = None) -> None:
        """A client's request has a `binder`. Only such a request gets a binding in the log, or may be rechecked."""
        if refusal := self._service.refusal(self.model):
            raise refusal
        self.check_allowed()
        with self.budget.uninterrupted():
            self._submit(generation, may_recheck=binder is not None)
            if binder:
                binder.begin(generation, self.model)
                self._binder = binder

        # The engine has already started, so this wait does not delay it. If the log has just failed, the client gets a
        # 503 here instead of hanging.
        self._record_request()
        try:
            await self._service.log.durable_or_fail(self._service.log.last_seq)
        except LogUnavailable as error:
            raise log_unavailable() from error

    def _submit(self, generation: Generation, *, may_recheck: bool) -> None:
        service, tenant = self._service, self._caller.tenant
        policy = service.controls.policies.get(tenant) or TenantPolicy()
        salt = self._cache_salt(generation) if policy.cache_tokens != 0 else None
        prompts = [tuple(prompt) for prompt in generation.prompts]
        self._user, self.prompt_tokens = generation.user, sum(map(len, prompts))
        self._reserve(list(map(len, prompts)), generation)
        samplings = self._samplings(generation, may_speculate=policy.speculation)
        sequences = list(itertools.product(range(len(prompts)), range(generation.choices)))
        limits = self._first_run.max_tokens if self._first_run else [generation.max_tokens] * len(sequences)
        self._submissions = [
            Submission(self.key, tenant, prompts[number], limits[sequence], samplings[number], salt, sequence, choice)
            for sequence, (number, choice) in enumerate(sequences)
        ]
        self._choices = [
            Choice(submission, self.model.vocabulary, generation, self._begins_text) for submission in self._submissions
        ]
        on_recheck = service.rechecks.watch(self.model, self.key, self.id, len(sequences)) if may_recheck else None
        try:
            self._due = self.model.engine.submit(self._submissions, self._arrive, on_recheck)
        except Rejected as error:
            raise ApiError(400, error.code, str(error)) from error
        except Overloaded as error:
            raise unavailable("overloaded", str(error)) from error
        self._observer.admitted(generation.sampling, generation.max_tokens, generation.choices)

    def _cache_salt(self, generation: Generation) -> str | None:
        """Names the part of its tenant's prefix cache that the request may use. None keeps it out of the cache."""
        caches = self._service.controls.user_caches.get(self.tenant, UserCaches.DIVIDED)
        if generation.cache_salt is None or (caches is UserCaches.ISOLATED and not generation.user):
            return None
        # The pseudonym keeps a new tenant away from the cached pages of an erased one that had the same name.
        salt, pseudonym = self._identity
        if caches is UserCaches.SHARED:
            user = "everyone"
        else:
            user = self._service.digests.user(salt, generation.user) if generation.user else "nobody"
        return f"{pseudonym} {user} {generation.cache_salt}"

    def _samplings(self, generation: Generation, *, may_speculate: bool) -> list[Sampling]:
        """One for each prompt. A minted seed grows by one from prompt to prompt, so that equal prompts can differ."""
        sampling, count = generation.sampling, len(generation.prompts)
        self._seed = self._seed if sampling.seed is None else sampling.seed
        seeds = range(self._seed, self._seed + count) if sampling.seed is None else [self._seed] * count
        speculate = sampling.speculate and may_speculate
        return [dataclasses.replace(sampling, seed=seed, speculate=speculate) for seed in seeds]

    def stream(self) -> AsyncGenerator[list[Delta], None]:
        return self.rendered_stream(_unrendered)

    async def whole(self) -> list[Delta]:
        return await self.rendered_whole(_unrendered)

    async def rendered_stream(self, render: Render[T]) -> AsyncGenerator[T, None]:
        """Renders the choices' deltas as they arrive, several at a time if they arrive faster than they are sent."""
        pacer = self._service.pacer
        async for count in self._gather():
            if self.unfinished:
                yield await self._outlet.release(self, render)
                if count < _BURST and (seconds := pacer.gap(self.key)):
                    await asyncio.sleep(seconds)
        yield await self._outlet.release_last(self, render, lambda deltas: deltas or self._empty_choices())

    async def rendered_whole(self, render: Render[T]) -> T:
        """Waits for every choice to finish, and renders each one's whole output as a single delta."""
        async for _ in self._gather():
            pass
        return await self._outlet.release_last(self, render, self._whole_choices)

    def _whole_choices(self, deltas: list[Delta]) -> list[Delta]:
        of_choice: list[list[Delta]] = [[] for _ in self._choices]
        for delta in deltas or self._empty_choices():
            of_choice[delta.choice].append(delta)
        return list(map(joined, of_choice))

    def _empty_choices(self) -> list[Delta]:
        """The answer to a request that asks for no tokens."""
        return [Delta(number, "", [], "length") for number in range(len(self._choices))]

    async def _gather(self) -> AsyncIterator[int]:
        """Feeds the engine's events to the delivery gate. Whenever that holds deltas worth sending, yields how many."""
        self.unfinished, taken = len(self._choices) if self._due else 0, 0
        while self.unfinished:
            try:
                taken += self._take(await self._events.get())
            except ApiError:
                if taken:  # the output from before the failure is valid, so send it first
                    yield taken
                raise
            if taken and (self._events.empty() or not self.unfinished or taken == _BURST):
                yield taken
                taken = 0
                if self.unfinished and not self._events.empty():  # let other tasks run during this one's backlog
                    await asyncio.sleep(0)

    def _arrive(self, event: Event) -> None:
        """Queues an event from the engine.

        A request with no `max_tokens` reserves each token against the tenant's limits here, as soon as it is generated,
        so that a client cannot get past its limits by reading slowly.
        """
        if isinstance(event, Output) and self._open_ended:
            if (sequence := event.holder.sequence) in self._cut:
                return
            if not (event.finish or self._lease.extend()):
                event = dataclasses.replace(event, finish="length")
                self._cut.add(sequence)
                asyncio.get_running_loop().call_soon(self.model.engine.cancel, self.key, sequence)
        self._events.put_nowait(event)

    def _take(self, event: Event) -> bool:
        """Returns whether the event added output to the gate."""
        if isinstance(event, Failure):
            raise reported(self._service, event, self.key, self.id)
        # With the modulo, a misrouted output fails the gate's check instead of raising IndexError.
        number = event.holder.sequence % len(self._choices)
        choice = self._choices[number]
        if isinstance(event, Progress):
            self._gate.follow(number, event)
            self._observer.progressed(event)
            if choice.note(event):
                self._observer.read_prompt(choice.prompt_tokens, choice.cached_tokens)
            return False
        if choice.finish:  # a stop string ended it, and the engine generated more before it was cancelled
            return False
        try:
            delta = self._gate.take(number, event, choice.take)
        except GuardTripped as error:
            raise reported(self._service, error.failure(event.holder), self.key, self.id) from error

        self._observer.generated(len(delta.samples))
        self.generated_tokens += len(delta.samples)
        self.output_tokens += len(delta.samples) or len(delta.scores)
        if delta.finish:
            self.unfinished -= 1
            self.model.engine.cancel(self.key, number)
        return True

    def used_so_far(self) -> UsedSoFar:
        return UsedSoFar(sum(c.prompt_tokens for c in self._choices), self.cached_tokens, self.generated_tokens)

    def bind(self, deltas: Sequence[Delta], events: Sequence[bytes]) -> None:
        if self._binder:
            self._binder.add(deltas, events)

    def log_completion(self) -> int:
        """Returns the outcome's sequence number."""
        self._ending = self._log_outcome(Outcome.COMPLETED, None)
        return self._service.log.last_seq

    def _log_outcome(self, outcome: Outcome, code: str | None) -> _Ending:
        service, key, usage = self._service, self.key, self._usage(outcome)
        service.tally.leave(key)
        self._record_request()
        if self._binder:
            completed = outcome is Outcome.COMPLETED
            binding = self._binder.binding(
                self.model.fingerprint, self._seed, self.sampling_defaults, completed=completed
            )
            salt = self._identity.salt
            service.log.append(sealed(binding, service.digests, tenant_salt=salt, request=key, request_id=self.id))
        counts = usage.completion_tokens, self._outlet.delivered_tokens, usage.prompt_tokens, usage.cached_tokens
        service.log.append(OutcomeFact(key, outcome.value, code, *counts))
        return _Ending(outcome, code, usage)

    def _reserve(self, prompts: Sequence[int], generation: Generation) -> None:
        """Reserves tokens against the tenant's limits. With no maximum, a choice gets one now and more in `_arrive`."""
        wanted, window = generation.max_tokens, self.model.engine.window
        self._open_ended = wanted is None
        outputs = [max(0, min(1 if wanted is None else wanted, window - length)) for length in prompts]
        self._lease.reserve(prompts, generation.choices, outputs, self.model.prices)

    def _usage(self, outcome: Outcome) -> Usage:
        """What the tenant pays for. A request that the server refused, or failed before any output, does not count."""
        if outcome is Outcome.FAILED and not self._outlet.delivered_tokens:
            return Usage()
        unread = (self._events.get_nowait() for _ in range(self._events.qsize()))
        for event in unread:  # a client that disconnected still pays for the work that it did not read
            choice = self._choices[event.holder.sequence % len(self._choices)]
            if isinstance(event, Progress):
                choice.note(event)
            elif isinstance(event, Output) and outcome is Outcome.CANCELLED and not choice.finish:
                self.generated_tokens += 1
        read = self.prompt_tokens if outcome is Outcome.COMPLETED else sum(c.prompt_tokens for c in self._choices)
        usage = Usage(1, read or 0, self.cached_tokens, self.generated_tokens).at(self.model.prices)
        # If the engine has worked on a request that proves invalid, that is charged, or it would escape every limit.
        return Usage() if outcome is Outcome.REJECTED and not usage.tokens else usage

    def _refuse(self, code: str) -> None:
        self._lease.settle(None)
        self._service.refusals.count(self._identity.pseudonym, code)
        self._observer.refused(code)

    def check_allowed(self) -> None:
        if self.model.switch.reason:
            raise model_disabled()
        controls = self._service.controls
        if self.tenant in controls.suspended or controls.identity(self.tenant) != self._identity:
            raise suspended()

    def _record_request(self) -> None:
        if self._recorded:
            return
        self._recorded = True
        service, (salt, pseudonym) = self._service, self._identity
        lengths = [len(submission.prompt) for submission in self._submissions]
        service.log.append(
            RequestFact(
                self.key,
                self.id,
                self.started,
                pseudonym,
                self._caller.key_id,
                service.digests.user(salt, self._user) if self._user else None,
                self._observer.trace_id,
                self.model.name,
                self.prompt_tokens,
                json.dumps(lengths) if len(lengths) > 1 else None,
                self._lease.tokens,
            )
        )


async def _unrendered(deltas: list[Delta]) -> tuple[list[Delta], Sequence[bytes]]:
    return deltas, ()
