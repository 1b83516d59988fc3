"""The window's edge: a prompt that fits is read whole, and a longer one is refused."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations

from tenure.ops.check.client import HttpError
from tenure.ops.check.completions import OUTPUT_TOKENS, distance
from tenure.ops.check.discovery import RESERVED_TOKENS, Target
from tenure.ops.check.findings import Check, Result, ResultKind, Untested

_NOISE_MARGIN = 4  # an edit counts as noticed if it moves the output this many times as far as a repeat does


class WindowEdge:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._edits_show = False  # the control: a shorter prompt has shown that edits do move log-probabilities

    def checks(self) -> Iterator[tuple[str, Check]]:
        target, slack = self._target, self._target.prompts.slack
        for length in sorted({*target.lengths(OUTPUT_TOKENS), target.window - 1 - slack}):
            yield f"a prompt of {length} tokens is read whole", partial(self._read_whole, length)
        for length in (target.window + 1 + 2 * slack, target.window * 9 // 8 + 2 * slack):
            yield f"a prompt of {length} tokens is refused", partial(self._refused, length)

    async def _read_whole(self, length: int) -> Result:
        """A server that drops or replaces a prompt may still count all of it. So this also edits each end in turn."""
        target, prompts = self._target, self._target.prompts
        untested = f"Whether a prompt of {length} tokens is read whole went untested"
        items = prompts.items(length, target.rng)
        span = max(4, len(items) // 16)
        edits = {"start": _rotated(items[:span]) + items[span:], "end": items[:-span] + _rotated(items[-span:])}

        # Only the first token's log-probabilities come straight from the prompt. Later ones may come from stale pages.
        output_tokens = 1 if target.has_logprobs else min(OUTPUT_TOKENS, target.window - length - prompts.slack)
        complete = partial(target.complete, target.own, max_tokens=output_tokens)
        try:
            first = await complete(items)
        except HttpError as error:
            if error.is_refusal and length >= target.window - RESERVED_TOKENS - prompts.slack:
                raise Untested(f"{untested}, because the server refuses a prompt so near its window.") from error
            raise
        if first.prompt_tokens is not None and first.prompt_tokens < prompts.tokens(items) - prompts.slack:
            detail = f"the server answered, and counted only {first.prompt_tokens} tokens"
            return Result(ResultKind.PROMPT_NOT_READ, detail)

        # Text alone shows noise only now and then, so without log-probabilities each edit must show twice.
        repeats, edited = [first], []
        for place in [*edits] * (1 if target.has_logprobs else 2):
            edited.append((place, await complete(edits[place])))
            repeats.append(await complete(items))
        noise = max(distance(a, b) for a, b in combinations(repeats, 2))
        for place, completion in edited:
            if completion in repeats and any(completion.top_logprobs) and self._edits_show:
                detail = f"changing its {place} changed no bit of the log-probabilities"
                return Result(ResultKind.PROMPT_NOT_READ, detail)
        for place, completion in edited:
            if min(distance(completion, repeat) for repeat in repeats) <= _NOISE_MARGIN * noise:
                raise Untested(
                    f"{untested}, beyond the server's own count of its tokens. Changing its {place} did not move "
                    "the output clearly more than repeating it did."
                )
        self._edits_show = True
        return Result()

    async def _refused(self, length: int) -> Result:
        target = self._target
        try:
            completion = await target.complete(target.own, target.prompts.items(length, target.rng), 1)
        except HttpError as error:
            if error.is_refusal:
                return Result()
            raise
        counted = completion.prompt_tokens
        detail = f"the window is {target.window}, but the server answered, and counted {counted} tokens"
        return Result(ResultKind.NOT_REFUSED, detail)


def _rotated(items: list[int]) -> list[int]:
    """Another order of the same items, which therefore has the same number of tokens."""
    return items[1:] + items[:1]
