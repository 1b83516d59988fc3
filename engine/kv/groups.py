"""Cache groups. A model declares them, and the rest of the engine knows nothing else of what it keeps in memory."""

import sys
from dataclasses import dataclass, field

from tenure.engine.audit.records.facts import ADAPTER_GROUP, Rule

UNLIMITED = sys.maxsize


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Some layers that keep the same kind of thing. Each worker has a pool for it, and each sequence a page table."""

    name: str  # as the log shows it
    rule: Rule
    slot_bytes: int  # of one token, or of one state
    page_size: int  # in tokens. A state can be cached only at a multiple of it.
    window: int = 0  # under Rule.WINDOW, how many positions a token sees, counting its own
    is_state: bool = field(init=False)  # every step asks this of every row, and a property would be slow

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_state", self.rule is Rule.STATE)
        if (self.rule is Rule.WINDOW) != (self.window > 0):
            raise ValueError(f"The cache group {self.name} has the rule {self.rule}, and a window of {self.window}.")

    @property
    def slots(self) -> int:
        """Of one page."""
        return 1 if self.is_state else self.page_size

    @property
    def page_bytes(self) -> int:
        return self.slots * self.slot_bytes

    @property
    def most_pages(self) -> int:
        """The most that one sequence needs at a time, while it goes on by single tokens."""
        if self.window:
            return -(-max(self.window - 1, 1) // self.page_size) + 1
        return 1 if self.is_state else UNLIMITED

    def longest_sequence(self, pages: int) -> int:
        """In tokens, in a pool of that many pages."""
        return UNLIMITED if pages >= self.most_pages else pages * self.page_size

    def first_read(self, position: int) -> int:
        """The first position that a step reads, if it starts at `position`. A state stands at its last position."""
        if self.window:
            return max(0, position + 1 - self.window)
        return position - 1 if self.is_state else 0

    def index_of(self, position: int) -> int:
        """Which page of a sequence's table holds the position."""
        return 0 if self.is_state else position // self.page_size

    def first_page(self, position: int) -> int:
        """The first page that a sequence keeps when its next step starts at `position`. It keeps its latest one."""
        return self.index_of(max(0, min(self.first_read(position), position - 1)))

    def pages(self, start: int, end: int) -> range:
        """The pages that a step from `start` up to `end` needs."""
        return range(self.first_page(start), self.index_of(end - 1) + 1)

    def kept(self, tokens: int) -> range:
        """What a sequence of that many tokens needs to go on, as the first position of each page."""
        first = tokens - 1 if self.is_state else self.first_page(tokens) * self.page_size
        return range(first, tokens, self.slots)


def adapter_group(page_bytes: int) -> CacheGroup:
    """Adapters' pages are pooled and logged as a cache group's are, though no model declares it."""
    return CacheGroup(ADAPTER_GROUP, Rule.ADAPTER, page_bytes, page_size=1)
