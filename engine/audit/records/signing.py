"""Ed25519 signatures on stored documents."""

import base64
import hashlib
import json
from collections.abc import Mapping
from typing import Any, TypeVar

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tenure.engine.audit.errors import BadKey, BadSignature, Unreadable
from tenure.engine.audit.records.stored import Stored

PublicKeys = Mapping[str, Ed25519PublicKey]
D = TypeVar("D", bound=Stored)


def sign(key: Ed25519PrivateKey, document: Stored, **context: object) -> dict[str, Any]:
    """Returns the document as JSON. Its kind is signed too, so that one kind cannot pass for another."""
    fields = {name: value for name, value in document.fields().items() if name not in ("object", "signature")}
    body = {"object": f"tenure.{document.kind}", **fields, **context, "key_id": key_id_of(key.public_key())}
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


def check_signature(text: str | bytes, keys: PublicKeys, *types: type[D]) -> D:
    """Returns the document, if a trusted key signed it as one of those types."""
    try:
        body = json.loads(text, object_pairs_hook=without_repeats)
        signature, key_id = base64.b64decode(body.pop("signature")), str(body["key_id"])
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise BadSignature("it is not a signed JSON statement") from error
    if key_id not in keys:
        raise BadSignature(f"it is signed by the key {key_id[:40]!r}, which is not among the trusted ones")
    try:
        keys[key_id].verify(signature, _canonical(body))
    except InvalidSignature as error:
        raise BadSignature("it was altered after it was signed") from error
    expected = {f"tenure.{each.kind}": each for each in types}
    if body["object"] not in expected:
        raise BadSignature(f"it is a {body['object']}, and not a tenure.{types[0].kind}")
    try:
        return expected[body["object"]].of(body)
    except Unreadable as error:
        raise BadSignature(f"it needs a newer version of Tenure, since this one cannot read it ({error})") from error


def without_repeats(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated field would let a person read one value while the signature covers another."""
    if len(dict(fields)) < len(fields):
        raise ValueError("a field is repeated")
    return dict(fields)


def _canonical(body: dict[str, Any]) -> bytes:
    return json.dumps(body, sort_keys=True, separators=(",", ":")).encode("ascii")


def key_id_of(key: Ed25519PublicKey) -> str:
    return hashlib.sha256(key.public_bytes_raw()).hexdigest()[:16]
