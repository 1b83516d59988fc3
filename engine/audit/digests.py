"""Keyed digests (A5). Without the key, which lives outside the database, they confirm no guess."""

import hashlib


class Digests:
    def __init__(self, key: bytes) -> None:
        self._key = key

    def user(self, tenant: str, user: str) -> str:
        """Differs between tenants, so the log cannot link one person across them."""
        return self._digest(b"user", f"{tenant}\0{user}".encode(errors="surrogatepass")).hex()

    def instance(self) -> str:
        """Names the data directory that holds this key."""
        return self._digest(b"instance", b"").hex()

    def _digest(self, purpose: bytes, data: bytes) -> bytes:
        return hashlib.blake2b(data, key=self._key, person=purpose, digest_size=16).digest()
