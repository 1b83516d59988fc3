"""Ed25519 signatures on JSON documents, and the vouchers that lead from a pinned key to the one that signed."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from .entries import Hash
from .errors import BadSignature, Refused
from .files import without_repeats
from .notes import decoded

Fields = dict[str, Any]
PublicKeys = Mapping[str, Ed25519PublicKey]  # by their ids


class SignedVoucher(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One key's word that another may sign in its place."""

    object: Literal["tenure.voucher"]
    public_key: Hash
    key_id: str
    signature: str
    version: Literal[1] = 1


def key_id_of(key: Ed25519PublicKey) -> str:
    return hashlib.sha256(key.public_bytes_raw()).hexdigest()[:16]


def raw_key(public: bytes) -> PublicKeys:
    key = Ed25519PublicKey.from_public_bytes(public)
    return {key_id_of(key): key}


def pem_keys(pem: bytes, source: str) -> PublicKeys:
    keys, footer = {}, b"-----END PUBLIC KEY-----"
    for block in pem.split(footer)[:-1] or [b""]:
        try:
            key = load_pem_public_key(block + footer)
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PublicKey):
            raise Refused(f"{source} is not an Ed25519 public key in PEM form.")
        keys[key_id_of(key)] = key
    return keys


def signed_bytes(fields: Fields) -> bytes:
    """What a document's signature covers."""
    others = {name: value for name, value in fields.items() if name != "signature"}
    return json.dumps(others, sort_keys=True, separators=(",", ":")).encode("ascii")


def fields_of(text: str | bytes) -> Fields:
    """This checks no signature."""
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text, object_pairs_hook=without_repeats), dict):
            return fields
    raise BadSignature("it is not a signed JSON statement")


def require_signed(fields: Fields, keys: PublicKeys, *kinds: str) -> None:
    """A document's kind is signed too, so that one kind cannot pass for another."""
    if not fields.get("signature"):
        raise BadSignature("it is not signed")
    try:
        signature, key_id, signed = decoded(fields["signature"]), str(fields["key_id"]), signed_bytes(fields)
    except (KeyError, TypeError, RecursionError, Refused) as error:
        raise BadSignature("it is not a signed JSON statement") from error
    if key_id not in keys:
        raise BadSignature(f"it is signed by the key {key_id[:40]!r}, which is not among the trusted ones")
    try:
        keys[key_id].verify(signature, signed)
    except InvalidSignature as error:
        raise BadSignature("it was altered after it was signed") from error
    if fields.get("object") not in [f"tenure.{kind}" for kind in kinds]:
        raise BadSignature(f"it is a {fields.get('object')}, and not a tenure.{kinds[0]}")


def vouched_keys(fields: Fields, pinned: PublicKeys) -> PublicKeys:
    """The pinned keys, and those to which a document's vouchers lead from them. Vouchers come oldest first."""
    keys, vouchers = dict(pinned), fields.get("vouchers")
    for voucher in vouchers if isinstance(vouchers, list) else []:
        with suppress(BadSignature, msgspec.ValidationError, UnicodeError):  # such a voucher leads nowhere
            vouched = msgspec.convert(voucher, SignedVoucher).public_key
            require_signed(voucher, keys, "voucher")
            keys = {**raw_key(vouched), **keys}
    return keys
