"""Keyed digests (A5). Without the key, which is kept outside the database, nobody can test a guess against them."""

import hashlib
import secrets
import struct
from collections.abc import Iterable, Sequence


class Digests:
    def __init__(self, key: bytes) -> None:
        self._key = key

    @classmethod
    def temporary(cls) -> "Digests":
        """For prefixes, which are compared only within one pool. The key ends with the process."""
        return cls(secrets.token_bytes(32))

    def user(self, tenant: str, user: str) -> str:
        """The digest differs between tenants, so the log cannot match one person across them.

        `tenant` is the tenant's salt, which erasure destroys. Format 1 used the tenant's name.
        """
        return self._digest(b"user", f"{tenant}\0{user}".encode(errors="surrogatepass")).hex()

    def prefixes(
        self, tenant: str, cache_salt: str | None, adapter: str | None, pages: Iterable[Sequence[int]]
    ) -> list[str]:
        """For each page, returns a digest of all tokens up to the page's end.

        The digests differ between tenants, salts and adapters, so replay notices a share that crosses any of those.
        """
        digest, digests = self._digest(b"namespace", ascii((tenant, cache_salt, adapter)).encode()), []
        for tokens in pages:
            digest = self._digest(b"prefix", digest + struct.pack(f"<{len(tokens)}I", *tokens))
            digests.append(digest.hex())
        return digests

    def canary(self, description: str) -> str:
        return self._digest(b"canary", description.encode()).hex()

    def binding_key(self, tenant_salt: str, request_id: str) -> bytes:
        return self._digest(b"binding", f"{tenant_salt}\0{request_id}".encode(), size=32)

    def adapters_key(self) -> bytes:
        return self._digest(b"adapters", b"", size=32)

    def former_name(self, name: str, holder: int) -> str:
        """`holder` counts the erased tenants that had this name, from 0."""
        return self._digest(b"former name", f"{holder}\0{name}".encode()).hex()

    def log_key(self, number: int) -> tuple[str, bytes]:
        """The name and the private key of a log's tree."""
        data = str(number).encode()
        return self._digest(b"log name", data).hex(), self._digest(b"log key", data, size=32)

    def instance(self) -> str:
        """Names the data directory that holds this key."""
        return self._digest(b"instance", b"").hex()

    def _digest(self, purpose: bytes, data: bytes, size: int = 16) -> bytes:
        return hashlib.blake2b(data, key=self._key, person=purpose, digest_size=size).digest()
