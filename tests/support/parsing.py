"""Reads a model's output as the gateway does."""

import itertools

from tenure.gateway.chat.parsing.cursor import End
from tenure.gateway.chat.parsing.splitter import Splitter
from tenure.gateway.chat.parsing.thinking import Thinking


def parts_as_they_come(style, pieces, end=End.TURN, streamed=()):
    """Yields a list of parts for each piece, and then one for the end."""
    thinking, splitter = Thinking(style), Splitter(style, streamed)
    for piece, ending in [*((piece, None) for piece in pieces), ("", end)]:
        thought, text = thinking.divide(piece, last=bool(ending))
        yield splitter.add(thought, text, is_thinking=thinking.is_open, end=ending)


def parsed(style, pieces, end=End.TURN, streamed=()):
    """One part for each block. Ids are left out, since they are random."""
    parts = itertools.chain.from_iterable(parts_as_they_come(style, pieces, end, streamed))
    blocks = [list(block) for _, block in itertools.groupby(parts, key=lambda part: (part.kind, part.id))]
    return [block[-1]._replace(text="".join(part.text for part in block), id="") for block in blocks]
