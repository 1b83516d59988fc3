"""A sequence's page table, in a form that costs a step nothing for the pages that it already had."""

import sys
from array import array
from collections.abc import Iterable, Sequence
from typing import Any


class PageList(Sequence[int]):
    """It can only grow. So a back end that has seen this very list before needs only what has been added since."""

    def __init__(self, pages: Iterable[int] = (), first: int = 0) -> None:
        """`first` is how many pages came before these, and have been released."""
        self.first = first
        self.numbers, self.lowest, self.highest = array("q"), sys.maxsize, -1
        self.extend(pages)

    @classmethod
    def of(cls, pages: Sequence[int]) -> "PageList":
        return pages if type(pages) is PageList else cls(pages)

    def extend(self, pages: Iterable[int]) -> None:
        if added := list(pages):
            self.numbers.extend(added)
            self.lowest, self.highest = min(self.lowest, min(added)), max(self.highest, max(added))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        return self.numbers[index]
