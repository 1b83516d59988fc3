"""The life of one authenticated request to a model, whichever API it arrived through.

Routes can reach the engine only through an `Exchange`, so no route can skip limits, admission, the delivery gate or
the audit log.
"""

import dataclasses
import secrets
from collections.abc import Mapping
from functools import partial
from types import TracebackType
from typing import Self

from tenure.engine.api import Sampling, Submission, Task, TenantPolicy
from tenure.engine.audit.errors import LogUnavailable
from tenure.engine.audit.receipts.binder import Binder
from tenure.engine.audit.receipts.bindings import SamplingDefaults
from tenure.engine.audit.records.facts import Outcome, RequestFact
from tenure.gateway.chat.conversation import Conversation
from tenure.gateway.chat.prompting import Prepared
from tenure.gateway.errors import ApiError, adapter_unavailable, log_unavailable, model_disabled, suspended, too_many
from tenure.gateway.generation.choice import Choice, Delta
from tenure.gateway.generation.choices import RunningChoices
from tenure.gateway.generation.delivery import DeliveryGate
from tenure.gateway.generation.failures import outcome_of, reported
from tenure.gateway.generation.outlet import Outlet
from tenure.gateway.generation.request import FirstRun, Generation, cache_salt, submissions_of
from tenure.gateway.generation.request_record import RequestRecord
from tenure.gateway.generation.service import Service
from tenure.gateway.telemetry.observer import Observer
from tenure.gateway.tenancy.accounts import UserCaches
from tenure.gateway.tenancy.controls import Caller
from tenure.gateway.tenancy.meter import Lease

_SEED_BITS = 52  # so that a minted seed is exact in a receipt that JavaScript has read


