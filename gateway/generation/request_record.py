"""Writes one request into the audit log: that it was made, and then its binding and its outcome."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from tenure.engine.api import Adapter, Submission
from tenure.engine.audit.receipts.binder import Binder
from tenure.engine.audit.receipts.bindings import SamplingDefaults, sealed
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.facts import Outcome, OutcomeFact, RequestFact, note
from tenure.engine.audit.records.notes import AdapterRequested
from tenure.engine.audit.writing import LogWriter
from tenure.gateway.generation.choice import Delta
from tenure.gateway.generation.request import Generation
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.tenancy.usage import Usage


class Ending(NamedTuple):
    outcome: Outcome
    code: str | None
    usage: Usage


class RequestRecord:
    def __init__(self, log: LogWriter, digests: Digests, tenant_salt: str, fact: RequestFact) -> None:
        """`fact` has what is known when the request arrives. The rest is added until `begin` logs it."""
        self.key = fact.request
        self.has_begun = False
        self.binder: Binder | None = None
        self.ending: Ending | None = None  # set once the outcome is in the log
        self._log = log
        self._digests = digests
        self._salt = tenant_salt
        self._fact = fact
        self._adapter: Adapter | None = None

    def note_model(self, name: str, adapter: Adapter | None) -> None:
        self._adapter = adapter
        self._fact = self._fact._replace(model=name)

    def note_generation(self, generation: Generation) -> None:
        user = self._digests.user(self._salt, generation.user) if generation.user else None
        self._fact = self._fact._replace(user_digest=user, prompt_tokens=sum(map(len, generation.prompts)))

    def note_reservation(self, tokens: int, submissions: Sequence[Submission]) -> None:
        lengths = json.dumps([len(each.prompt) for each in submissions]) if len(submissions) > 1 else None
        self._fact = self._fact._replace(reserved_tokens=tokens, sequences=lengths)

    def begin(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            self._log.append(self._fact)
            if adapter := self._adapter:
                self._log.append(note(AdapterRequested(digest=adapter.digest, tenant=adapter.pseudonym), self.key))

    def begin_binding(
        self, binder: Binder, generation: Generation, model: ServedModel, seed: int, defaults: SamplingDefaults
    ) -> None:
        grammar, tag_tokens = generation.sampling.grammar, generation.style.tag_tokens
        given = generation.prompts, grammar and grammar.source, sorted(tag_tokens), sorted(model.end_tokens)
        choices, logprobs = len(generation.prompts) * generation.choices, generation.sampling.logprobs is not None
        binder.begin(given, model.fingerprint, seed, defaults, choices=choices, logprobs=logprobs)
        binder.adapter = model.adapter.digest if model.adapter else None
        self.binder = binder

    def bind(self, deltas: Sequence[Delta], events: Sequence[bytes]) -> None:
        if self.binder:
            for delta in deltas:
                samples = (sample for _, sample in delta.samples)
                self.binder.trails[delta.choice].add(
                    samples, delta.scores or delta.vector, hit_limit=delta.finish == "length"
                )
            self.binder.add(events)

    def end(self, ending: Ending, delivered_tokens: int) -> None:
        outcome, code, usage = ending
        self.begin()
        if self.binder:
            binding, request_id = self.binder.binding(completed=outcome is Outcome.COMPLETED), self._fact.request_id
            self._log.append(
                sealed(binding, self._digests, tenant_salt=self._salt, request=self.key, request_id=request_id)
            )
        counts = usage.completion_tokens, delivered_tokens, usage.prompt_tokens, usage.cached_tokens
        self._log.append(OutcomeFact(self.key, outcome.value, code, *counts))
        self.ending = ending
