"""An adapter's stored bytes. Two folders that compute alike have the same bytes, and so the same digest."""

import hashlib
from typing import Literal, NamedTuple

import msgspec

MOST_RANK = 128
_VERSION = 1
_NUMBER_BYTES = {"bfloat16": 2, "float32": 4}


class AdapterError(ValueError):
    """An adapter cannot be served. The message says why."""


class Factor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One of a layer's two matrices: little-endian, row after row, and in bfloat16 if that loses nothing."""

    dtype: Literal["bfloat16", "float32"]
    numbers: memoryview


class LayerUpdate(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """It adds `scale * b @ a` to the weight of a linear layer."""

    name: str
    inputs: int
    outputs: int
    rank: int
    scale: float  # a float32
    a: Factor  # [rank, inputs]
    b: Factor  # [outputs, rank]

    def __post_init__(self) -> None:
        for factor, side in ((self.a, self.inputs), (self.b, self.outputs)):
            if not 0 < self.rank <= MOST_RANK or len(factor.numbers) != self.rank * side * _NUMBER_BYTES[factor.dtype]:
                raise ValueError(f"the matrices of {self.name} do not have its shape")


class StoredAdapter(NamedTuple):
    data: bytes
    digest: str
    rank: int  # the highest of any of its layers


class AdapterContent(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    updates: tuple[LayerUpdate, ...]  # in the order of their names
    head: str | None = None  # the digest of the lm_head that it was trained on, if PEFT saved a copy
    version: int = _VERSION

    def __post_init__(self) -> None:
        if self.version != _VERSION or not self.updates:
            raise ValueError(f"it has version {self.version} and {len(self.updates)} layers")

    @classmethod
    def decode(cls, data: bytes) -> "AdapterContent":
        """Its matrices are views of `data`."""
        try:
            return msgspec.msgpack.decode(data, type=cls)
        except msgspec.DecodeError as error:
            raise AdapterError(f"The stored adapter is damaged, or from a later release: {error}.") from error

    @property
    def rank(self) -> int:
        return max(update.rank for update in self.updates)

    def stored(self) -> StoredAdapter:
        data = msgspec.msgpack.encode(self)
        return StoredAdapter(data, digest_of(data), self.rank)


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
