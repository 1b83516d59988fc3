"""Keeps a client's text from becoming control tokens. Only the chat template may place those.

Looking for whole control tokens in the text would not be enough, since a template may cut and join what it is given.
So one character of each control token, such as its `<`, is swapped for a stand-in everywhere while the template runs.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any, TypeVar

from tenure.gateway.text.vocabulary import Vocabulary

T = TypeVar("T")

_PUNCTUATION = re.compile(r"[^\w\s]")


class ControlTokens:
    """Those that the tokenizer flags as special, and any other tag of its own that the template may place."""

    def __init__(self, vocabulary: Vocabulary, placed_text: str) -> None:
        placed = {tag: token for tag, token in vocabulary.added_tokens.items() if _is_tag(tag) and tag in placed_text}
        self.ids: Mapping[str, int] = vocabulary.control_tokens | placed
        self.numbers = frozenset(self.ids.values())
        longest_first = sorted(self.ids, key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.characters = sorted({(_PUNCTUATION.findall(tag) or tag)[0] for tag in self.ids})
        # A template may supply the brackets itself. Qwen3-Coder's writes each key of a schema as `<KEY>`.
        self.interiors = frozenset(tag[start:-end] for tag in self.ids for start in (1, 2) for end in (1, 2)) - {""}
        self.vocabulary, self.encode_literally = vocabulary, vocabulary.literal_encoder(self.ids)


class Escaper:
    """For one prompt."""

    def __init__(self, control: ControlTokens) -> None:
        self._control = control
        mark = random_mark()
        self._stand_ins = {ord(character): f"{mark}{n}@" for n, character in enumerate(control.characters)}
        self._separator = f"{mark}@"  # it stands in for nothing

    def escape(self, value: T) -> T:
        """Every string in it, at any depth."""
        escaped: Any = value
        if isinstance(value, str):
            escaped = self._separator * (value in self._control.interiors) + value.translate(self._stand_ins)
        elif isinstance(value, dict):
            escaped = {self.escape(key): self.escape(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            escaped = getattr(value, "_make", list)(map(self.escape, value))  # a named tuple keeps its type
        return escaped  # type: ignore[no-any-return]

    def encode(self, rendered: str) -> list[int]:
        control = self._control
        pieces = control.pattern.split(rendered)
        tokens = control.vocabulary.encode(self._restored(rendered), add_special=False)  # the template places any BOS
        if [token for token in tokens if token in control.numbers] == [control.ids[tag] for tag in pieces[1::2]]:
            return tokens  # the client typed none
        return control.encode_literally(list(map(self._restored, pieces)))

    def _restored(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, chr(character))
        return text.replace(self._separator, "")


def random_mark() -> str:
    """No text holds it by chance. It is made of characters that neither JSON nor a change of case alters."""
    return f"@{secrets.randbelow(10**12):012}"


def _is_tag(token: str) -> bool:
    """Tokenizers also add plain words and runs of spaces or punctuation, which a client must be able to use."""
    return token.startswith("<|") or (bool(_PUNCTUATION.search(token)) and any(map(str.isalpha, token)))
