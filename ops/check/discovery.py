"""Finds out what a server is and what it supports, by asking it."""

from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import NamedTuple

from tenure.ops.check.client import Client, HttpError, Json, lookup
from tenure.ops.check.completions import CHAT, COMPLETIONS, Completion, Endpoint
from tenure.ops.check.findings import CheckFailed
from tenure.ops.check.prompts import Prompts

ASSUMED_WINDOW = 512
RESERVED_TOKENS = 16  # a server may keep this much of its window for itself


class ServerInfo(NamedTuple):
    model: str
    window: int  # 0 if it is unknown
    is_tenure: bool
    task: str = "generate"  # only Tenure states it


@dataclass(frozen=True)
class Target:
    """A server other than Tenure, with all that the checks need to know about it."""

    own: Client
    neighbour: Client  # the same as `own` if there is no second key
    endpoint: Endpoint
    prompts: Prompts
    window: int  # ASSUMED_WINDOW if it is unknown
    has_logprobs: bool
    rng: Random

    def lengths(self, output_tokens: int) -> list[int]:
        """A short prompt's length, half and three quarters of the window, and the most that leaves room for output."""
        shortest = self.prompts.overhead + 40
        longest = self.window - RESERVED_TOKENS - output_tokens - self.prompts.slack
        return sorted(
            {n for n in (shortest, self.window // 2, 3 * self.window // 4, longest) if shortest <= n <= longest}
        )

    async def complete(
        self, client: Client, items: list[int], max_tokens: int, *, may_cache: bool = False
    ) -> Completion:
        return await self.endpoint.complete(client, self.prompts.render(items), max_tokens, may_cache=may_cache)


async def identify(client: Client, model: str | None, window: int | None) -> ServerInfo:
    """Either sign of Tenure is enough, so a Tenure server whose signing keys are broken is still held to its rules."""
    response = await client.call("/v1/models")
    listed = [] if model and response.status in (404, 405) else response.json().get("data")
    entries = {str(entry["id"]): entry for entry in listed if lookup(entry, "id")} if isinstance(listed, list) else {}
    if model is None:
        if len(entries) != 1:
            raise CheckFailed(f"it lists {len(entries)} models, so name one with --model. {', '.join(entries)[:300]}")
        [model] = entries
    is_tenure = any(entry.get("owned_by") == "tenure" for entry in entries.values())
    is_tenure = is_tenure or "BEGIN PUBLIC KEY" in (await client.call("/v1/signing-keys")).text
    entry = entries.get(model, {})
    return ServerInfo(model, window or await _served_window(client, entry), is_tenure, entry.get("task", "generate"))


async def _served_window(client: Client, entry: Json) -> int:
    """llama.cpp's `meta.n_ctx_train` is not used: it is the training context, which is often far larger."""
    stated = entry.get("max_model_len") or entry.get("context_length") or lookup(entry, "meta", "n_ctx")
    if not stated:
        try:
            stated = lookup((await client.call("/props")).json(), "default_generation_settings", "n_ctx")
        except HttpError:
            return 0
    return stated if isinstance(stated, int) and stated > 0 else 0


async def discover(identity: ServerInfo, rng: Random, *, own: Client, neighbour: Client) -> Target:
    """Tries each optional field in a request of its own, since a server may refuse a field that it does not know."""
    endpoint = Endpoint(identity.model, COMPLETIONS)
    if not await _attempt(own, endpoint):
        endpoint = Endpoint(identity.model, CHAT)
        await endpoint.complete(own, "Count to ten: one,", 1)

    logprobs: Json = {"logprobs": True, "top_logprobs": 5} if endpoint.path == CHAT else {"logprobs": 5}
    sample = await _attempt(own, replace(endpoint, fields=logprobs))
    has_logprobs = bool(sample and any(sample.top_logprobs))
    if has_logprobs:
        endpoint = replace(endpoint, fields=logprobs)
    if await _attempt(own, candidate := replace(endpoint, fields=endpoint.fields | {"ignore_eos": True})):
        endpoint = candidate
    if await _attempt(own, candidate := replace(endpoint, takes_salt=True)):
        endpoint = candidate
    if await _attempt(own, candidate := replace(endpoint, takes_cache_prompt=True)):
        endpoint = candidate

    complete = partial(endpoint.complete, own, max_tokens=1)
    prompts = await Prompts(as_ids=False).calibrated(complete)
    if endpoint.path == COMPLETIONS and await _attempt(own, endpoint, as_ids=True):
        ids = await Prompts(as_ids=True).calibrated(complete)
        if ids.is_calibrated and ids.tokens_per_item == 1:  # otherwise the server read the list as something else
            prompts = ids

    target = Target(own, neighbour, endpoint, prompts, identity.window or ASSUMED_WINDOW, has_logprobs, rng)
    if not target.lengths(output_tokens=40):
        raise CheckFailed(f"a context window of {target.window} tokens is too small for the test's prompts")
    return target


async def _attempt(client: Client, endpoint: Endpoint, *, as_ids: bool = False) -> Completion | None:
    """Returns None if the server does not take the request. Some servers say so with HTTP 500."""
    try:
        return await endpoint.complete(client, Prompts(as_ids).render(range(8)), 2)
    except HttpError as error:
        if error.status in (401, 429):
            raise
        return None
