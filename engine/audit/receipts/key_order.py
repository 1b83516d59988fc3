"""The order of a request's keys, which its canonical form loses, and on which a prompt can depend."""

import zlib
from collections.abc import Iterator
from typing import Any

import msgspec


def key_order(body: object) -> bytes:
    """Says in which order each object had its keys, without saying what they are."""

    def orders(value: Any) -> Iterator[list[int]]:
        if type(value) is dict:
            ranks = {key: rank for rank, key in enumerate(sorted(value))}
            yield [ranks[key] for key in value]
            value = [value[key] for key in ranks]
        for item in value:
            if type(item) is dict or type(item) is list:
                yield from orders(item)

    return zlib.compress(msgspec.msgpack.encode(list(orders(body))), 1, wbits=-10)


def in_key_order(body: dict[str, Any], order: bytes) -> dict[str, Any]:
    """Puts the keys of `body` back as they were in an equal body, for which `key_order` gave `order`.

    Raises ValueError if `order` is not of such a body. It comes from a receipt, so it must not be able to drop a key.
    """
    size = len(zlib.decompress(key_order(body), wbits=-10))
    try:
        orders = iter(msgspec.msgpack.decode(zlib.decompressobj(-10).decompress(order, size), type=list[list[int]]))
    except (zlib.error, msgspec.DecodeError) as error:
        raise ValueError("it cannot be read") from error

    def ordered(value: Any) -> Any:
        if type(value) is dict:
            ranks, members = next(orders, []), [(key, ordered(value[key])) for key in sorted(value)]
            if sorted(ranks) != list(range(len(members))):
                raise ValueError("it does not list each key once")
            return dict(members[rank] for rank in ranks)
        return list(map(ordered, value)) if type(value) is list else value

    return dict(ordered(body))
