"""Reads a file as a person saved it, and refuses JSON that a person and a program could read differently."""

import json
from typing import Any


def saved_text(saved: bytes) -> str:
    """Takes any Unicode encoding, with or without a byte order mark, and Windows's line ends. Raises ValueError."""
    return saved.decode(json.detect_encoding(saved)).replace("\r\n", "\n")


def without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated key would let a person read one value while the signature covers another."""
    if len(unique := dict(members)) < len(members):
        raise ValueError("a field is repeated")
    return unique
