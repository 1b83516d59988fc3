"""A grammar that llguidance has compiled."""

from collections.abc import Sequence

from llguidance import LLMatcher


class Matcher:
    """A compiled grammar, and also a place in it."""

    def __init__(self, matcher: LLMatcher, source: str) -> None:
        self.source = source
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def start(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self.source)

    def advance(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))

    def allowed(self) -> bytes | str:
        mask = self._matcher.compute_bitmask()
        return self._matcher.get_error().strip().partition("\n")[0][:500] if self._matcher.is_error() else mask
