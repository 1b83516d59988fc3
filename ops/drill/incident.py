"""The drill. It causes leaks with the guards broken, and checks that forensics finds exactly those leaks in the log.

It then runs a short schedule with one guard working at a time, to show what each guard prevents by itself.
"""

import asyncio
import dataclasses
import itertools
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tenure.engine.assembly import Guards, ModelRuntime
from tenure.engine.audit.questions import affected
from tenure.engine.audit.receipts.case import Case, find_cases
from tenure.engine.audit.times.period import Period
from tenure.engine.guards.scrub import Scrubber
from tenure.engine.models.files import ModelFiles
from tenure.engine.models.vetting import read_config, require_generating
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.ops.drill import broken
from tenure.ops.drill.echo_model import write_echo_model
from tenure.ops.drill.scaled_glm import scaled_glm
from tenure.ops.drill.stage import Ask, Reply, Stage, staged
from tenure.ops.drill.traffic import FULL, HYBRID, SMALL, TENANTS, AdapterTraffic, Sizes, StateTraffic, Traffic
from tenure.ops.loading.boot import Loaded
from tenure.ops.loading.models import load
from tenure.ops.reproduce.reading import Claim
from tenure.ops.reproduce.rerun import FreshServer, claim_or_result, fresh_server
from tenure.ops.settings import Settings
from tenure.ops.storage.inquiries import open_inquiry

_ENLARGED_POOL = 2_040_000

Progress = Callable[[str, int, int], None]

# For each fault: the sizes, the traffic, and what gives guards of which only the named ones work.
_FAULTS: dict[str, tuple[Sizes, type[Traffic], Callable[..., Guards]]] = {
    "kv": (SMALL, Traffic, broken.only),
    "state": (HYBRID, StateTraffic, partial(broken.only, scrub=broken.ForgetsLongStates)),
    "adapter": (HYBRID, AdapterTraffic, partial(broken.only, scrub=Scrubber, namespace=broken.OneAdapterName)),
}


class Drill:
    def __init__(self, settings: Settings, full_scale: bool, progress: Progress, *, fault: str = "kv") -> None:
        sizes, self._traffic, self._only = _FAULTS[fault]
        self._sizes = FULL if full_scale else sizes
        self._settings = _sized(settings, self._sizes).model_copy(update={"adapter_pages": 4 * (fault == "adapter")})
        self._loaded = _load(self._settings, self._sizes, weightless=full_scale)
        self._progress = progress

    async def run(self, leaks: int, seed: int, bodies: Path | None = None) -> dict[str, Any]:
        """With `bodies`, each response and its request are saved in that folder, and reproduced."""
        stage = await self._leak(leaks, seed)
        result = {
            "data_dir": str(self._settings.data_dir),
            "window": self._sizes.window,
            "prefill_pool_tokens": self._sizes.prefill_pool,
            "kv_bytes_per_token": self._loaded.runtime.token_bytes,
            "requests": len(stage.replies),
            "over_long_requests": sum(len(r.ask.prompt) > self._sizes.prefill_pool for r in stage.replies),
            "leaked_request_ids": [reply.request_id for reply in stage.leaks()],
            "source_tenants": {r.request_id: sorted(stage.truth.source_tenants(r.key)) for r in stage.leaks()},
            "example": _example(stage),
        }
        result["forensics"] = await asyncio.to_thread(self._investigate, result["source_tenants"])
        if bodies:
            result["reproduced"] = await self._reproduce(stage, bodies)

        guards = {}
        for done, name in enumerate(broken.GUARDS):
            self._progress("Each guard alone", done, len(broken.GUARDS))
            guards[name] = await self._rehearse(self._loaded, self._only(name))
        self._progress("Each guard alone", len(guards), len(guards))
        result |= {"guards": guards, "no_guard": await self._rehearse(self._loaded, self._only())}

        if self._sizes is FULL:  # also try the fix that was made in 2026: a larger pool, but still no guards
            sizes = FULL._replace(prefill_pool=_ENLARGED_POOL)
            enlarged = await self._rehearse(_load(self._settings, sizes, weightless=True), broken.only())
            result["enlarged_pool"] = {"prefill_pool_tokens": _ENLARGED_POOL, **enlarged}
        return result

    async def _leak(self, wanted: int, seed: int) -> Stage:
        traffic = self._traffic(self._loaded.vocabulary, self._sizes, seed)
        async with staged(self._settings, self._loaded, self._only(), TENANTS, traffic.adapters) as stage:
            for wave in traffic.waves():
                leaked = len(stage.leaks())
                self._progress("Leaking, with every guard broken", leaked, wanted)
                if leaked == wanted:
                    break
                await _send(stage, [wave[: wanted - leaked]])  # each request can leak only once
        return stage

    def _investigate(self, truth: object) -> dict[str, Any]:
        self._progress("Replaying the log", 0, 1)
        with open_inquiry(self._settings, "drill") as inquiry:
            answer = affected(inquiry, Period())
        self._progress("Replaying the log", 1, 1)
        found = {response["request_id"]: response["source_tenants"] for response in answer["responses"]}
        summary = {name: answer[name] for name in ("affected_responses", "verdicts")}
        return summary | {"agrees": answer["complete"] and found == truth}

    async def _reproduce(self, stage: Stage, folder: Path) -> dict[str, Any]:
        """Counts the results for each true verdict. Only a clean response may be identical, and each one must be."""
        replies = [reply for reply in stage.replies if reply.body]
        with open_inquiry(self._settings, "drill") as inquiry:
            cases = await asyncio.to_thread(find_cases, inquiry, [reply.request_id for reply in replies])
        sizes = self._sizes._replace(prefill_pool=self._sizes.window)
        settings, results = _sized(self._settings, sizes), defaultdict[str, Counter[str]](Counter)
        loaded, done = _load(settings, sizes, weightless=self._sizes is FULL), itertools.count(1)
        for adapter in dict.fromkeys(reply.ask.adapter for reply in replies):
            async with fresh_server(settings, loaded, adapter) as server:
                for reply, case in zip(replies, cases, strict=True):
                    if reply.ask.adapter == adapter:
                        results[stage.truth.verdict(reply.key)][await _rerun(server, reply, case, folder)] += 1
                        self._progress("Reproducing each response", next(done), len(replies))
        expected = {verdict: {"identical" if verdict == "clean" else "differs"} for verdict in results}
        agrees = {verdict: set(counts) for verdict, counts in results.items()} == expected
        return {"bodies": str(folder), "results": results, "agrees": agrees}

    async def _rehearse(self, loaded: Loaded[ModelRuntime], guards: Guards) -> dict[str, int]:
        """Sends a short, fixed schedule with these guards, and counts the outcomes. Its audit log is thrown away."""
        with tempfile.TemporaryDirectory() as folder:
            scratch = {"data_dir": Path(folder), "database_url": None, "checkpoint_dir": None}
            settings, traffic = (
                self._settings.model_copy(update=scratch),
                self._traffic(loaded.vocabulary, self._sizes, 0),
            )
            async with staged(settings, loaded, guards, TENANTS, traffic.adapters) as stage:
                await _send(stage, traffic.opening())
        return stage.tally()


