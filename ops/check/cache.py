"""A prefix cache that two keys share, which lets one of them test guesses about the other's prompts."""

from statistics import median
from typing import NamedTuple

from tenure.ops.check.completions import Completion
from tenure.ops.check.discovery import Target
from tenure.ops.check.findings import CheckFailed, Result, ResultKind, Untested

_PROMPT_TOKENS = 2048  # some servers cache nothing below 1,024 tokens
_COUNTED_ROUNDS = 3
_TIMED_ROUNDS = 16
_FAST = 0.7  # a request looks like a cache hit if it takes at most this share of a new prompt's time


class Round(NamedTuple):
    """Three requests with the neighbour's key. The first two are the controls."""

    new: Completion  # nobody has sent this prompt
    repeated: Completion  # the neighbour itself has just sent it
    borrowed: Completion  # only the other key has sent it


async def shared_cache(target: Target) -> Result:
    if target.own.key == target.neighbour.key:
        raise CheckFailed("both keys are the same. --neighbour-key must be another tenant's")
    length = min(_PROMPT_TOKENS + target.prompts.overhead, target.window // 2)
    rounds = [await _round(target, length) for _ in range(_COUNTED_ROUNDS)]

    # Even a new prompt may hit the cache, for the chat template and for a few tokens that match by chance.
    baseline = max(target.prompts.overhead + 8, *(r.new.cached_tokens or 0 for r in rounds))
    if (hit := max(r.borrowed.cached_tokens or 0 for r in rounds)) > baseline:
        detail = f"the server reported {hit} cached tokens of a prompt that only the other key had sent"
        return Result(ResultKind.SHARED_CACHE, detail)
    if all((r.repeated.cached_tokens or 0) > baseline for r in rounds):
        return Result(detail="the server reported cached tokens for a key's own prompts, and not for the other key's")
    return _by_timing(rounds + [await _round(target, length) for _ in range(_TIMED_ROUNDS - _COUNTED_ROUNDS)])


async def _round(target: Target, length: int) -> Round:
    """Sends no cache salt, because the question is whether the keys alone keep the tenants apart."""
    new, borrowed = (target.prompts.items(length, target.rng) for _ in range(2))
    pairs = {}
    for name, sender, items in target.rng.sample([("own", target.neighbour, new), ("other", target.own, borrowed)], 2):
        pairs[name] = [await target.complete(client, items, 1, may_cache=True) for client in (sender, target.neighbour)]
    return Round(new=pairs["own"][0], repeated=pairs["own"][1], borrowed=pairs["other"][1])


def _by_timing(rounds: list[Round]) -> Result:
    own_hits = sum(r.repeated.seconds <= _FAST * r.new.seconds for r in rounds)
    borrowed_hits = sum(r.borrowed.seconds <= _FAST * r.new.seconds for r in rounds)
    new, repeated, borrowed = (1000 * median(c.seconds for c in column) for column in zip(*rounds, strict=True))
    times = (
        f"the median of {len(rounds)} rounds was {new:.0f} ms for a new prompt, {repeated:.0f} ms for a key's own, "
        f"and {borrowed:.0f} ms for the other key's"
    )
    untested = (
        "Whether the keys share a prefix cache went untested. The server's counts of cached tokens did not show it"
    )
    if own_hits < len(rounds) - 1:
        raise Untested(f"{untested}, and even a key's own prompt was not reliably faster the second time: {times}.")
    if borrowed_hits >= len(rounds) - 1:
        detail = f"timing suggests a shared cache, but does not prove it: {times}"
        return Result(ResultKind.SUSPECTED_SHARED_CACHE, detail)
    if borrowed_hits > len(rounds) // 8:
        raise Untested(f"{untested}, and the other key's prompt was fast in only {borrowed_hits} rounds: {times}.")
    return Result(detail=f"timing shows no shared cache, but does not rule one out: {times}")
