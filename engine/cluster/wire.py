"""How a message is written on a connection: a header, a MessagePack body, and a page's raw bytes if it has one.

A body is decoded only into the type that the header's tag names, so nothing on the wire can run code.
"""

import struct
from typing import Any, get_args

from msgspec import DecodeError
from msgspec.msgpack import Decoder, Encoder

from tenure.engine.cluster.grammars import GrammarSource
from tenure.engine.guards.launch import LONGEST_MESSAGE
from tenure.engine.kv.transfer import Manifest, PageFrame
from tenure.engine.protocol.messages import Message

HEADER = struct.Struct("<QBII")  # the message's number, its tag, and the lengths of its body and its page


class BadMessage(Exception):
    pass


_KINDS: tuple[Any, ...] = get_args(Message)
_TAGS = {kind: tag for tag, kind in enumerate(_KINDS)}
_PAGE_HEAD = tuple[int, Manifest, int, int, int, int]
_encode = Encoder(enc_hook=lambda grammar: grammar.source).encode
_DECODERS = [
    Decoder(_PAGE_HEAD if kind is PageFrame else kind, dec_hook=lambda _, text: GrammarSource(str(text)))
    for kind in _KINDS
]


def encode(number: int, message: Message) -> list[bytes]:
    if isinstance(message, PageFrame):
        head = message.transfer, message.manifest, message.group, message.position, message.slots, message.checksum
        body = _encode(head)
        return [HEADER.pack(number, _TAGS[PageFrame], len(body), len(message.payload)) + body, bytes(message.payload)]
    body = _encode(message)
    return [HEADER.pack(number, _TAGS[type(message)], len(body), 0) + body]


def read_header(header: bytes) -> tuple[int, int, int, int]:
    number, tag, body_bytes, page_bytes = HEADER.unpack(header)
    if max(body_bytes, page_bytes) > LONGEST_MESSAGE:
        raise BadMessage("a message is too long")
    return number, tag, body_bytes, page_bytes


def decode(tag: int, body: bytes, payload: bytes) -> Message:
    try:
        value = _DECODERS[tag].decode(body)
    except (IndexError, RecursionError, DecodeError) as error:
        raise BadMessage(f"a message with tag {tag} is malformed") from error  # the error may quote content (A5)
    if _KINDS[tag] is PageFrame:
        transfer, manifest, group, position, slots, checksum = value
        return PageFrame(transfer, manifest, group, position, slots, payload, checksum)
    message: Message = value
    return message
