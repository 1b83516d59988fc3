"""Reads the token ids of OpenAI's own embedding models, which LangChain sends to any server in the place of text."""

import base64
import functools
import gzip
from collections.abc import Sequence
from pathlib import Path

from llguidance import LLTokenizer

ENCODING = "cl100k_base"
TABLE = Path(__file__).with_name("vendor") / f"{ENCODING}.tiktoken.gz"

_WORDS = (  # how the encoding splits a text before it merges
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
_ORDINARY_TOKENS = 100_256


def text_of(tokens: Sequence[int]) -> str | None:
    """Returns the text that the encoding turns into exactly these ids, or None if there is no such text."""
    if not tokens or min(tokens) < 0 or max(tokens) >= _ORDINARY_TOKENS:
        return None
    text = tokenizer().decode_bytes(list(tokens)).decode(errors="replace")
    return text if tokenizer().tokenize_str(text) == list(tokens) else None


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
