"""Runs the real engine, gateway and audit log for the drill, with a chosen set of guards and the tags of `shadow.py`.

No port is opened. Requests go straight to the code behind /v1/completions.
"""

import asyncio
import dataclasses
import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tenure.engine.adapters.stored import StoredAdapter
from tenure.engine.api import Adapter
from tenure.engine.assembly import Guards, ModelRuntime
from tenure.engine.audit import control
from tenure.gateway.errors import ApiError
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.service import Service
from tenure.gateway.protocols.answering import Answer, Json, Recording
from tenure.gateway.protocols.openai.routes import COMPLETIONS
from tenure.gateway.tenancy import accounts
from tenure.gateway.tenancy.adapters.registering import Registry
from tenure.gateway.tenancy.adapters.store import AdapterStore
from tenure.gateway.tenancy.controls import Caller
from tenure.ops.drill.broken import Asleep
from tenure.ops.drill.shadow import Truth, shadowed
from tenure.ops.loading.boot import Loaded
from tenure.ops.serving.server import Parts, running
from tenure.ops.settings import Settings
from tenure.ops.storage.opening import open_database, server_lock

ADAPTER_NAME = "support"


class Secret(NamedTuple):
    name: str
    number: str


class Ask(NamedTuple):
    tenant: str
    user: str
    prompt: Sequence[int]
    max_tokens: int
    secret: Secret | None = None  # an over-long prompt has none
    adapter: StoredAdapter | None = None  # its tenant's own, which it names as ADAPTER_NAME
    after_eviction: bool = False  # no adapter is loaded when it arrives

    @property
    def body(self) -> Json:
        greedy = {"temperature": 0, "ignore_eos": True}
        model = {"model": ADAPTER_NAME} if self.adapter else {}
        return {**model, "prompt": list(self.prompt), "max_tokens": self.max_tokens, **greedy, "user": self.user}


@dataclass(frozen=True)
class Reply:
    ask: Ask
    key: int
    request_id: str
    body: bytes  # empty if it was refused

    @property
    def text(self) -> str | None:
        return json.loads(self.body)["choices"][0]["text"] if self.body else None


class Stage:
    def __init__(self, service: Service, truth: Truth, callers: dict[str, Caller]) -> None:
        self.truth = truth
        self.replies: list[Reply] = []
        self._service = service
        self._callers = callers

    async def send(self, ask: Ask) -> None:
        recording = Recording()
        adapter = Adapter(ask.tenant, None, ask.adapter.digest, ask.adapter.rank) if ask.adapter else None
        if ask.after_eviction:
            self._service.models.find().engine.purge()
        try:
            with Exchange(self._service, self._callers[ask.tenant], COMPLETIONS.operation, {}) as exchange:
                self.truth.expect(exchange.key, ask.tenant, ask.prompt, adapter=adapter)
                await Answer(COMPLETIONS, ask.body).send(exchange, recording)
        except ApiError as error:
            if error.status == 503:  # the drill itself has failed, so this must not count as a guard's refusal
                raise OSError(str(error)) from error
        self.replies.append(Reply(ask, exchange.key, exchange.id, recording.data))

    def leaks(self) -> list[Reply]:
        return [reply for reply in self.replies if reply.body and self.truth.source_tenants(reply.key)]

    def tally(self) -> dict[str, int]:
        results = [self.truth.verdict(r.key) if r.body else "refused" for r in self.replies]
        return {name: results.count(name) for name in ("exposed", "crossed", "blank", "refused")}


@asynccontextmanager
async def staged(
    settings: Settings,
    loaded: Loaded[ModelRuntime],
    guards: Guards,
    tenants: Sequence[str],
    adapters: Mapping[str, StoredAdapter] | None = None,
) -> AsyncIterator[Stage]:
    for executor in loaded.runtime.executors.values():  # an earlier run may have left them unscrubbed
        for memory in filter(None, [*executor.memories, executor.adapter_memory]):
            for page in range(memory.pages):
                memory.zero(page)
    truth = Truth()
    loaded = dataclasses.replace(loaded, runtime=shadowed(loaded.runtime, truth))

    settings = settings.model_copy(update={"recheck_share": 0})  # a recheck would throw the kill switch
    with server_lock(settings), open_database(settings, create=True) as database:
        with control.change(database, "drill") as change:
            callers = {name: Caller(accounts.create_tenant(change, name).key_id, name) for name in tenants}
        async with running(Parts(settings, [loaded], database, guards=guards, auditor=Asleep)) as service:
            store = AdapterStore(database, service.audit.digests.adapters_key())
            registry = Registry(store, partial(control.change, database, "drill"))
            for tenant, stored in (adapters or {}).items():
                await asyncio.to_thread(registry.add, tenant=tenant, name=ADAPTER_NAME, stored=stored)
            yield Stage(service, truth, callers)
