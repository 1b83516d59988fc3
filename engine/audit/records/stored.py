"""The base of every JSON document that is stored or signed: notes, control entries, checkpoints and receipts."""

import json
import re
from typing import Any, ClassVar, Literal, Self

import msgspec

from tenure.engine.audit.errors import Unreadable
from tenure.engine.audit.records.older import brought_up_to_date


class Stored(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The names of a subclass and of its fields are the stored format. `KeyRevoked` has the kind `key_revoked`.

    A field is left out while it has its default, so a document that names no version is of version 1. A field named
    `others` holds whatever fields the type does not list. That is for values which people read and no code does.
    """

    kind: ClassVar[str]
    version: Literal[1] = 1

    def __init_subclass__(cls) -> None:
        cls.kind = vars(cls).get("kind") or re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()

    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self, str_keys=True)
        return {**fields.pop("others", {}), **fields}

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        """Raises Unreadable for a version or a field that this release does not know, and for a wrong type."""
        fields = brought_up_to_date(cls.kind, fields)
        if "others" in (names := cls.__struct_fields__):
            others = {name: fields.pop(name) for name in list(fields) if name not in names}
            fields["others"] = others
        try:
            return msgspec.convert(fields, cls, str_keys=True)
        except msgspec.ValidationError as error:
            raise Unreadable(str(error)) from error

    @classmethod
    def read(cls, text: str | bytes) -> Self | None:
        """Returns None if the text is not such a document. The caller must then assume the worst."""
        try:
            return cls.of(json.loads(text))
        except (TypeError, ValueError):
            return None

    @classmethod
    def assumed(cls, seq: int) -> Self | None:
        """What record `seq` is taken to say if it cannot be read. None means that it counts for nothing."""
        return None


class Signed(Stored, frozen=True, kw_only=True):
    """A document with a signature. `signing.sign` gives these fields their values."""

    object: str = ""
    key_id: str = ""
    signature: str = ""
