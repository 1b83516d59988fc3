"""Signed notes, their verifier keys, and witnesses' cosignatures: c2sp.org/signed-note and /tlog-cosignature."""

import base64
import re
import struct
from enum import IntEnum
from hashlib import sha256
from typing import NamedTuple, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PublicKey

from .errors import Refused

_NAME = r"[^\s+\ud800-\udfff]+"  # the last are what Python makes of bytes that are not UTF-8
_MOST_SIGNATURES = 100
_LAST_SECOND = 253_402_300_799  # of the year 9999, after which no time can be printed


class Algorithm(IntEnum):
    ED25519 = 1  # a log's
    ED25519_COSIGNATURE = 4
    ML_DSA_COSIGNATURE = 6


_KEY_BYTES = {Algorithm.ED25519: 32, Algorithm.ED25519_COSIGNATURE: 32, Algorithm.ML_DSA_COSIGNATURE: 1312}


class VerifierKey(NamedTuple):
    name: str
    algorithm: Algorithm
    public: bytes

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(rf"({_NAME})\+([0-9a-f]{{8}})\+(\S+)", text.strip())):
            raise Refused(f"{text[:80]!r} is not a verifier key, which has the form NAME+ID+KEY.")
        name, material = match[1], decoded(match[3])
        if _KEY_BYTES.get(material[0]) != len(material) - 1:  # type: ignore[call-overload]
            raise Refused(f"The verifier key of {name!r} is neither an Ed25519 key nor an ML-DSA-44 key.")
        if (key := cls(name, Algorithm(material[0]), material[1:])).id.hex() != match[2]:
            raise Refused(f"The verifier key of {name!r} does not match its own id. Copy it again.")
        return key

    @property
    def id(self) -> bytes:
        return sha256(f"{self.name}\n".encode() + bytes([self.algorithm]) + self.public).digest()[:4]

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}+{encoded(bytes([self.algorithm]) + self.public)}"

    def message(self, text: str, seconds: int) -> bytes:
        """What this key signs for a note's text. A cosignature also covers its time."""
        if self.algorithm is Algorithm.ED25519:
            return text.encode()
        if self.algorithm is Algorithm.ED25519_COSIGNATURE:
            return f"cosignature/v1\ntime {seconds}\n{text}".encode()
        origin, size, root = text.split("\n")[:3]
        who = _with_length(self.name) + struct.pack(">Q", seconds)
        return b"subtree/v1\n\0" + who + _with_length(origin) + struct.pack(">QQ", 0, int(size)) + decoded(root)

    def check(self, text: str, signature: bytes) -> int:
        """Returns a cosignature's time in seconds since 1970, or 0 for a log's own signature."""
        time_bytes = 0 if self.algorithm is Algorithm.ED25519 else 8
        seconds = int.from_bytes(signature[:time_bytes], "big")
        kind = MLDSA44PublicKey if self.algorithm is Algorithm.ML_DSA_COSIGNATURE else Ed25519PublicKey
        try:
            kind.from_public_bytes(self.public).verify(signature[time_bytes:], self.message(text, seconds))
        except (InvalidSignature, ValueError) as error:
            raise Refused(f"The signature of {self.name!r} is not valid.") from error
        if time_bytes and not 0 < seconds <= _LAST_SECOND:
            raise Refused(f"The cosignature of {self.name!r} has no real time.")
        return seconds


class NoteSignature(NamedTuple):
    name: str
    key_id: bytes
    signature: bytes

    def __str__(self) -> str:
        return f"— {self.name} {encoded(self.key_id + self.signature)}\n"


class SignedNote(NamedTuple):
    text: str
    signatures: tuple[NoteSignature, ...]

    @classmethod
    def parse(cls, note: str) -> Self:
        """This checks no signature."""
        text, _, rest = note.rpartition("\n\n")
        lines = [re.fullmatch(rf"— ({_NAME}) (\S{{8,}})", line) for line in rest.split("\n")[:-1]]
        is_text = not re.search("[\0-\t\v-\x1f\ud800-\udfff]", note)
        if not (is_text and text and rest.endswith("\n") and all(lines) and len(lines) <= _MOST_SIGNATURES):
            raise Refused("This is not a signed note: some text, an empty line, and then a line for each signature.")
        signed = [(line[1], decoded(line[2])) for line in lines if line]
        return cls(text + "\n", tuple(NoteSignature(name, both[:4], both[4:]) for name, both in signed))

    def __str__(self) -> str:
        return self.text + "\n" + "".join(map(str, self.signatures))

    def signed_at(self, key: VerifierKey) -> int | None:
        """None if the key has not signed. A bad signature of that key refuses the whole note."""
        own = [each for each in self.signatures if (each.name, each.key_id) == (key.name, key.id)]
        return max((key.check(self.text, each.signature) for each in own), default=None)


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decoded(text: str) -> bytes:
    """Takes only the one spelling of each value, so that no character can be changed unnoticed."""
    try:
        if encoded(data := base64.b64decode(text)) == text:
            return data
    except ValueError:
        pass
    raise Refused(f"{text[:80]!r} is not base64.")


def _with_length(name: str) -> bytes:
    return bytes([len(name.encode())]) + name.encode()
