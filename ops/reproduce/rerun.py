"""Runs a case in a server of its own, which has every guard, no port, no prefix cache, and a temporary log."""

import dataclasses
import logging
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import uvloop

from tenure.engine.assembly import ModelRuntime
from tenure.engine.audit.receipts import bodies as saved
from tenure.engine.audit.receipts.canonical import canonical_event, in_key_order
from tenure.engine.audit.receipts.case import Case
from tenure.gateway.errors import ApiError
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.request import FirstRun
from tenure.gateway.generation.service import Service
from tenure.gateway.protocols.answering import Answer, Json, Recording
from tenure.gateway.protocols.anthropic.routes import MESSAGES
from tenure.gateway.protocols.openai.routes import CHAT, COMPLETIONS, RESPONSES
from tenure.gateway.tenancy.controls import Caller
from tenure.ops.loading.boot import Loaded
from tenure.ops.loading.build import build_id
from tenure.ops.serving.server import Parts, running
from tenure.ops.settings import Settings
from tenure.ops.storage.opening import open_database

_ROUTES = {route.path: route for route in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)}
# These parts of a response are not computed by the model. They depend on chance, the prefix cache or timing.
_INCIDENTAL = {"id", "call_id", "item_id", "usage"}
_MOST_SEQUENCES_AT_ONCE = 8


@dataclasses.dataclass(frozen=True)
class Bodies:
    """A request and a response that are known to be the ones served."""

    request: Json
    events: list[Json]


def result_of(case: Case, result: str, explanation: str, **more: object) -> Json:
    known = {"request_id": case.receipt.request_id, "verdict": case.receipt.verdict}
    return {"result": result, "explanation": explanation, "first_difference": None, **known, **more}


def load_and_rerun(given: Settings, case: Case, request: bytes, response: bytes) -> Json:
    if not isinstance(bodies := check_bodies(case, request, response), Bodies):
        return bodies
    from tenure.ops.loading.models import load  # imports torch

    logging.getLogger("tenure").setLevel(logging.ERROR)  # the pools are meant to be small
    loaded = load(settings := settings_for(case, given))

    async def run() -> Json:
        async with fresh_server(settings, loaded) as service:
            return await rerun(service, case, bodies)

    return uvloop.run(run())


def check_bodies(case: Case, request: bytes, response: bytes) -> Bodies | Json:
    """Returns a result instead if either is not the one that was served."""
    try:
        body = saved.checked_request(case.receipt, request)
        events = saved.checked_response(case.receipt, response, body).events
    except saved.OtherRequest as error:
        return result_of(case, "other_request", str(error))
    except saved.OtherResponse as error:
        return result_of(case, "other_response", str(error))
    return Bodies(in_key_order(body, case.binding.key_order), events)


def settings_for(case: Case, given: Settings) -> Settings:
    """The settings of the server that answered, where they can change a bit, unless others were given."""
    logged: Json = case.boot.settings | {"revision": case.boot.revision, "dtype": case.boot.dtype}
    same = {name: logged[name] for name in ("model", "revision", "dtype", "quantize", "page_size")}
    if not given.model_fields_set & {"device", "kernels", "instruction_set"}:
        # All native kernels give the same bits, so this processor takes its own fastest. It may have a GPU too.
        on_cpu = case.boot.kernels.startswith("native")
        same |= {"device": "cpu"} if on_cpu else {name: logged[name] for name in ("device", "kernels")}
    if "model" in given.model_fields_set and given.model != same["model"]:
        del same["revision"]
    tokens = case.tokens + same["page_size"]
    return given.model_copy(
        update={name: value for name, value in same.items() if name not in given.model_fields_set}
        | {"prefill_pool_tokens": tokens, "context_window": None, "speculate": "off", "draft_model": None}
        | {"decode_pool_tokens": tokens * min(len(case.max_tokens), _MOST_SEQUENCES_AT_ONCE)}
        | {"prefill_tensor_parallel": None, "decode_tensor_parallel": None}
        | {"served_model_name": tuple(logged["served_model_name"]) or (logged["model"],)}
    )


