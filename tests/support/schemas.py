"""Short ways to write JSON schemas, and to have one refused."""

import pytest

from tenure.gateway.chat.conversation import Turn
from tenure.gateway.errors import ApiError

HELLO = [Turn("user", "Hello")]
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


ABC = record(a=INTEGER, b=INTEGER, c=INTEGER)


def optional(count, prefix="p", value=INTEGER):
    return record(**{f"{prefix}{n}": value for n in range(count)})


def matching(pattern, **more):
    return STRING | {"pattern": pattern} | more


def refusal(model, conversation):
    with pytest.raises(ApiError) as raised:
        model.prepare(conversation)
    assert (raised.value.status, raised.value.code) == (400, "unsupported_schema")
    return str(raised.value)
