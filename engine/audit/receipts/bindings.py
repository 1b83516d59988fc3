"""A binding ties a response's id to what was asked and answered. Receipts and `tenure reproduce` are made from it.

It holds digests, and no content. It is logged encrypted, so that nobody can test a guess against it (A5) or alter it
without the digest key. Erasing a tenant destroys the salt that its bindings' keys are derived from, and expiry deletes
the bindings themselves.
"""

import base64

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.facts import Note, note
from tenure.engine.audit.records.notes import SealedBinding

MARK_BYTES = 4  # format 2 kept one. Its responses have another arithmetic, so its marks are never compared.

_NONCE = bytes(12)  # each key seals one message


class ChoiceTrail(msgspec.Struct, array_like=True, frozen=True):
    """Tells where another run of one choice first differs. Its digests are keyed by the request's whole body."""

    marks: bytes  # for each delivered token, the start of the digest of all tokens up to it
    digest: bytes  # the last of those digests, whole
    hit_limit: bool  # the choice ended because it was allowed no more tokens

    @property
    def tokens(self) -> int:
        return len(self.marks) // MARK_BYTES


class SamplingDefaults(msgspec.Struct, array_like=True, frozen=True):
    """What a request gets for the fields that it leaves out.

    The values here change no logit. A binding from before format 3 has none, and is read as having these.
    """

    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1


class Binding(msgspec.Struct, array_like=True, frozen=True):
    """This is a stored format. A later release may only add fields, at the end and with defaults."""

    route: str
    fingerprint: str
    seed: int
    salt: bytes
    request_digest: bytes
    response_digest: bytes | None  # None if nothing was sent
    events: int | None  # how many were sent, or None if the response was not a stream
    prefix_digests: list[bytes]  # if the stream was cut, one for each event, since the client may have only some
    key_order: bytes  # of the request's objects, since a template shows a tool's schema in the order that was sent
    input_digest: bytes  # of what the model was given, which also depends on its tokenizer and its template
    choices: list[ChoiceTrail]
    sampling_defaults: SamplingDefaults = SamplingDefaults()
    adapter: str | None = None  # its digest


def sealed(binding: Binding, digests: Digests, *, tenant_salt: str, request: int, request_id: str) -> Note:
    cipher = ChaCha20Poly1305(digests.binding_key(tenant_salt, request_id))
    text = base64.b64encode(cipher.encrypt(_NONCE, msgspec.msgpack.encode(binding), None)).decode()
    return note(SealedBinding(text), request)


def unsealed(noted: SealedBinding, digests: Digests, *, tenant_salt: str, request_id: str) -> Binding | None:
    """Returns None if the binding cannot be opened with this key."""
    cipher = ChaCha20Poly1305(digests.binding_key(tenant_salt, request_id))
    try:
        packed = cipher.decrypt(_NONCE, base64.b64decode(noted.sealed), None)
    except (InvalidTag, ValueError):
        return None
    return msgspec.msgpack.decode(packed, type=Binding)
