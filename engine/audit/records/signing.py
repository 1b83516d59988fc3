"""Signs stored documents, and reads them back as their types. `tenure.verify` checks the signatures."""

import base64
from typing import Any, TypeVar

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tenure.engine.audit.errors import BadKey, Unreadable
from tenure.engine.audit.records.stored import Stored
from tenure.verify.errors import BadSignature, Refused
from tenure.verify.signatures import PublicKeys, fields_of, key_id_of, pem_keys, require_signed, signed_bytes

D = TypeVar("D", bound=Stored)


class Voucher(Stored, frozen=True):
    """The signer's word that another key may sign for tenants in its place."""

    public_key: bytes


def sign(key: Ed25519PrivateKey, document: Stored, **context: object) -> dict[str, Any]:
    """Returns the document as JSON. Its kind is signed too, so that one kind cannot pass for another."""
    fields = {name: value for name, value in document.fields().items() if name not in ("object", "signature")}
    body = {"object": f"tenure.{document.kind}", **fields, **context, "key_id": key_id_of(key.public_key())}
    return body | {"signature": base64.b64encode(key.sign(signed_bytes(body))).decode()}


def vouch(key: Ed25519PrivateKey, *, successor: Ed25519PrivateKey) -> dict[str, Any]:
    return sign(key, Voucher(successor.public_key().public_bytes_raw()))


def public_pem(key: Ed25519PublicKey) -> str:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def parse_public_keys(pem: bytes, source: str) -> PublicKeys:
    try:
        return pem_keys(pem, source)
    except Refused as error:
        raise BadKey(str(error)) from error


def check_signature(text: str | bytes, keys: PublicKeys, kind: type[D]) -> D:
    """Returns the document, if one of those very keys signed it as that type. No voucher counts here."""
    require_signed(fields := fields_of(text), keys, kind.kind)
    try:
        return kind.of({name: value for name, value in fields.items() if name != "signature"})
    except Unreadable as error:
        raise BadSignature(f"it needs a newer version of Tenure, since this one cannot read it ({error})") from error
