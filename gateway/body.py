"""Reads a request's JSON body into a model, or says exactly what is wrong with it."""

import asyncio
import codecs
from typing import Any, NamedTuple, TypeVar

from aiohttp import web
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from tenure.gateway.errors import ApiError
from tenure.gateway.threads import TenantThreads

MAX_DEPTH = 200  # the parser's own
_INLINE_BYTES = 32_000  # more than this is worth a thread


class Intake(NamedTuple):
    seconds: float  # how long a body may take to arrive
    threads: TenantThreads


INTAKE = web.AppKey("intake", Intake)


class Body(BaseModel):
    """Unknown fields are harmless, and null means the default."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        return (
            {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


B = TypeVar("B", bound=Body)


async def read_body(request: web.Request, model: type[B], asker: str) -> B:
    seconds, threads = request.app[INTAKE]
    try:
        async with asyncio.timeout(seconds):
            raw = await request.read()
    except TimeoutError as error:
        raise ApiError(408, "request_timeout", f"The request body did not arrive within {seconds:g} s.") from error
    except web.HTTPRequestEntityTooLarge as error:
        message = f"The request body is larger than the limit of {request.client_max_size} bytes."
        raise ApiError(413, "request_too_large", message) from error
    except web.RequestPayloadError as error:
        raise ApiError(400, "invalid_body", "The body does not match its length or content-encoding.") from error
    return _parse(raw, model) if len(raw) < _INLINE_BYTES else await threads.run(asker, lambda: _parse(raw, model))


def _parse(raw: bytes, model: type[B]) -> B:
    try:
        document = from_json(_as_utf8(raw), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise ApiError(400, "invalid_json", f"The body is nested deeper than the limit of {MAX_DEPTH}.") from error
        raise ApiError(400, "invalid_json", f"The request body is not valid JSON in UTF-8: {error}.") from error
    if not isinstance(document, dict):
        raise ApiError(400, "invalid_json", "The request body must be a JSON object.")
    return validated(document, model)


def validated(document: dict[str, Any], model: type[B]) -> B:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        problem = first["msg"].removeprefix("Value error, ")
        code = "missing_parameter" if first["type"] == "missing" else "invalid_parameter"
        raise ApiError(400, code, f"{param}: {problem}." if param else f"{problem}.", param=param or None) from error


def _as_utf8(raw: bytes) -> bytes:
    """Windows tools write a byte order mark, and PowerShell writes UTF-16."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16").encode()
    return raw.removeprefix(codecs.BOM_UTF8)
