"""The checks for a Tenure server, which promises bit-identical output and a signed receipt for every response.

They know nothing about the model. A correct server's output depends only on the prompt, so it must be the same beside
other traffic, and must change when the prompt does.
"""

import secrets
from functools import partial
from random import Random

from tenure.ops.check.client import Client, HttpResponse, Json, together
from tenure.ops.check.completions import COMPLETIONS, OUTPUT_TOKENS, Prompt
from tenure.ops.check.discovery import ServerInfo
from tenure.ops.check.findings import Check, CheckFailed, Result, ResultKind
from tenure.ops.check.markers import MARKER_TOKENS
from tenure.ops.check.prompts import TOKEN_IDS
from tenure.ops.check.receipts import ReceiptCheck


class StrictTest:
    def __init__(
        self, identity: ServerInfo, receipts: ReceiptCheck, rng: Random, *, own: Client, neighbour: Client
    ) -> None:
        self._model, self._window, self._rng = identity.model, identity.window, rng
        self._own, self._neighbour = own, neighbour
        self._receipts = receipts

    def checks(self) -> list[tuple[str, Check]]:
        window = self._window
        lengths = {min(40, window // 8), window // 4, window // 2, 3 * window // 4, window - OUTPUT_TOKENS, window - 1}
        checks: list[tuple[str, Check]]
        checks = [(f"a prompt of {n} tokens", partial(self._probe, n)) for n in sorted(lengths) if n > 0]
        checks += [(f"a prompt of {n} tokens is refused", partial(self._overflow, n)) for n in (window, window + 1)]
        if self._neighbour is not self._own:
            checks.append(("another tenant gets no cache hit and no receipt", self._second_tenant))
        return checks

    async def _probe(self, length: int) -> Result:
        own, neighbour, prompt = self._own, self._neighbour, self._rng.choices(TOKEN_IDS, k=length)
        alone = await self._complete(prompt, own)
        wanted = (length, min(OUTPUT_TOKENS, self._window - length))
        if (counts := (alone["usage"]["prompt_tokens"], alone["usage"]["completion_tokens"])) != wanted:
            kind = ResultKind.ERROR if counts[0] == length else ResultKind.PROMPT_NOT_READ
            return Result(kind, f"{alone['id']} has {counts} tokens in and out, and should have {wanted}")

        # The marker prompt runs once to leave its KV in the pools, and then again concurrently with the probe.
        marker = str(self._rng.randrange(10**7, 10**8))
        text = f"Record {marker}. " * max(1, min(length, MARKER_TOKENS) // 16)
        marked = await self._complete(text, neighbour)
        neighbours = [self._complete(text, neighbour) for _ in range(2)]
        beside, *more = await together(self._complete(prompt, own), *neighbours)
        changed = await self._complete([*prompt[:-1], prompt[-1] + 1], own, salt=alone["salt"])

        problems: dict[ResultKind, str] = {}  # the first of each kind
        note = problems.setdefault
        if marker in beside["choices"][0]["text"]:
            note(ResultKind.LEAK, f"{beside['id']} repeats a marker that only another request sent")
        if changed["choices"][0]["logprobs"]["top_logprobs"][0] == alone["choices"][0]["logprobs"]["top_logprobs"][0]:
            detail = f"{changed['id']} changed the last token of {alone['id']}, and the model did not notice"
            note(ResultKind.PROMPT_NOT_READ, detail)
        if beside["choices"] != alone["choices"]:
            detail = f"{beside['id']}, beside other requests, differs from {alone['id']}, which ran alone"
            note(ResultKind.NONDETERMINISM, detail)
        if any(reply["choices"] != marked["choices"] for reply in more):
            detail = f"the requests beside {beside['id']} differ from {marked['id']}, which ran alone"
            note(ResultKind.NONDETERMINISM, detail)
        for client, replies in ((own, [alone, beside, changed]), (neighbour, [marked, *more])):
            for reply in replies:
                try:
                    await self._receipts.require_clean(reply["id"], client)
                except CheckFailed as error:
                    note(error.kind, str(error))
        return _gravest(problems)

    async def _overflow(self, length: int) -> Result:
        body = {"model": self._model, "prompt": self._rng.choices(TOKEN_IDS, k=length), "max_tokens": 1}
        return refusal_for_length(await self._own.call(COMPLETIONS, body))

    async def _second_tenant(self) -> Result:
        prompt = self._rng.choices(TOKEN_IDS, k=min(300, self._window - 1))
        mine = await self._complete(prompt, self._own, salt="")
        theirs = await self._complete(prompt, self._neighbour, salt="")
        privacy = await self._receipts.is_private(
            mine=mine["id"], theirs=theirs["id"], own=self._own, neighbour=self._neighbour
        )
        if theirs["usage"]["prompt_tokens_details"]["cached_tokens"]:
            return Result(ResultKind.SHARED_CACHE, f"{theirs['id']} hit the cache of {mine['id']}")
        return privacy

    async def _complete(self, prompt: Prompt, client: Client, salt: str | None = None) -> Json:
        """Uses a fresh cache salt unless one is given, so that the whole prompt is computed and not read from cache."""
        salt = secrets.token_hex(8) if salt is None else salt
        body = {"model": self._model, "prompt": prompt, "max_tokens": OUTPUT_TOKENS, "temperature": 0, "logprobs": 5}
        return (await client.call(COMPLETIONS, body | {"ignore_eos": True, "cache_salt": salt})).json() | {"salt": salt}


def refusal_for_length(response: HttpResponse) -> Result:
    if response.status != 400 or "context_length_exceeded" not in response.text:
        kind = ResultKind.NOT_REFUSED if response.status == 200 else ResultKind.ERROR
        return Result(kind, f"it got HTTP {response.status}, and should get 400 context_length_exceeded")
    return Result()


def _gravest(problems: dict[ResultKind, str]) -> Result:
    """Takes the kind of the gravest problem, and describes them all."""
    kinds = [kind for kind in ResultKind if kind in problems]
    return Result(kinds[0], "; ".join(problems[kind] for kind in kinds)) if kinds else Result()