@asynccontextmanager
async def fresh_server(settings: Settings, loaded: Loaded[ModelRuntime]) -> AsyncIterator[Service]:
    with tempfile.TemporaryDirectory(prefix="tenure-reproduce-") as folder:
        storage = {"data_dir": Path(folder), "database_url": None, "checkpoint_dir": None, "archive_dir": None}
        alone = {"prefix_cache_seconds": 0, "recheck_share": 0, "ray": None, "max_requests": 1024}
        settings = settings.model_copy(update=storage | alone)
        with open_database(settings, create=True) as database:
            async with running(Parts(settings, [loaded], database)) as service:
                yield service


async def rerun(service: Service, case: Case, bodies: Bodies) -> Json:
    """The service must have nothing else to do, and must serve the model under the name that the case has."""
    binding, model = case.binding, service.models.find()
    if model.fingerprint != binding.fingerprint:
        explanation = (
            f"It was computed under the fingerprint {binding.fingerprint}, and this machine gives {model.fingerprint}. "
            "Use the same weights, version and kind of processor or GPU."
        )
        return result_of(case, "other_fingerprint", explanation)

    route, recording = _ROUTES[binding.route], Recording()
    answer = Answer(route, bodies.request, binding.salt)
    first_run = FirstRun(case.started, case.boot.window or 0, binding.seed, case.max_tokens, binding.sampling_defaults)
    try:
        with Exchange(service, Caller("reproduce", "_reproduce"), route.operation, {}, first_run) as exchange:
            await answer.send(exchange, recording)
    except ApiError as error:
        if error.status >= 500 or answer.binder.input_digest == binding.input_digest:
            raise OSError(f"The request could not be run again: {error}") from error
    if answer.binder.input_digest != binding.input_digest:
        explanation = (
            "The request does not give the prompt that it gave then. The model's tokenizer, chat template or end "
            "tokens have changed, or a number in a tool's schema was saved in another spelling, such as 1 for 1.0."
        )
        return result_of(case, "other_fingerprint", explanation)

    events = saved.parse_events(recording.data).events
    for choice, (trail, served) in enumerate(zip(answer.binder.trails, binding.choices, strict=True)):
        if (index := trail.first_difference(served)) is not None:
            token = b"".join(map(model.vocabulary.spelling, trail.tokens[index : index + 1])).decode(errors="replace")
            explanation = f"Token {index} of choice {choice} is not what the request gives when it runs alone."
            place = {"first_difference": index, "choice": choice}
            return result_of(case, "differs", explanation, **place, expected_token=token, expected=events)
    return _compare_text(case, bodies.events, events)


def _compare_text(case: Case, served: list[Json], again: list[Json]) -> Json:
    """The tokens are the same, so this finds a fault in the gateway's rendering of them."""
    expected = _by_choice(again)
    if all(events == expected[choice][: len(events)] for choice, events in _by_choice(served).items()):
        return result_of(case, "identical", "Alone, the request gives the same response, so no neighbour touched it.")
    if case.boot.build != build_id():
        explanation = f"The tokens are the same, but the body is not. Use the build that answered, {case.boot.build}."
        return result_of(case, "other_fingerprint", explanation)
    explanation = "The tokens are the same, but the text that was sent for them is not."
    return result_of(case, "differs", explanation, expected=again)


def _by_choice(events: list[Json]) -> dict[object, list[bytes]]:
    """The choices of a stream may take turns in any order, and a failed one ends with an error."""
    grouped = defaultdict(list)
    for event in events:
        if not event.get("error"):
            choice = next((choice["index"] for choice in event.get("choices") or ()), None)
            grouped[choice].append(canonical_event(_computed(event)))
    return grouped


def _computed(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _computed(member) for name, member in value.items() if name not in _INCIDENTAL}
    return list(map(_computed, value)) if isinstance(value, list) else value
