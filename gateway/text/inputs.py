"""Turns texts into the inputs of an embedding or reranking model, as sentence-transformers does.

The one difference is that a control token which is spelt in a text, such as `[SEP]`, stays ordinary text.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tenure.engine.models.files import ModelError
from tenure.gateway.text.vocabulary import Vocabulary


class Cut(NamedTuple):
    """How a caller asked for long inputs to be shortened."""

    tokens: int  # the most that an input may keep, counting its special tokens
    keeps_end: bool = False

    def part(self, text: Sequence[int], most: int) -> Sequence[int]:
        return text[max(0, len(text) - most) :] if self.keeps_end else text[:most]


class InputEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._encode_literally = vocabulary.literal_encoder(vocabulary.control_tokens)
        self._control = frozenset(vocabulary.control_tokens.values()) - {vocabulary.unknown}
        (self._before, self._after), _ = vocabulary.special_tokens_around(texts=1)
        self._around_pair, types = vocabulary.special_tokens_around(texts=2)
        # The second type begins with the second text, or with some of the special tokens just before it.
        self._typed_early = types[1].count(1) if 1 in types[2] else None
        if 1 in types[0]:
            raise ModelError("The tokenizer gives the second type to the start of a pair, which is not supported.")
        self.special_tokens = len(self._before) + len(self._after)
        self.special_tokens_of_pair = sum(map(len, self._around_pair))

    def tokens_of(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's own tokens, with no special tokens around them."""
        encoded = self._vocabulary.encode_all(texts)
        return [
            tokens if self._control.isdisjoint(tokens) else self._encode_literally([text])
            for text, tokens in zip(texts, encoded, strict=True)
        ]

    def is_whole(self, tokens: Sequence[int]) -> bool:
        """Whether the tokens begin and end with the special tokens that the model expects."""
        return len(tokens) - len(self.inside(tokens)) == self.special_tokens

    def inside(self, tokens: Sequence[int]) -> Sequence[int]:
        """Leaves out those special tokens, on each side that has them."""
        if tuple(tokens[: len(self._before)]) == self._before:
            tokens = tokens[len(self._before) :]
        end = len(tokens) - len(self._after)
        return tokens[:end] if tuple(tokens[end:]) == self._after else tokens

    def is_padded(self, tokens: Sequence[int]) -> bool:
        """Whether the special token that closes an input is followed by control tokens, and by nothing else."""
        tail = list(itertools.takewhile(self._control.__contains__, reversed(tokens)))
        return bool(self._after) and self._after[-1] in tail[1:]

    def single(self, text: Sequence[int], cut: Cut | None = None) -> tuple[int, ...]:
        kept = cut.part(text, max(0, cut.tokens - self.special_tokens)) if cut else text
        return *self._before, *kept, *self._after

    def pair(
        self, first: Sequence[int], second: Sequence[int], cut: Cut | None = None
    ) -> tuple[tuple[int, ...], int | None]:
        """Also returns the position at which the tokens of the second type begin, if the model has two types."""
        if cut:
            lengths = _longest_first(len(first), len(second), max(0, cut.tokens - self.special_tokens_of_pair))
            first, second = cut.part(first, lengths[0]), cut.part(second, lengths[1])
        before, between, after = self._around_pair
        start = len(before) + len(first) + len(between)
        second_text = None if self._typed_early is None else start - self._typed_early
        return (*before, *first, *between, *second, *after), second_text


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The shorter text keeps up to half of the room, and the longer one has the rest."""
    if first > second:
        second, first = _longest_first(second, first, room)
        return first, second
    first = min(first, room // 2)
    return first, min(second, room - first)