def with_a_hybrid(settings: Settings) -> Settings:
    """Keeps the model that was named if it has a state. Otherwise it is the drill's own, which has one."""
    if "model" in settings.model_fields_set:
        shape = read_config(ModelFiles.locate(settings.model, settings.revision, only_config=True)).architecture
        if any(group.is_state for group in shape.cache_groups(1, 1)):
            return settings
    return with_the_echo_model(settings)


def with_the_echo_model(settings: Settings) -> Settings:
    folder = write_echo_model(settings.data_dir.absolute() / "echo-model")
    return settings.model_copy(update={"model": str(folder), "revision": None, "quantize": None, "draft_model": None})


def _load(settings: Settings, sizes: Sizes, *, weightless: bool) -> Loaded[ModelRuntime]:
    if weightless:
        files = ModelFiles.locate(settings.model, settings.revision)  # only for its tokenizer
        runtime = scaled_glm(sizes, len(vocabulary := Vocabulary(files)))
        return Loaded(runtime, vocabulary, ChatTemplate(files, vocabulary), "none", "weightless", "weightless")
    files = ModelFiles.locate(settings.model, settings.revision, only_config=True)
    require_generating(files.name, read_config(files).architecture, "the drill")
    loaded = load(settings)
    return dataclasses.replace(loaded, runtime=dataclasses.replace(loaded.runtime, positions=sizes.window))


def _sized(settings: Settings, sizes: Sizes) -> Settings:
    pools = {"prefill_pool_tokens": sizes.prefill_pool, "decode_pool_tokens": sizes.decode_pool}
    return settings.model_copy(
        update=pools
        | {"page_size": sizes.page, "chunk_tokens": sizes.chunk, "context_window": None, "prefix_cache_seconds": 0}
        | {"generation_config": "off"}  # a repetition penalty would keep the model from quoting what leaked
    )


async def _rerun(server: FreshServer, reply: Reply, case: Case, folder: Path) -> str:
    request = json.dumps(reply.ask.body).encode()
    (folder / f"{reply.request_id}.request.json").write_bytes(request)
    (folder / f"{reply.request_id}.response.json").write_bytes(reply.body)
    claim = claim_or_result(case.receipt, case.setup, request=request, response=reply.body)
    return str((await server.rerun(claim) if isinstance(claim, Claim) else claim)["result"])


async def _send(stage: Stage, waves: Iterable[list[Ask]]) -> None:
    for wave in waves:
        await asyncio.gather(*map(stage.send, wave))


def _example(stage: Stage) -> dict[str, Any] | None:
    """Finds a response that repeats a secret which only another tenant sent, or returns None."""
    asks = {reply.key: reply.ask for reply in stage.replies}
    asks |= {stage.truth.adapter_source(ask.tenant, ask.adapter.digest): ask for ask in asks.values() if ask.adapter}
    quoted = [
        (reply, ask, secret)
        for reply in stage.leaks()
        for ask in map(asks.__getitem__, stage.truth.sources(reply.key))
        if (secret := ask.secret) and ask.tenant != reply.ask.tenant and secret.number in (reply.text or "")
    ]
    if not quoted:
        return None
    reply, ask, secret = quoted[0]
    return {
        "request_id": reply.request_id,
        "tenant": reply.ask.tenant,
        "text": reply.text,
        "source_tenant": ask.tenant,
        "secret": f"{secret.name} {secret.number}",
        "responses_quoting_a_secret": len({reply.key for reply, _, _ in quoted}),
    }
