"""Ed25519 signatures on JSON statements."""

import base64
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tenure.engine.audit.errors import BadKey, BadSignature

Statement = dict[str, Any]
PublicKeys = Mapping[str, Ed25519PublicKey]


def sign(key: Ed25519PrivateKey, kind: str, statement: Statement) -> Statement:
    """`kind` is signed too, so that one kind of statement cannot pass for another."""
    body = {"object": kind, **statement, "key_id": key_id_of(key.public_key())}
    return body | {"signature": base64.b64encode(key.sign(_canonical(body))).decode()}


def public_pem(key: Ed25519PublicKey) -> str:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def parse_public_keys(pem: bytes, source: str) -> PublicKeys:
    keys, footer = {}, b"-----END PUBLIC KEY-----"
    for block in pem.split(footer)[:-1] or [b""]:
        try:
            key = serialization.load_pem_public_key(block + footer)
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PublicKey):
            raise BadKey(f"{source} is not an Ed25519 public key in PEM form.")
        keys[key_id_of(key)] = key
    return keys


def check_signature(kind: str, text: bytes, keys: PublicKeys, *other_kinds: str) -> Statement:
    try:
        statement: Statement = json.loads(text, object_pairs_hook=without_repeats)
        signature, key_id = base64.b64decode(statement.pop("signature")), str(statement["key_id"])
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise BadSignature("it is not a signed JSON statement") from error
    if key_id not in keys:
        raise BadSignature(f"it is signed by the key {key_id[:40]!r}, which is not among the trusted ones")
    try:
        keys[key_id].verify(signature, _canonical(statement))
    except InvalidSignature as error:
        raise BadSignature("it was altered after it was signed") from error
    if statement["object"] not in (kind, *other_kinds):
        raise BadSignature(f"it is a {statement['object']}, and not a {kind}")
    return statement


def without_repeats(fields: list[tuple[str, Any]]) -> Statement:
    """A repeated field would let a person read one value while the signature covers another."""
    if len(dict(fields)) < len(fields):
        raise ValueError("a field is repeated")
    return dict(fields)


def _canonical(body: Statement) -> bytes:
    return json.dumps(body, sort_keys=True, separators=(",", ":")).encode("ascii")


def key_id_of(key: Ed25519PublicKey) -> str:
    return hashlib.sha256(key.public_bytes_raw()).hexdigest()[:16]
