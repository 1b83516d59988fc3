"""Greedy completions from any OpenAI-compatible server, and how far apart two of them are."""

import math
import secrets
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from tenure.ops.check.client import Client, HttpResponse, Json, lookup
from tenure.ops.check.findings import CheckFailed

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
OUTPUT_TOKENS = 12

Prompt = str | list[int]


@dataclass(frozen=True)
class Completion:
    """Two completions are equal if their output is."""

    text: str
    tokens: list[str]  # empty without log-probabilities
    top_logprobs: list[dict[str, float]]  # for each of those tokens
    prompt_tokens: int | None = field(compare=False)
    cached_tokens: int | None = field(compare=False)
    seconds: float = field(compare=False)


@dataclass(frozen=True)
class Endpoint:
    """The route that generates text, and the optional fields that it accepts."""

    model: str
    path: str
    fields: Json = field(default_factory=dict)
    takes_salt: bool = False
    takes_cache_prompt: bool = False  # llama.cpp's way to bypass its cache

    async def complete(self, client: Client, prompt: Prompt, max_tokens: int, *, may_cache: bool = False) -> Completion:
        """By default it bypasses the prefix cache if it can, because a cache hit changes the rounding."""
        body: Json = {"model": self.model, "max_tokens": max_tokens, "temperature": 0} | self.fields
        body |= {"messages": [{"role": "user", "content": prompt}]} if self.path == CHAT else {"prompt": prompt}
        if self.takes_salt and not may_cache:
            body["cache_salt"] = secrets.token_hex(8)
        if self.takes_cache_prompt and not may_cache:
            body["cache_prompt"] = False
        response = await client.call(self.path, body)
        try:
            return _parse(response)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise CheckFailed(f"the answer to {response.request} is not a completion in OpenAI's format") from error


def _parse(response: HttpResponse) -> Completion:
    body = response.json()
    choice = body["choices"][0]
    if "message" in choice:
        text = "".join(choice["message"].get(part) or "" for part in ("reasoning_content", "reasoning", "content"))
    else:
        text = "".join(choice["text"])
    logprobs = choice.get("logprobs") or {}
    if content := logprobs.get("content"):  # the format of chat, which llama.cpp uses on both routes
        steps = [(s["token"], {top["token"]: top["logprob"] for top in s.get("top_logprobs") or []}) for s in content]
    else:
        steps = list(zip(logprobs.get("tokens") or [], logprobs.get("top_logprobs") or [], strict=False))
    finite = [{t: p for t, p in (top or {}).items() if p is not None and math.isfinite(p)} for _, top in steps]
    counted = _count(lookup(body, "usage", "prompt_tokens"))
    cached = _count(lookup(body, "usage", "prompt_tokens_details", "cached_tokens"))
    if cached is None:
        cached = _count(lookup(body, "timings", "cache_n"))  # llama.cpp's own field
    return Completion(text, [token for token, _ in steps], finite, counted, cached, response.seconds)


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) else None


def distance(a: Completion, b: Completion) -> float:
    """The largest difference in a log-probability, or without those, the share of the text after the first difference.

    Log-probabilities are compared up to the first token that differs. Rounding can tip a near tie, and what follows
    is then another text, which says nothing about the size of the cause.
    """
    if not (a.tokens and b.tokens):
        common = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(a.text, b.text, strict=False))))
        return 0.0 if a.text == b.text else 1 - common / max(len(a.text), len(b.text))
    gaps = [0.0]
    for token_a, token_b, top_a, top_b in zip(a.tokens, b.tokens, a.top_logprobs, b.top_logprobs, strict=False):
        if top_a and top_b:
            # A token that one list lacks is at most as likely as that list's last.
            last_a, last_b = min(top_a.values()), min(top_b.values())
            gaps += [p - top_b.get(token, last_b) for token, p in top_a.items()]
            gaps += [p - top_a.get(token, last_a) for token, p in top_b.items()]
        if token_a != token_b:
            break
    return max(gaps)
