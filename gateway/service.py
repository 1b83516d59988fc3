"""What the routes share."""

from collections import Counter
from dataclasses import dataclass, field

from aiohttp import web
from opentelemetry.trace import Tracer

from tenure.engine.api import Engine
from tenure.engine.audit.digests import Digests
from tenure.engine.audit.evidence.signing import Signer
from tenure.engine.audit.questions.inquiry import Inquiry
from tenure.engine.audit.writer import LogWriter
from tenure.gateway.auditor import Auditor
from tenure.gateway.chat.grammar import Grammars
from tenure.gateway.controls import Controls
from tenure.gateway.delivery import DeliveryChecker
from tenure.gateway.errors import ApiError, unavailable
from tenure.gateway.refusals import Refusals
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.gateway.threads import TenantThreads


@dataclass
class Service:
    model: str
    started: int
    engine: Engine
    vocabulary: Vocabulary
    template: ChatTemplate
    grammars: Grammars
    controls: Controls
    log: LogWriter
    auditor: Auditor
    inquiry: Inquiry
    signer: Signer
    digests: Digests
    refusals: Refusals
    delivery: DeliveryChecker
    tracer: Tracer
    client_seconds: float  # how long a client may take to send a request, or leave its output unread
    threads: TenantThreads = field(default_factory=TenantThreads)
    guard_trips: Counter[str] = field(default_factory=Counter)
    canary_results: Counter[str] = field(default_factory=Counter)
    in_flight: int = 0
    draining: bool = False

    def refusal(self) -> ApiError | None:
        """Why no new request can be taken now, if so."""
        if self.draining:
            return unavailable("shutting_down", "The server is shutting down.")
        if self.controls.disabled_because:
            return model_disabled()
        if not self.log.accepting or self.auditor.problems:
            return log_unavailable()
        return None

    def require_chance_to_fit(self, characters: int) -> None:
        """Spares tokenising a text that could not fit even if every token were the longest."""
        if (least := characters // self.vocabulary.longest) > self.engine.window:
            problem = f"it has at least {least} tokens, and this model's maximum context length is {self.engine.window}"
            raise ApiError(400, "context_length_exceeded", f"The prompt is too long: {problem} tokens.")

    def require_model(self, name: str | None) -> None:
        if name not in (None, self.model):
            message = f"The model {name[:200]!r} is not served here. This server has {self.model!r}."
            raise ApiError(404, "model_not_found", message, param="model")


def model_disabled() -> ApiError:
    return ApiError(503, "model_disabled", "This model has been taken out of service.", headers={"retry-after": "60"})


def log_unavailable() -> ApiError:
    return unavailable("audit_log_unavailable", "The audit log cannot be written, and nothing is served unlogged.")


SERVICE = web.AppKey("service", Service)
