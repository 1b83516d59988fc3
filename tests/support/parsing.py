"""Reads a model's output as the gateway does."""

import itertools
import re

from tenure.gateway.chat.parsing.cursor import End
from tenure.gateway.chat.parsing.splitter import Splitter, thinking_splitter


def parts_as_they_come(style, pieces, end=End.TURN, streamed=()):
    """Yields a list of parts for each piece, and then one for the end."""
    thinking, splitter = thinking_splitter(style), Splitter(style, streamed)
    for piece, ending in [*((piece, None) for piece in pieces), ("", end)]:
        thought, text = thinking.divide(piece, last=bool(ending))
        yield splitter.add(thought, text, is_thinking=thinking.is_open, end=ending)


def parsed(style, pieces, end=End.TURN, streamed=()):
    """One part for each block. Ids are left out, since they are random."""
    parts = itertools.chain.from_iterable(parts_as_they_come(style, pieces, end, streamed))
    blocks = [list(block) for _, block in itertools.groupby(parts, key=lambda part: (part.kind, part.id))]
    return [block[-1]._replace(text="".join(part.text for part in block), id="") for block in blocks]


def without_ids(written):
    """Some formats show a call's id to the model. One that the model writes is replaced by the server's."""
    return re.sub(r', "id": "\w+"', "", written)


def jumble(form, chance, calls):
    """The calls as they are written, with pieces cut out, and with tags and marked words put in anywhere."""
    extras = *form.call_tags, *form.thinking_tags, *"{}[]\"'`,;\\\n ", "```", "\n```\n", " ¶ ", calls[0].name
    output = (
        chance.choice(["", "", "So ¶ ", form.thinking_tags[0]])
        + without_ids(form.write(calls))
        + chance.choice(["", " ¶"])
    )
    for _ in range(chance.randrange(4)):
        place = chance.randrange(len(output) + 1)
        output = output[:place] + chance.choice(["", *extras]) + output[place + chance.choice([0, 0, 1, 12]) :]
    return output
