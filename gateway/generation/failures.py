"""What a failure in the engine means to the client, and what an error means to the log."""

import logging

from tenure.engine.api import Failure
from tenure.engine.audit.records.facts import Outcome, note
from tenure.engine.audit.records.notes import GuardTrip, RequestFailed
from tenure.engine.audit.writing import LogWriter
from tenure.gateway.errors import ApiError, adapter_unavailable, model_disabled, suspended, unavailable
from tenure.gateway.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


def reported(writer: LogWriter, metrics: Metrics, request: int, request_id: str, failure: Failure) -> ApiError:
    """Logs the failure for the operator, and returns an error that says nothing about pages or other requests."""
    if failure.code == "model_disabled":
        return model_disabled()
    if failure.code == "tenant_suspended":
        return suspended()
    if failure.code == "shutting_down":
        return unavailable(failure.code, "The server shut down before this request was finished.")
    if failure.code == "adapter_removed":
        return adapter_unavailable()
    if failure.code == "unsupported_schema":
        return ApiError(400, failure.code, f"The schema cannot be enforced: {failure.detail}")
    kind = GuardTrip if failure.guard else RequestFailed
    writer.append(note(kind(failure.guard, failure.detail), request))
    log.error("Request %s failed (%s): %s", request_id, failure.guard or failure.code, failure.detail)
    metrics.transfers["failed"] += failure.guard == "G3" or failure.code == "transfer_halted"
    if failure.code == "worker_unavailable":
        return unavailable(failure.code, f"This request could not go on: {failure.detail}.")
    if failure.code == "adapter_unavailable":
        return adapter_unavailable()
    if failure.guard:
        metrics.guard_trips[failure.guard] += 1
        return ApiError(500, failure.code, "An isolation check stopped this request. It is safe to send it again.")
    return ApiError(500, failure.code, f"This request failed: {failure.detail}.")


def outcome_of(error: BaseException | None) -> tuple[Outcome, str | None]:
    if error is None:
        return Outcome.COMPLETED, None
    if isinstance(error, ApiError):
        invalid = error.status < 500 and error.status != 403
        return Outcome.REJECTED if invalid else Outcome.FAILED, error.code
    if isinstance(error, ConnectionError) or not isinstance(error, Exception):
        return Outcome.CANCELLED, None
    return Outcome.FAILED, "internal_error"
