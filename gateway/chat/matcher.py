"""A grammar that llguidance has compiled."""

import time
from collections.abc import Sequence

from llguidance import LLMatcher

# Processor time on the model thread, which all tenants share. What a token leaves unused is saved, up to the reserve.
_SECONDS_FOR_A_TOKEN, _RESERVE_SECONDS = 0.01, 0.5


class Matcher:
    """A compiled grammar, and also a place in it."""

    def __init__(self, matcher: LLMatcher, source: str) -> None:
        self.source = source
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def start(self) -> "Matcher":
        return type(self)(self._matcher.deep_copy(), self.source)

    def advance(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))

    def allowed(self) -> bytes | str:
        mask = self._matcher.compute_bitmask()
        return self._matcher.get_error().strip().partition("\n")[0][:500] if self._matcher.is_error() else mask


class MeteredMatcher(Matcher):
    """For a client's own grammar. llguidance's limits let an ambiguous one cost more with every token."""

    _seconds_left = _RESERVE_SECONDS

    def advance(self, tokens: Sequence[int]) -> None:
        began = time.thread_time()
        super().advance(tokens)
        earned = len(tokens) * _SECONDS_FOR_A_TOKEN - (time.thread_time() - began)
        self._seconds_left = min(self._seconds_left + earned, _RESERVE_SECONDS)

    def allowed(self) -> bytes | str:
        if self._seconds_left < 0:
            return "the grammar takes too much work for each token, as an ambiguous one does"
        began = time.thread_time()
        mask = super().allowed()
        self._seconds_left -= time.thread_time() - began
        return mask
