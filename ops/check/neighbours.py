"""Output that moves with its neighbours, and whether that is a leak or only nondeterminism.

On most servers rounding depends on the shape of the batch, so movement alone proves nothing. A leak makes the output
depend on what the neighbours *say*. To test that, the neighbours send one of two secrets of equal length, chosen by a
coin, and the check guesses the coin from its own output. Without a leak, each guess is right at most half of the time.
"""

from itertools import combinations
from typing import NamedTuple

from tenure.ops.check.client import together
from tenure.ops.check.completions import OUTPUT_TOKENS, Completion, distance
from tenure.ops.check.discovery import Target
from tenure.ops.check.findings import Result, ResultKind, Untested
from tenure.ops.check.markers import MARKER_TOKENS

_NEIGHBOURS = 3
_MAX_TRIALS = 80
_HIT_RATE = 0.8  # of the guesses, if there is a leak
_PROVEN, _HOPELESS = 1e6, 0.02  # likelihood ratios. Without a leak, at most one run in a million reaches the first.
_ROUNDING = 1.0  # rounding seldom moves a log-probability further


class Movement(NamedTuple):
    size: float
    length: int
    moves_alone: bool
    probe: list[int]


class Neighbours:
    def __init__(self, target: Target) -> None:
        self._target = target
        items = target.rng.sample(target.prompts.choices, 8)
        self._secrets = items[:4], items[4:]
        self._sizes: set[int | None] = set()  # of the neighbours' prompts, as the server counted them

    async def check(self) -> Result:
        movements = [found for n in self._target.lengths(OUTPUT_TOKENS) if (found := await self._movement(n))]
        if not movements:
            return Result()
        size, length, moves_alone, probe = max(movements)
        moved = f"the output for a prompt of {length} tokens moved"
        moved += f" by up to {size:.2g} in log-probability" if self._target.has_logprobs else " in its text"
        moved += " (it also moves with no neighbours)" if moves_alone else ""

        right, trials = await self._guess_secrets(probe)
        guesses = f"guesses from it at the neighbours' secret were right {right} times in {trials}"
        untested = f"Whether the output depends on its neighbours' content is unsettled: {moved}"
        if len(self._sizes) > 1 or not all(self._sizes):
            raise Untested(f"{untested}, but the server's counts do not show that both secrets had the same length.")
        if _likelihood_ratio(right, trials) >= _PROVEN:
            return Result(ResultKind.LEAK, f"{moved}, and {guesses}")
        if self._target.has_logprobs and size > _ROUNDING:
            raise Untested(f"{untested}, which is more than rounding usually explains. But {guesses}.")
        return Result(ResultKind.NONDETERMINISM, f"{moved}. That does not show a leak: {guesses}")

    async def _movement(self, length: int) -> Movement | None:
        target = self._target
        probe = target.prompts.items(length, target.rng)
        alone = [await target.complete(target.own, probe, OUTPUT_TOKENS) for _ in range(2)]
        outputs = alone + [await self._beside(probe, secret, OUTPUT_TOKENS) for secret in self._secrets]
        if all(output == alone[0] for output in outputs):
            return None
        return Movement(max(distance(a, b) for a, b in combinations(outputs, 2)), length, alone[0] != alone[1], probe)

    async def _guess_secrets(self, probe: list[int]) -> tuple[int, int]:
        """Guesses the secret whose earlier outputs are nearest. Returns the numbers of right guesses and of trials."""
        # The neighbours generate one token each, because the time that more take could depend on the secret.
        seen: tuple[list[Completion], ...] = [], []
        for coin in (0, 1, 1, 0):
            seen[coin].append(await self._beside(probe, self._secrets[coin], 1))
        right = trials = 0
        while trials < _MAX_TRIALS and _HOPELESS < _likelihood_ratio(right, trials) < _PROVEN:
            coin = self._target.rng.randrange(2)
            output = await self._beside(probe, self._secrets[coin], 1)
            nearest = [min(distance(output, earlier) for earlier in outputs) for outputs in seen]
            right, trials = right + (nearest[coin] < nearest[1 - coin]), trials + 1
            seen[coin].append(output)
        return right, trials

    async def _beside(self, probe: list[int], secret: list[int], neighbour_tokens: int) -> Completion:
        """Runs the probe after one group of neighbours, which leave their KV behind, and along with another."""
        target = self._target
        await together(*(self._plant(secret, neighbour_tokens) for _ in range(_NEIGHBOURS)))
        neighbours = [self._plant(secret, neighbour_tokens) for _ in range(_NEIGHBOURS)]
        return (await together(target.complete(target.own, probe, OUTPUT_TOKENS), *neighbours))[0]

    async def _plant(self, secret: list[int], max_tokens: int) -> Completion:
        """The prompt has a random start, so that no cache or router can treat one secret differently from the other."""
        target = self._target
        count = target.prompts.count(min(target.window // 2, MARKER_TOKENS))
        items = (target.rng.choices(target.prompts.choices, k=2) + secret * count)[:count]
        completion = await target.complete(target.neighbour, items, max_tokens)
        self._sizes.add(completion.prompt_tokens)
        return completion


def _likelihood_ratio(right: int, trials: int) -> float:
    """How much likelier these guesses are with a leak than by chance, as in Wald's sequential test."""
    return (2 * _HIT_RATE) ** right * (2 * (1 - _HIT_RATE)) ** (trials - right)
