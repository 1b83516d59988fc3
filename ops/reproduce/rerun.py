"""Runs a request in a server of its own, which has every guard, no port, no prefix cache, and a temporary log."""

import logging
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import uvloop
from pydantic import ValidationError

from tenure.engine.adapters.stored import StoredAdapter
from tenure.engine.api import Adapter, pages_for
from tenure.engine.assembly import ModelRuntime
from tenure.engine.audit.receipts.documents import Receipt
from tenure.engine.audit.records.actions import ComputedWith, ModelSetup
from tenure.engine.models.files import ModelFiles
from tenure.engine.models.vetting import read_config
from tenure.gateway.errors import ApiError
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.service import Service
from tenure.gateway.protocols.answering import Answer, Json, Recording
from tenure.gateway.tenancy.controls import Caller
from tenure.ops.loading.boot import Loaded, computed_with
from tenure.ops.loading.build import build_id
from tenure.ops.reproduce.comparing import matching, without_error
from tenure.ops.reproduce.reading import BadReceipt, Claim, read_claim
from tenure.ops.reproduce.results import (
    FINGERPRINT_PARTS,
    TEXT_PARTS,
    differing,
    of_format_2,
    of_other_adapter,
    other_fingerprint,
    result_of,
)
from tenure.ops.serving.server import Parts, running
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.opening import open_database
from tenure.verify.errors import OtherRequest, OtherResponse
from tenure.verify.transcripts import read_transcript

_MOST_SEQUENCES_AT_ONCE = 8


def load_and_rerun(
    given: Settings,
    receipt: Receipt,
    setup: ModelSetup | None,
    *,
    request: bytes,
    response: bytes,
    adapter: StoredAdapter | None,
) -> Json:
    """`setup` is what the log has of the server that answered, if the log is at hand."""
    if not isinstance(claim := claim_or_result(receipt, setup, request=request, response=response), Claim):
        return claim
    if refusal := of_other_adapter(receipt, adapter):
        return refusal
    from tenure.ops.loading.models import load  # imports torch

    logging.getLogger("tenure").setLevel(logging.ERROR)  # the pools are meant to be small
    room = {"adapter_pages": pages_for(adapter.rank) if adapter else 0}
    loaded = load(settings := settings_for(claim, given, setup).model_copy(update=room))

    async def run() -> Json:
        async with fresh_server(settings, loaded, adapter) as server:
            return await server.rerun(claim)

    return uvloop.run(run())


def claim_or_result(receipt: Receipt, setup: ModelSetup | None, *, request: bytes, response: bytes) -> Claim | Json:
    """Returns a result if no model is needed to find it."""
    try:
        return read_claim(receipt, request, response) or of_format_2(receipt, setup)
    except (OtherRequest, OtherResponse) as error:
        return result_of(receipt, "other_request" if isinstance(error, OtherRequest) else "other_response", str(error))


def settings_for(claim: Claim, given: Settings, setup: ModelSetup | None = None) -> Settings:
    """The receipt's model and precision, unless others were given, with pools that just hold its response."""
    named, chosen = claim.computed_with, given.model_fields_set
    source = named.repository or (setup and setup.settings["model"])
    if not (source or "model" in chosen):
        raise BadSettings(
            f"The receipt names no repository, because the server read {claim.receipt.model!r} from a folder. Give "
            "--model, with a hub name or a folder that has the same weights."
        )
    same: Json = {"dtype": named.dtype, "quantize": named.quantize}
    if "model" not in chosen or given.model == source:
        same |= {"model": source, "revision": named.commit}
    if not chosen & {"device", "kernels"}:
        if named.arithmetic.isdecimal():  # a version of docs/arithmetic.md, which a GPU does not follow
            same |= {"device": "cpu", "kernels": "native"}
        elif named.arithmetic.startswith("reference"):
            same |= {"device": "cpu", "kernels": "reference"}
    try:
        same = Settings(**same).model_dump(exclude_unset=True, exclude=chosen)
    except ValidationError as error:
        raise BadReceipt(f"`{error.errors()[0]['loc'][0]}` is not a known precision") from error
    settings = given.model_copy(update=same)

    positions = read_config(ModelFiles.locate(settings.model, settings.revision)).architecture.positions
    tokens = min(claim.longest_sequence, positions) + settings.page_size
    return settings.model_copy(
        update={"prefill_pool_tokens": tokens, "context_window": None, "speculate": "off", "draft_model": None}
        | {"decode_pool_tokens": tokens * min(len(claim.conditions.choices), _MOST_SEQUENCES_AT_ONCE)}
        | {"prefill_pool_states": 1, "decode_pool_states": None}
        | {"prefill_tensor_parallel": None, "decode_tensor_parallel": None, "models": ()}
    )


