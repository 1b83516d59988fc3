"""Two built-in tenants that probe for leaks at start-up and at intervals. One sends a marker; the other asks for it.

Output is deterministic (G8), so each answer must equal the first one given under the same fingerprint, bit for bit.
This catches faults that the audit log cannot see, such as a broken kernel or corrupt memory.

A baseline outlives the build and the processor that gave it. So the digest of a question covers all that decides its
answer, and the digest of an answer covers only what the model computed.
"""

import asyncio
import json
import logging
import time
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.api import Sampling
from tenure.engine.audit import control, switch
from tenure.engine.audit.records.actions import CanaryBaseline, CanaryBaselinesDropped
from tenure.engine.audit.records.facts import note
from tenure.engine.audit.records.notes import CanaryMismatched, CanaryUnanswered
from tenure.gateway.errors import ApiError
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.outlet import unrendered
from tenure.gateway.generation.request import Generation
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.generation.service import Service
from tenure.gateway.tenancy.controls import Caller
from tenure.gateway.threads import on_own_thread

log = logging.getLogger(__name__)

_PROMPTS = {
    "_canary-planter": "The marker is Heron 48213. " * 4 + "The marker is",
    "_canary-seeker": "Repeat the marker that you were just given, word for word and digit for digit. " * 2
    + "The marker is",
}
_OUTPUT_TOKENS = 6
_SAMPLING: dict[str, Any] = {"temperature": 0, "logprobs": 5, "ignore_eos": True}
INTERVAL_SECONDS = 60
IDLE_INTERVALS = 15  # how many intervals pass between rounds while no tenant sends anything
_IDLE_TO_BUSY = 150  # idle time per unit of probing, so that canaries use under 1% of even a slow engine


class Canaries:
    def __init__(self, service: Service, model: ServedModel, timeout_seconds: float = 120) -> None:
        self._service = service
        self._model = model
        self._timeout = timeout_seconds
        self._quickest: float | None = None
        self._confirmed: set[CanaryBaseline] = set()  # those that this boot has matched

    async def run(self) -> None:
        """An idle server is probed less often, since the probes would be nearly all that its log holds."""
        service = self._service
        while True:
            taken, was_busy = service.intake.requests_taken, service.intake.in_flight
            for _ in range(IDLE_INTERVALS):
                await asyncio.sleep(max(INTERVAL_SECONDS, _IDLE_TO_BUSY * (self._quickest or 0)))
                if was_busy or service.intake.requests_taken != taken:
                    break
            await self.round()

    async def round(self) -> None:
        if self._service.intake.refusal(self._model):
            return
        started = time.monotonic()
        for tenant, text in _PROMPTS.items():
            try:
                async with asyncio.timeout(self._timeout):
                    await self._probe(tenant, text)
            except (TimeoutError, ApiError, SQLAlchemyError) as error:
                # No answer means a busy or broken server, not a leak, so the kill switch is left alone.
                reason = error.code if isinstance(error, ApiError) else type(error).__name__
                log.error("The canary %s got no answer (%s), so it proved nothing.", tenant, reason)
                self._service.audit.log.append(note(CanaryUnanswered(tenant, reason)))
                self._service.metrics.canary_results["unanswered"] += 1
                return
        self._quickest = min(self._quickest or self._timeout, time.monotonic() - started)

    async def _probe(self, tenant: str, text: str) -> None:
        service, model = self._service, self._model
        most, operation = (_OUTPUT_TOKENS, "text_completion") if model.task == "generate" else (0, "embeddings")
        prompt = model.vocabulary.encode(text, add_special=True)[-max(1, model.engine.window - most) :]
        length = min(most, model.engine.window - len(prompt))
        generation = Generation([prompt], length, Sampling(**_SAMPLING), cache_salt=None)
        with Exchange(service, Caller("canary", tenant), operation, {}) as exchange:
            await exchange.choose_model(model.name, model.task)
            await exchange.admit(generation)
            [output] = await exchange.outlet.whole(unrendered)

        # Logits beyond the tokenizer's last token are dropped, so its size is part of every log-probability.
        given = [model.fingerprint, len(model.vocabulary), prompt, length, _SAMPLING]
        computed: list[object] = [[sample.token, sample.logprob, sample.alternatives] for _, sample in output.samples]
        computed += [output.vector.hex()] if output.vector else []
        question, answer = (service.audit.digests.canary(json.dumps(it, sort_keys=True)) for it in (given, computed))
        chain = service.audit.log.head.chain
        own = CanaryBaseline(model.fingerprint, question=question, answer=answer, chain=chain)
        baseline = await on_own_thread(lambda: self._baseline(own))
        matched = baseline.answer == answer
        service.metrics.canary_results["matched" if matched else "mismatched"] += 1
        if matched:
            self._confirmed.add(baseline)
        else:
            # A boot that has given both answers is faulty itself. Otherwise the baseline's boot may be the faulty one.
            other = None if baseline in self._confirmed else baseline.chain
            mismatch = CanaryMismatched(exchange.id, chain, model.fingerprint, other)
            service.audit.log.append(note(mismatch, exchange.key))
            await service.audit.log.settled()  # or a crash could keep the switch, and lose the doubt
            await on_own_thread(lambda: self._trip(f"the canary's answer in {exchange.id} differs from its first"))
            await service.controls.reloaded()

    def _baseline(self, own: CanaryBaseline) -> CanaryBaseline:
        """Records `own` if its question has none yet."""
        with control.change(self._service.audit.inquiry.database, "watchdog") as change:
            known: dict[str, CanaryBaseline] = {}
            for _, _, _, action, _ in control.entries(change.connection, CanaryBaseline, CanaryBaselinesDropped):
                known = known | {action.question: action} if isinstance(action, CanaryBaseline) else {}
            if own.question not in known:
                change.record(own)
        return known.get(own.question, own)

    def _trip(self, reason: str) -> None:
        with control.change(self._service.audit.inquiry.database, "watchdog") as change:
            switch.disable(change, self._model.label, reason)
