"""Reads a request's query string strictly."""

from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web
from pydantic import ConfigDict, ValidationInfo, field_validator

from tenure.engine.audit.errors import BadQuestion
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.times.parsing import parse_period
from tenure.engine.audit.times.period import Period
from tenure.gateway.errors import ApiError
from tenure.gateway.http.body import B, Body, validated
from tenure.gateway.tenancy.readings import is_numeric, require_plain_number


class Params(Body):
    model_config = ConfigDict(extra="forbid")  # ignoring a mistyped filter would make a full answer look filtered

    @field_validator("*", mode="before")
    @classmethod
    def _is_not_misread(cls, value: object, field: ValidationInfo) -> object:
        if is_numeric(cls.model_fields[str(field.field_name)].annotation):
            require_plain_number(value)
        return value


class When(Params):
    since: str | None = None
    until: str | None = None

    @property
    def period(self) -> Period:
        return parse_period(self.since, self.until, now_ms())


def from_query(request: web.Request, model: type[B], **from_path: str) -> B:
    return validated({name: value for name, value in request.query.items() if value} | from_path, model)


@contextmanager
def as_bad_request() -> Iterator[None]:
    try:
        yield
    except BadQuestion as error:
        raise ApiError(400, "invalid_parameter", str(error), param=error.param) from error