class Exchange:
    """A context manager for one request. On exit, it has released the request's pages and logged its outcome.

    Call `open`, `choose_model` and `admit` in that order, and then read the output from its `outlet`.
    """

    def __init__(
        self,
        service: Service,
        caller: Caller,
        operation: str,
        headers: Mapping[str, str],
        first_run: FirstRun | None = None,
    ) -> None:
        tenant, log = caller.tenant, service.audit.log
        self.model = service.models.find(None, tenant)  # until `choose_model`, it counts as one for the default model
        self.id = f"req_{secrets.token_hex(16)}"  # random, because a counter would reveal other tenants' traffic
        self.key = log.mint_id()  # the integer that identifies this request in the engine and the log
        self.tenant = tenant
        self.started = first_run.started if first_run else service.meter.clock()
        self.budget = service.budgets.of(tenant)
        self._service = service
        self._first_run = first_run
        self._begins_text = False
        self._identity = salt, pseudonym = service.controls.identity(tenant)
        self._lease = Lease(service.meter, tenant, self.started)
        self._observer = observer = Observer(service.tracer, service.metrics, headers, operation, self.id, tenant)
        observer.name_model(self.model.name, self.model.label)
        fact = RequestFact(
            self.key, self.id, self.started, pseudonym, caller.key_id, None, observer.trace_id, self.model.name, None
        )
        self._record = RequestRecord(log, service.audit.digests, salt, fact)
        gate = DeliveryGate[Delta](log, service.delivery.checker, request=self.key, tenant=tenant)
        self.choices = RunningChoices(
            gate, self._lease, observer, partial(reported, log, service.metrics, self.key, self.id)
        )
        self.outlet = Outlet(service.delivery, gate, self.choices, self._record, observer, self._check_allowed)

    @property
    def is_admitted(self) -> bool:
        return self._record.binder is not None

    @property
    def window(self) -> int:
        return self._first_run.window if self._first_run else self.model.engine.window

    @property
    def sampling_defaults(self) -> SamplingDefaults:
        return (self._first_run or self.model).sampling_defaults

    def __enter__(self) -> Self:
        self._service.intake.in_flight += 1
        self._service.intake.requests_taken += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._service.intake.in_flight -= 1
        self._service.delivery.pacer.leave(self.key)
        self.choices.cancel()
        outcome, code = outcome_of(error)
        for_load = isinstance(error, ApiError) and (error.status == 429 or error.code == "overloaded")
        if not self._record.has_begun and (for_load or not self._service.audit.log.accepting):
            self._refuse(code or outcome.value)
            return
        if not self._record.has_begun and (wait := self._lease.note_unadmitted()):
            self._refuse(code or outcome.value)
            if outcome is Outcome.REJECTED:
                raise too_many(f"Too many of your requests in a minute were invalid. So is this: {error}", wait)
            return

        outcome, code, usage = self._record.ending or self.outlet.end(outcome, code)
        self._lease.settle(usage if usage.requests else None)
        self._observer.ended(outcome.value, code, usage, self.choices.finishes)

    def open(self) -> None:
        """Checks what can be checked before the body is read: the server's state and the tenant's request limits."""
        if refusal := self._service.intake.refusal(*self._service.models.of(self.tenant)):
            raise refusal
        self._lease.enter()

    async def choose_model(self, name: str | None, task: Task) -> None:
        if self._first_run:  # its server has only this model, and does not know the names that it had then
            adapter = self._first_run.adapter
            self.model = dataclasses.replace(
                self.model, name=self._first_run.model, adapter=adapter, adapter_name=name if adapter else None
            )
        else:
            self.model = await self._service.models.look_up(name, self.tenant, self._identity, task)
        self._observer.name_model(self.model.name, self.model.label)
        self._record.note_model(self.model.name, self.model.adapter)
        if self.model.task != task:
            raise self.model.unfit_for(task)

    async def prepare(self, conversation: Conversation, sampling: Sampling) -> Prepared:
        """The template is given the logged time of the request, so that its prompt can be made again."""
        self._begins_text = not conversation.opening
        return await self.model.prepare(self.budget, conversation._replace(time=self.started), sampling)

    async def admit(self, generation: Generation, binder: Binder | None = None) -> None:
        """A client's request has a `binder`. Only such a request gets a binding in the log, or may be rechecked."""
        if refusal := self._service.intake.refusal(self.model):
            raise refusal
        self._check_allowed()
        self._check_adapter()
        minted = self._first_run.seed if self._first_run else secrets.randbits(_SEED_BITS)
        seed = minted if generation.sampling.seed is None else generation.sampling.seed
        with self.budget.uninterrupted():
            self._submit(generation, seed, may_recheck=binder is not None)
            if binder:
                self._record.begin_binding(binder, generation, self.model, seed, self.sampling_defaults)

        # The engine has already started, so this wait does not delay it. If the log has just failed, the client gets a
        # 503 here instead of hanging.
        self._record.begin()
        try:
            await self._service.audit.log.durable_or_fail(self._service.audit.log.last_seq)
        except LogUnavailable as error:
            raise log_unavailable() from error

    def _submit(self, generation: Generation, seed: int, *, may_recheck: bool) -> None:
        model, rechecks = self.model, self._service.rechecks
        self._record.note_generation(generation)
        self._reserve(generation)
        submissions = self._submissions(generation, seed)
        self._record.note_reservation(self._lease.tokens, submissions)
        choices = [Choice(submission, model.vocabulary, generation, self._begins_text) for submission in submissions]
        on_recheck = rechecks.watch(model, self.key, self.id, len(choices)) if may_recheck else None
        self.choices.submit(model.engine, choices, on_recheck, open_ended=generation.max_tokens is None)
        self._observer.admitted(generation.sampling, generation.max_tokens, generation.choices)

    def _reserve(self, generation: Generation) -> None:
        """Reserves tokens against the tenant's limits. With no maximum, a choice gets one now, and more as it goes."""
        wanted, window, prompts = generation.max_tokens, self.model.engine.window, list(map(len, generation.prompts))
        outputs = [max(0, min(1 if wanted is None else wanted, window - length)) for length in prompts]
        self._lease.reserve(
            prompts, generation.choices, outputs, self.model.prices, in_turn=self.model.task != "generate"
        )

    def _submissions(self, generation: Generation, seed: int) -> list[Submission]:
        controls, digests, tenant = self._service.controls, self._service.audit.digests, self.tenant
        policy = controls.policies.get(tenant) or TenantPolicy()
        caches = controls.user_caches.get(tenant, UserCaches.DIVIDED)
        salt = cache_salt(generation, caches, self._identity, digests) if policy.cache_tokens != 0 else None
        each = submissions_of(
            generation,
            self.key,
            tenant=tenant,
            salt=salt,
            seed=seed,
            may_speculate=policy.speculation,
            adapter=self.model.adapter,
        )
        return self._first_run.limited(list(each)) if self._first_run else list(each)

    def _refuse(self, code: str) -> None:
        self._lease.settle(None)
        self._service.intake.refusals.count(self._identity.pseudonym, code)
        self._observer.refused(code)

    def _check_adapter(self) -> None:
        """The engine is told of a removal once. A request that came after that would bring the adapter back."""
        adapter = self.model.adapter
        if adapter and not self._first_run and adapter not in self._service.controls.catalog.adapters:
            raise adapter_unavailable()

    def _check_allowed(self) -> None:
        if self.model.switch.reason:
            raise model_disabled()
        controls = self._service.controls
        if self.tenant in controls.suspended or controls.identity(self.tenant) != self._identity:
            raise suspended()
