"""Samples the server's state once a second on the event loop, and serves it to monitors as status and metrics."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from aiohttp import web
from opentelemetry.metrics import Meter

from tenure.engine.api import WorkerStatus
from tenure.engine.audit.times.clock import now_ms
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.generation.service import Service
from tenure.gateway.http.auth import open_to
from tenure.gateway.http.cpu_budget import BUDGET
from tenure.gateway.telemetry.disk import DiskWatch
from tenure.gateway.telemetry.metrics import Reading, observed, watch_pools
from tenure.gateway.telemetry.tenant_series import OTHERS
from tenure.gateway.tenancy.keys import Role

routes = web.RouteTableDef()

_HISTORY_SECONDS = 300
_LATENCY_SECONDS = 10


class Vitals:
    def __init__(self, service: Service, disk: DiskWatch, meter: Meter) -> None:
        self._service = service
        self._disk = disk
        self._last = time.monotonic(), Counter[str]()
        self.history = deque[dict[str, float | None]](maxlen=_HISTORY_SECONDS)
        self.read()
        self._register(meter)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.read()
            self.history.append(self._rates())

    def read(self) -> dict[str, Any]:
        service = self._service
        self._workers = [worker for model in service.models for worker in model.engine.workers()]
        running, now = Counter[str](), service.meter.monotonic()
        for tenant, account in service.meter.accounts.items():
            if account.running or account.starts.total(now):
                running[service.metrics.label(tenant).name] += account.running
        service.metrics.running.values = running
        self._models = {model.label: self._state_of(model) for model in service.models}
        self._now: dict[str, Any] = {
            **self._models[service.models.find().label],
            "models": list(self._models.values()),
            "workers": list(map(self._shown, self._workers)),
            "guard_trips": service.metrics.guard_trips,
            "canaries": service.metrics.canary_results,
            "rechecks": service.metrics.recheck_results,
            "verdicts": service.audit.auditor.verdicts,
            "log": {
                "problem": service.audit.log.problem or next(iter(service.audit.auditor.problems.values()), None),
                "lag_seconds": max([service.audit.log.lag_seconds, *(worker.log_lag for worker in self._workers)]),
                "replay_lag_seconds": service.audit.auditor.lag_seconds,
                "bytes": self._disk.size,
                "days_until_full": self._disk.days_until_full,
                "tree_problem": service.audit.tree.problem,
                "forked": service.audit.witnessing.is_forked,
            },
            "witnesses": service.audit.witnessing.status(),
        }
        return self._now

    def _shown(self, status: WorkerStatus) -> dict[str, Any]:
        """An erased tenant's pages stay in a pool for as long as a step is using them, or a worker is out of reach."""
        hidden = {tenant for _, tenant, _ in status.runs if tenant and not self._service.controls.may_name(tenant)}
        runs = [(state, OTHERS if tenant in hidden else tenant, pages) for state, tenant, pages in status.runs]
        return status._replace(runs=runs)._asdict() | {"tiers": {n: one._asdict() for n, one in status.tiers.items()}}

    def _state_of(self, model: ServedModel) -> dict[str, Any]:
        refusal = self._service.intake.refusal(model)
        return {
            "model": model.name,
            "window": model.engine.window,
            "obstacle": str(refusal).removesuffix(" Try again shortly.") if refusal else model.engine.obstacle(),
            "disabled_because": model.switch.reason,
        }

    def _rates(self) -> dict[str, float | None]:
        metrics, now = self._service.metrics, time.monotonic()
        totals = metrics.total_tokens()
        (then, before), self._last = self._last, (now, totals)
        waits = sorted(seconds for at, seconds in metrics.recent_first_tokens if at > now - _LATENCY_SECONDS)
        return {
            "time": now_ms(),
            **{kind: round((totals[kind] - before[kind]) / (now - then), 1) for kind in ("input", "output")},
            **{f"p{n}": round(waits[len(waits) * n // 100], 4) if waits else None for n in (50, 95)},
            "running": self._service.intake.in_flight,
        }

    def _register(self, meter: Meter) -> None:
        def gauge(name: str, unit: str, text: str, read: Reading, *labels: str) -> None:
            meter.create_observable_gauge(f"tenure.{name}", observed(read, *labels), unit, text)

        def of_log(field: str) -> Reading:
            return lambda: {} if self._now["log"][field] is None else {(): self._now["log"][field]}

        def is_set(field: str) -> Reading:
            return lambda: {(): int(bool(self._now["log"][field]))}

        def failing_witnesses() -> Counter[str]:
            failing = Counter[str]()
            for each in self._now["witnesses"]:  # two may have one name
                failing[each["name"]] |= bool(each["problem"])
            return failing

        def of_models(name: str, unit: str, text: str, read: Callable[[dict[str, Any]], int]) -> None:
            gauge(name, unit, text, lambda: {label: read(state) for label, state in self._models.items()}, "model")

        watch_pools(meter, lambda: self._workers)
        of_models("window.tokens", "{token}", "The context window", lambda state: state["window"])
        of_models("ready", "", "1 if a request could be served", lambda state: int(not state["obstacle"]))
        of_models("disabled", "", "1 if the model is disabled", lambda state: int(bool(state["disabled_because"])))
        gauge("log.lag", "s", "The age of the oldest log record that is not yet durable", of_log("lag_seconds"))
        gauge("replay.lag", "s", "How far verdicts are behind the log", of_log("replay_lag_seconds"))
        gauge("log.size", "By", "The size of the database", of_log("bytes"))
        gauge("log.days_until_full", "{day}", "Days of space left at the last day's growth", of_log("days_until_full"))
        gauge("log.tree_failing", "", "1 if the log's Merkle tree cannot grow", is_set("tree_problem"))
        gauge("log.forked", "", "1 if a witness has proved that the log was forked or rolled back", is_set("forked"))
        gauge("witness.failing", "", "1 if the witness is slow, down or lying", failing_witnesses, "witness")
        verdicts = observed(lambda: self._now["verdicts"], "verdict")
        meter.create_observable_counter("tenure.verdicts", verdicts, "{response}", "Responses judged")


VITALS = web.AppKey("vitals", Vitals)
SCRAPE = web.AppKey[Callable[[], bytes]]("scrape")


@routes.get("/admin/workers")
@open_to(Role.MONITOR)
async def get_workers(request: web.Request) -> web.Response:
    with request[BUDGET].uninterrupted():
        return web.json_response(request.app[VITALS].read())


@routes.get("/admin/history")
@open_to(Role.MONITOR)
async def get_history(request: web.Request) -> web.Response:
    return web.json_response({"seconds": list(request.app[VITALS].history)})


@routes.get("/metrics")
@open_to(Role.MONITOR)
async def get_metrics(request: web.Request) -> web.Response:
    request.app[VITALS].read()
    text = await request[BUDGET].run(request.app[SCRAPE])
    return web.Response(body=text, headers={"content-type": "text/plain; version=0.0.4; charset=utf-8"})
