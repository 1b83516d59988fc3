"""Follows a compiled grammar, to see what it allows."""

import json
import random

import jsonschema
import numpy as np
import referencing

from tests.support.parsing import parsed
from tests.support.servers import END_TOKEN


def allowed(matcher):
    mask = matcher.allowed()
    assert isinstance(mask, bytes), mask
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0].tolist()


def allows(model, prepared, text):
    matcher = prepared.sampling.grammar.start()
    matcher.advance(model.vocabulary.encode(text, add_special=False))
    return isinstance(matcher.allowed(), bytes) and END_TOKEN in allowed(matcher)


def walks(model, prepared, count):
    """The parts of `count` random outputs. A walk that does not soon end is replaced, up to a point."""
    ends = {END_TOKEN, *model.vocabulary.added_tokens.values()}
    ends |= {model.vocabulary.encode(text, add_special=False)[0] for text in '"]}@.'}
    hidden = set(model.vocabulary.control_tokens.values()) - prepared.style.tag_tokens
    outputs = []
    for seed in range(20 * count):
        chance, matcher, tokens = random.Random(seed), prepared.sampling.grammar.start(), []
        while len(tokens) < 400 and END_TOKEN not in tokens[-1:]:
            options = allowed(matcher)
            ending = sorted(ends.intersection(options))
            tokens.append(chance.choice(ending if ending and chance.random() < 0.2 + len(tokens) / 200 else options))
            matcher.advance(tokens[-1:])
        if tokens[-1] == END_TOKEN:
            outputs.append(parsed(prepared.style, [model.spelled(t for t in tokens if t not in hidden)]))
        if len(outputs) == count:
            return outputs
    raise AssertionError(f"Only {len(outputs)} of {20 * count} walks came to an end.")


def validate(text, schema, draft=jsonschema.Draft202012Validator):
    """By the draft that the schema names, with the formats that `jsonschema` can check, and with nothing fetched."""
    kind = jsonschema.validators.validator_for(schema, draft)
    formats = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
    kind(schema, format_checker=formats, registry=referencing.Registry()).validate(json.loads(text))
