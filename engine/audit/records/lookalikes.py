"""Names that a reader could take for each other count as one name (A10).

They are compared by their skeletons, as in Unicode's Technical Standard 39, and without regard to case.
"""

import functools
import unicodedata
from collections.abc import Iterable

# Python counts these as printable, but they show nothing: variation selectors, a joiner, and Hangul's fillers.
_INVISIBLE = dict.fromkeys(
    [*range(0xFE00, 0xFE10), *range(0xE0100, 0xE01F0), *range(0x180B, 0x1810), 0x34F, 0x115F, 0x1160, 0x17B4, 0x17B5]
)


def lookalike(name: str, others: Iterable[str]) -> str | None:
    """The first of `others` that counts as the same name."""
    own = set(folded(name))
    return next((other for other in others if not own.isdisjoint(folded(other))), None)


@functools.lru_cache(maxsize=1 << 16)
def folded(name: str) -> tuple[str, str]:
    """A capital may look like another letter than its small form does, as I does, so there are two ways to fold."""
    plain = " ".join(unicodedata.normalize("NFKC", name).translate(_INVISIBLE).split())
    return _skeleton(plain.casefold()), _skeleton(_skeleton(plain).casefold())


def _skeleton(text: str) -> str:
    return unicodedata.normalize("NFD", "".join(map(_prototype, unicodedata.normalize("NFD", text))))


def _prototype(letter: str) -> str:
    """The library lists each letter with its prototype, and each prototype with all of its letters."""
    from confusable_homoglyphs.confusables import confusables_data  # slow to import

    def likes(of: str) -> list[str]:
        return [each["c"] for each in confusables_data.get(of, ())]

    if len(own := likes(letter)) != 1:
        return letter
    return own[0] if len(likes(own[0])) > 1 else min(letter, own[0])