@dataclass(frozen=True)
class FreshServer:
    _service: Service
    _source: str  # the hub name or the folder that its model came from
    _own: ComputedWith
    _adapter: StoredAdapter | None

    async def rerun(self, claim: Claim) -> Json:
        """Only one may run at a time."""
        receipt, conditions = claim.receipt, claim.conditions
        if parts := differing(FINGERPRINT_PARTS, claim.computed_with, self._own):
            return other_fingerprint(receipt, parts)
        if refusal := of_other_adapter(receipt, self._adapter):
            return refusal

        # These matter only if they change the prompt or the text. A completion, for one, has no use for the template.
        causes = differing(TEXT_PARTS, claim.computed_with, self._own)
        if not causes and conditions.build != build_id():
            causes = {"build": f"Use the build that answered, {conditions.build}. This one is {build_id()}."}
        try:
            answer, events = await self._answer(claim)
        except ApiError as error:
            if error.status >= 500:
                raise OSError(f"The request could not be run again: {error}") from error
            cause = {"prompt": "So the receipt does not describe this request's prompt."}
            return other_fingerprint(receipt, causes or cause, [f"The request is refused here. {error}"])

        result = self._compare(claim, answer, events)
        # Another build may write the same grammar in other words, and that is a part of the prompt's digest.
        is_excused = "build" in causes and result["result"] == "identical"
        if answer.binder.input_digest.hex() != conditions.prompt_digest and not is_excused:
            cause = {
                "prompt": "Either the server gave the model something else, or a number in a tool's schema was saved "
                "in another spelling, such as 1 for 1.0."
            }
            causes = causes if causes and "build" not in causes else cause | causes
            return other_fingerprint(receipt, causes, ["The request does not give the prompt that it gave then."])
        if result["result"] == "differs" and result["first_difference"] is None and causes:
            problem = "The request gives the receipt's tokens, but another body."
            return other_fingerprint(receipt, causes, [problem], expected=events)
        if result["result"] == "identical" and receipt.fingerprint != self._service.models.find().fingerprint:
            cause = {
                "fingerprint": "The receipt contradicts itself: its fingerprint is not that of the parts it names."
            }
            return other_fingerprint(receipt, cause)
        return result

    async def _answer(self, claim: Claim) -> tuple[Answer, list[Json]]:
        answer, recording = Answer(claim.route, claim.request, bytes.fromhex(claim.receipt.salt or "")), Recording()
        caller = Caller("reproduce", "_reproduce")
        adapter = self._adapter and Adapter(None, None, self._adapter.digest, self._adapter.rank)
        first_run = claim.first_run._replace(adapter=adapter or None)
        with Exchange(self._service, caller, claim.route.operation, {}, first_run) as exchange:
            await answer.send(exchange, recording)
        return answer, read_transcript(recording.data, claim.route.path, is_streamed=answer.is_streamed).events

    def _compare(self, claim: Claim, answer: Answer, events: list[Json]) -> Json:
        """The receipt's digests only say where a difference is. A response is cleared by its body alone."""
        receipt, binder, model = claim.receipt, answer.binder, self._described()
        is_cut, unfinished = answer.is_streamed and bool(receipt.prefix_digests), []
        for choice, (trail, served) in enumerate(zip(binder.trails, claim.conditions.choices, strict=True)):
            index = trail.first_difference(served)
            if index is None and len(trail.tokens) > served.tokens:
                unfinished.append(choice)
                index = None if is_cut and not served.hit_limit else served.tokens
            if index is not None and claim.route.task != "generate":
                explanation = f"The result for input {choice} is not what the request gives alone, from {model}."
                return result_of(receipt, "differs", explanation, first_difference=0, choice=choice, expected=events)
            if index is not None:
                spell = self._service.models.find().vocabulary.spelling
                token = b"".join(map(spell, trail.tokens[index : index + 1])).decode(errors="replace")
                explanation = f"Token {index} of choice {choice} is not what the request gives alone, from {model}."
                place = {"first_difference": index, "choice": choice}
                return result_of(receipt, "differs", explanation, **place, expected_token=token, expected=events)

        sent = without_error(claim.events, claim.route.framing) if is_cut else claim.events
        if not sent:
            return result_of(receipt, "other_response", "The response holds no output, so there is nothing to compare.")
        compared, tokens = matching(sent, events, unfinished), sum(len(trail.tokens) for trail in binder.trails)
        if not compared or (compared == "start" and not is_cut):
            explanation = f"The receipt's tokens are those that {model} gives, but the body that was sent is not."
            return result_of(receipt, "differs", explanation, expected=events)
        if compared == "start":
            explanation = (
                f"The stream was cut. Its {len(sent)} events are the start of what the request gives alone, from "
                f"{model}, so no neighbour touched them."
            )
        elif not any(trail.tokens or trail.has_scores for trail in binder.trails):
            explanation = "The response is the same, but it has no token, so it shows nothing about the model."
            return result_of(receipt, "identical", explanation, compared="nothing")
        else:
            size = f"of {tokens} tokens" if claim.route.task == "generate" else f"for {len(binder.trails)} inputs"
            explanation = (
                f"Alone, the request gives the same response, {size}, from {model}. So no neighbour touched it."
            )
        return result_of(receipt, "identical", explanation, compared=compared)

    def _described(self) -> str:
        """The model as this machine found it, and not as the receipt names it."""
        own = self._own
        commit = f" at the commit {own.commit}" if own.commit else ""
        weights = f" with {own.quantization} weights" if own.quantization else ""
        adapter = f", under the adapter {self._adapter.digest}" if self._adapter else ""
        return f"{self._source}{commit} in {own.dtype}{weights}{adapter}"


@asynccontextmanager
async def fresh_server(
    settings: Settings, loaded: Loaded[ModelRuntime], adapter: StoredAdapter | None = None
) -> AsyncIterator[FreshServer]:
    with tempfile.TemporaryDirectory(prefix="tenure-reproduce-") as folder:
        storage = {"data_dir": Path(folder), "database_url": None, "checkpoint_dir": None, "archive_dir": None}
        alone = {"prefix_cache_seconds": 0, "recheck_share": 0, "ray": None, "witness": (), "max_requests": 1024}
        settings = settings.model_copy(update=storage | alone)
        with open_database(settings, create=True) as database:
            source = (lambda _: adapter.data) if adapter else None
            async with running(Parts(settings, [loaded], database, adapter_source=source)) as service:
                yield FreshServer(service, settings.model, computed_with(settings, loaded), adapter)
