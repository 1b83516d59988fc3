"""Errors as clients see them: always JSON, in OpenAI's shape, or Anthropic's on its routes."""

import logging
import math
import traceback
from typing import Any

from sqlalchemy.exc import OperationalError

from tenure.engine.audit.errors import BadKey, cause_of

log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(
        self, status: int, code: str, message: str, *, param: str | None = None, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = headers or {}

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kinds = {401: "authentication", 403: "permission", 404: "not_found", 429: "rate_limit"}
        kinds |= {500: "api", 503: "overloaded"}
        kind = "request_too_large" if self.status == 413 else f"{kinds.get(self.status, 'invalid_request')}_error"
        return {"type": "error", "error": {"type": kind, "message": str(self), "code": self.code}}


def unavailable(code: str, message: str) -> ApiError:
    return ApiError(503, code, f"{message} Try again shortly.", headers={"retry-after": "1"})


def too_many(problem: str, seconds: float) -> ApiError:
    wait = max(1, math.ceil(seconds))
    return ApiError(429, "rate_limit_exceeded", f"{problem} Try again in {wait} s.", headers={"retry-after": str(wait)})


def suspended() -> ApiError:
    return ApiError(403, "tenant_suspended", "This account is suspended. Ask the server's operator.")


def adapter_unavailable() -> ApiError:
    return unavailable("adapter_unavailable", "The adapter has just been replaced or removed, or cannot be loaded.")


def model_disabled() -> ApiError:
    return ApiError(503, "model_disabled", "This model has been taken out of service.", headers={"retry-after": "60"})


def log_unavailable() -> ApiError:
    return unavailable("audit_log_unavailable", "The audit log cannot be written, and nothing is served unlogged.")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, OperationalError):
        log.error("The database failed in a request: %s", cause_of(error))
        return unavailable("database_unavailable", "The server cannot use its database.")
    if isinstance(error, BadKey):
        log.error("Cannot sign: %s", error)
        return unavailable("audit_log_unavailable", "The server cannot use its signing key.")
    # An exception's message may quote a prompt (A5), so only its type and traceback are logged.
    log.error("%s in a request:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, "internal_error", "The server had an error while handling this request.")
