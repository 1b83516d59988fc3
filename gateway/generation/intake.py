"""Decides whether the server can take a new request, and counts those that it has taken."""

from tenure.gateway.errors import ApiError, log_unavailable, model_disabled, unavailable
from tenure.gateway.generation.live_audit import LiveAudit
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.generation.served_models import ServedModels
from tenure.gateway.tenancy.controls import Controls
from tenure.gateway.tenancy.refusals import Refusals


class Intake:
    def __init__(self, models: ServedModels, controls: Controls, audit: LiveAudit) -> None:
        self.in_flight = 0
        self.requests_taken = 0
        self.draining = False
        self.refusals = Refusals(audit.log)
        self._models = models
        self._controls = controls
        self._audit = audit

    def refusal(self, *models: ServedModel) -> ApiError | None:
        """Returns the error for a new request, or None if one of `models` (by default, of all) could accept it."""
        if self.draining:
            return unavailable("shutting_down", "The server is shutting down.")
        if all(model.switch.reason for model in models or self._models):
            return model_disabled()
        if self._audit.is_failing or not self._controls.readable:
            return log_unavailable()
        return None
