"""Carries the operators' decisions to the engine, the meter and the metrics."""

from collections.abc import Mapping

from tenure.engine.api import Adapter, TenantPolicy
from tenure.gateway.generation.served_model import ServedModels
from tenure.gateway.telemetry.metrics import Metrics
from tenure.gateway.tenancy.controls import Controls
from tenure.gateway.tenancy.meter import Meter


class Enforcement:
    def __init__(self, controls: Controls, models: ServedModels, meter: Meter, metrics: Metrics) -> None:
        self._controls = controls
        self._models = models
        self._meter = meter
        self._metrics = metrics
        self._policies: Mapping[str, TenantPolicy] = {}
        self._adapters = frozenset[Adapter]()

    def enforce(self) -> None:
        """Runs after every poll, not once per change, because a request that was running may still add to the cache."""
        controls = self._controls
        reused, controls.reused_names = controls.reused_names, []
        for name in reused:  # a new tenant has an erased one's name, and owes nothing of its usage
            self._meter.accounts.pop(name, None)
            self._metrics.forget([name])
        if erased := {name for name in self._metrics.tenants.labels if not controls.may_name(name)}:
            self._metrics.forget(erased)
        offered = controls.catalog.adapters
        withdrawn = () if offered is self._adapters else self._adapters - offered
        self._adapters = offered
        for model in self._models:
            if withdrawn:
                model.engine.forget_adapters(withdrawn)
            if reused or controls.policies is not self._policies:
                # An erased tenant counts as suspended. With no policy at all, its pages would stay in the cache.
                uncached = dict.fromkeys(controls.suspended, TenantPolicy(cache_tokens=0, is_suspended=True))
                policies = uncached | controls.policies
                if reused:  # if no poll came between the two tenants, the erased one's pages are still cached
                    model.engine.set_policies(policies | dict.fromkeys(reused, TenantPolicy(cache_tokens=0)))
                model.engine.set_policies(policies)
            if model.switch.reason:
                model.engine.interrupt("model_disabled", "by the kill switch")
                model.engine.purge()
            elif controls.suspended:
                model.engine.interrupt("tenant_suspended", "by an operator", controls.suspended)
        self._policies = controls.policies
