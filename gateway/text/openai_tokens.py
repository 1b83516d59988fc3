"""Reads the token ids of OpenAI's own embedding models, which LangChain sends to any server in the place of text."""

import base64
import functools
import gzip
import itertools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from llguidance import LLTokenizer

ENCODING = "cl100k_base"
TABLE = Path(__file__).with_name("vendor") / f"{ENCODING}.tiktoken.gz"

_WORDS = (  # how the encoding splits a text before it merges
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
_ORDINARY_TOKENS = 100_256
_LONGEST_INPUT = 8192  # in tokens. OpenAI takes no more, and LangChain sends no more.
# Encoding a word takes time in the square of its length, so only the start of an input is encoded again.
_CHECKED_TOKENS = 64
_CHECKED_CHARACTERS = 1024
_FEWEST_KEPT = 16  # fewer tokens of ASCII between broken characters are more likely another vocabulary's ids


def text_of(tokens: Sequence[int]) -> str | None:
    """Returns the text that these ids stand for, or None if the encoding would not have made them of it."""
    if not 0 < len(tokens) <= _LONGEST_INPUT or min(tokens) < 0 or max(tokens) >= _ORDINARY_TOKENS:
        return None
    start = _decoded(expected := _whole_characters(tokens[:_CHECKED_TOKENS]))
    again = tokenizer().tokenize_str(start[:_CHECKED_CHARACTERS])
    if len(tokens) > _CHECKED_TOKENS or len(start) > _CHECKED_CHARACTERS:  # tokens may differ near a cut
        again = again[: len(again) // 2]
        expected = expected[: len(again)]
    return _decoded(tokens) if expected and again == expected else None


def spelling(token: int) -> bytes:
    return tokenizer().decode_bytes([token])


def _whole_characters(tokens: Sequence[int]) -> list[int]:
    """LangChain splits a long text between any two tokens, so up to three at each end can be parts of a character."""
    for first, last in itertools.product(range(4), repeat=2):
        kept = list(tokens[first : max(0, len(tokens) - last)])
        with suppress(UnicodeDecodeError):
            text = tokenizer().decode_bytes(kept).decode()
            if len(kept) == len(tokens) or not text.isascii() or len(kept) >= _FEWEST_KEPT:
                return kept
    return list(tokens)


def _decoded(tokens: Sequence[int]) -> str:
    return tokenizer().decode_bytes(list(tokens)).decode(errors="replace")


@functools.cache
def tokenizer() -> LLTokenizer:
    """The first call holds the GIL for a noticeable time, so a server makes it before it listens."""
    lines = map(bytes.split, gzip.decompress(TABLE.read_bytes()).splitlines())
    built: LLTokenizer = LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]
        encoder={base64.b64decode(spelling): int(token) for spelling, token in lines},
        special_tokens={"<|endoftext|>": _ORDINARY_TOKENS + 1},
        pattern=_WORDS,
        eos_token=_ORDINARY_TOKENS + 1,
        slices=[],
    )
    return built
