"""The parts of a running gateway that all requests share.

An exchange draws on all of them. Each other route is given only the parts that it uses.
"""

from dataclasses import dataclass

from aiohttp import web
from opentelemetry.trace import Tracer

from tenure.gateway.generation.intake import Intake
from tenure.gateway.generation.live_audit import LiveAudit
from tenure.gateway.generation.outlet import Delivery
from tenure.gateway.generation.rechecks import Rechecks
from tenure.gateway.generation.served_model import ServedModels
from tenure.gateway.http.cpu_budget import CpuBudgets
from tenure.gateway.telemetry.metrics import Metrics
from tenure.gateway.tenancy.controls import Controls
from tenure.gateway.tenancy.meter import Meter


@dataclass(frozen=True)
class Service:
    models: ServedModels
    intake: Intake
    controls: Controls
    meter: Meter
    budgets: CpuBudgets
    audit: LiveAudit
    delivery: Delivery
    rechecks: Rechecks
    tracer: Tracer
    metrics: Metrics
    client_seconds: float  # how long a client may take to send a request, or leave its output unread


SERVICE = web.AppKey("service", Service)
MODELS = web.AppKey("models", ServedModels)
CONTROLS = web.AppKey("controls", Controls)
METER = web.AppKey("meter", Meter)
AUDIT = web.AppKey("audit", LiveAudit)
