"""The server-wide objects that route handlers use, and the checks of whether a new request can be accepted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from aiohttp import web
from opentelemetry.trace import Tracer

from tenure.engine.api import Rechecked, TenantPolicy
from tenure.engine.audit.evidence.signer import Signer
from tenure.engine.audit.log.pseudonyms import PREFIX
from tenure.engine.audit.log.writer import LogWriter
from tenure.engine.audit.queries.inquiry import Inquiry
from tenure.engine.audit.records.digests import Digests
from tenure.gateway.errors import ApiError, unavailable
from tenure.gateway.generation.delivery import DeliveryChecker
from tenure.gateway.generation.pacing import StreamPacer
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.generation.tally import Tally
from tenure.gateway.http.cpu_budget import CpuBudgets
from tenure.gateway.telemetry.metrics import Metrics
from tenure.gateway.telemetry.tenant_series import Label
from tenure.gateway.tenancy.controls import Controls
from tenure.gateway.tenancy.meter import Meter
from tenure.gateway.tenancy.refusals import Refusals


class LiveReplay(Protocol):
    """The part of the watchdog's Auditor that request handlers use."""

    problems: dict[str, str]
    verdicts: dict[str, int]

    @property
    def lag_seconds(self) -> float: ...

    async def next_round(self) -> None: ...


class LiveRechecks(Protocol):
    """The part of the watchdog's Rechecks that an exchange uses."""

    def watch(
        self, model: ServedModel, request: int, request_id: str, sequences: int
    ) -> Callable[[Rechecked], None] | None: ...


@dataclass
class Service:
    models: Sequence[ServedModel]  # the first is the default
    controls: Controls
    meter: Meter
    log: LogWriter
    auditor: LiveReplay
    rechecks: LiveRechecks
    inquiry: Inquiry
    signer: Signer
    digests: Digests
    refusals: Refusals
    delivery: DeliveryChecker
    tracer: Tracer
    metrics: Metrics
    client_seconds: float  # how long a client may take to send a request, or leave its output unread
    budgets: CpuBudgets
    keep_alive_seconds: float = 8  # streams promise 10 s, and the rest is a margin for a busy event loop
    pacer: StreamPacer = field(default_factory=StreamPacer)
    in_flight: int = 0
    requests_taken: int = 0
    draining: bool = False
    _policies: Mapping[str, TenantPolicy] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tally = Tally(self.log)

    def models_of(self, tenant: str | None) -> Sequence[ServedModel]:
        """Nothing that a tenant is told may depend on any other model."""
        if (allowed := self.controls.allowed_models.get(tenant or "")) is None:
            return self.models
        return [model for model in self.models if allowed.intersection(model.names)]

    def model(self, name: str | None = None, tenant: str | None = None) -> ServedModel:
        models = self.models_of(tenant)
        for model in models:
            if name is None or name in model.names:
                return model
        served = ", ".join(repr(model.name) for model in models)
        message = f"The model {str(name)[:200]!r} is not served here. This server has {served}."
        message = message if models else "This server has no model for you."
        raise ApiError(404, "model_not_found", message, param="model")

    def may_name(self, tenant: str) -> bool:
        """Whether metrics and status may show the name. Each tenant that is not erased has a policy, but no canary."""
        return tenant in self.controls.policies or (tenant.startswith("_") and not tenant.startswith(PREFIX))

    def label(self, tenant: str) -> Label:
        return self.metrics.label(tenant) if self.may_name(tenant) else self.metrics.tenants.others

    def enforce_controls(self) -> None:
        """Runs after every poll, not once per change, because a request that was running may still add to the cache."""
        controls = self.controls
        while controls.reused_names:  # a new tenant has an erased one's name, and owes nothing of its usage
            self.meter.accounts.pop(name := controls.reused_names.pop(), None)
            self.metrics.forget([name])
        if erased := {name for name in self.metrics.tenants.labels if not self.may_name(name)}:
            self.metrics.forget(erased)
        for model in self.models:
            if controls.policies is not self._policies:
                # An erased tenant counts as suspended. With no policy at all, its pages would stay in the cache.
                uncached = dict.fromkeys(controls.suspended, TenantPolicy(cache_tokens=0))
                model.engine.set_policies(uncached | controls.policies)
            if model.switch.reason:
                model.engine.interrupt("model_disabled", "by the kill switch")
                model.engine.purge()
            elif controls.suspended:
                model.engine.interrupt("tenant_suspended", "by an operator", controls.suspended)
        self._policies = controls.policies

    def refusal(self, *models: ServedModel) -> ApiError | None:
        """Returns the error for a new request, or None if one of `models` (by default, of all) could accept it."""
        if self.draining:
            return unavailable("shutting_down", "The server is shutting down.")
        if all(model.switch.reason for model in models or self.models):
            return model_disabled()
        if not self.log.accepting or self.auditor.problems or not self.controls.readable:
            return log_unavailable()
        return None

    def obstacle(self) -> str | None:
        """Returns why no enabled model could serve a full context window now, or None if one could."""
        obstacles = [model.engine.obstacle() for model in self.models if not model.switch.reason]
        if None in obstacles or not obstacles:
            return None
        return obstacles[0] if len(self.models) == 1 else "no model has its workers and their pools"


def model_disabled() -> ApiError:
    return ApiError(503, "model_disabled", "This model has been taken out of service.", headers={"retry-after": "60"})


def log_unavailable() -> ApiError:
    return unavailable("audit_log_unavailable", "The audit log cannot be written, and nothing is served unlogged.")


SERVICE = web.AppKey("service", Service)
