"""The checks for an embedding or reranking model of a Tenure server.

An input's vector or score must be the same in any batch and beside another tenant's, and must change when it does.
"""

import secrets
from functools import partial
from random import Random

from tenure.ops.check.client import Client, HttpResponse, Json, together
from tenure.ops.check.discovery import ServerInfo
from tenure.ops.check.findings import Check, Result, ResultKind
from tenure.ops.check.prompts import WORDS
from tenure.ops.check.receipts import ReceiptCheck
from tenure.ops.check.strict import refusal_for_length

_LEAST_TOKENS = 8  # room for a query, a word and the special tokens


class VectorTest:
    def __init__(
        self, identity: ServerInfo, receipts: ReceiptCheck, rng: Random, *, own: Client, neighbour: Client
    ) -> None:
        self._identity = identity
        self._receipts = receipts
        self._rng = rng
        self._own = own
        self._neighbour = neighbour

    def checks(self) -> list[tuple[str, Check]]:
        window = self._identity.window
        lengths = sorted(n for n in {min(40, window // 8), window // 2, window} if n >= _LEAST_TOKENS)
        checks: list[tuple[str, Check]] = [(f"an input of {n} tokens", partial(self._probe, n)) for n in lengths]
        checks.append((f"an input of over {window} tokens is refused", self._overflow))
        if self._neighbour is not self._own:
            checks.append(("another tenant gets no receipt", self._second_tenant))
        return checks

    async def _probe(self, length: int) -> Result:
        text, others = self._text(length), [self._text(self._rng.randint(1, length)) for _ in range(4)]
        alone = await self._ask(self._own, [f"{text} sun"], length)
        if (tokens := alone["usage"]["prompt_tokens"]) != length:
            return Result(ResultKind.PROMPT_NOT_READ, f"{alone['id']} has {tokens} tokens, and should have {length}")
        batch = [*others, f"{text} sun", f"{text} tax"]
        beside, theirs = await together(self._ask(self._own, batch, length), self._ask(self._neighbour, others, length))
        for client, reply in ((self._own, alone), (self._own, beside), (self._neighbour, theirs)):
            await self._receipts.require_clean(reply["id"], client)
        *rest, same, changed = _outputs(beside)
        if changed == same:
            return Result(
                ResultKind.PROMPT_NOT_READ, f"{beside['id']} changed a last word, and the model did not notice"
            )
        if [same] != _outputs(alone) or rest != _outputs(theirs):
            detail = f"{beside['id']} differs from {alone['id']} or {theirs['id']}, which had some of its inputs"
            return Result(ResultKind.NONDETERMINISM, detail)
        return Result()

    async def _overflow(self) -> Result:
        return refusal_for_length(await self._call(self._own, [self._text(self._identity.window + 1)], None))

    async def _second_tenant(self) -> Result:
        mine, theirs = [(await self._ask(client, ["sun"], -1))["id"] for client in (self._own, self._neighbour)]
        return await self._receipts.is_private(mine=mine, theirs=theirs, own=self._own, neighbour=self._neighbour)

    def _text(self, words: int) -> str:
        return " ".join(self._rng.choices(WORDS, k=words))

    async def _ask(self, client: Client, texts: list[str], length: int) -> Json:
        return (await self._call(client, texts, length)).json()

    async def _call(self, client: Client, texts: list[str], length: int | None) -> HttpResponse:
        """A text is cut at its start, which gives it an exact length without the server's tokenizer."""
        body: Json = {"model": self._identity.model, "cache_salt": secrets.token_hex(8)}
        body |= {"truncate_prompt_tokens": length, "truncation_side": "left"}
        if self._identity.task == "rerank":
            return await client.call("/v1/rerank", body | {"query": "sky", "documents": texts})
        return await client.call("/v1/embeddings", body | {"input": texts})


def _outputs(reply: Json) -> list[object]:
    """In the order of the inputs."""
    items = sorted(reply.get("data") or reply["results"], key=lambda item: item["index"])
    return [item.get("embedding") or item["relevance_score"] for item in items]
