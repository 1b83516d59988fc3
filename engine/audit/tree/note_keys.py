"""The private side of a verifier key, with which a log signs its checkpoints and a witness cosigns them."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tenure.verify.notes import Algorithm, NoteSignature, VerifierKey


class NoteKey:
    def __init__(self, name: str, algorithm: Algorithm, private: Ed25519PrivateKey) -> None:
        self.private = private
        self.verifier = VerifierKey(name, algorithm, private.public_key().public_bytes_raw())

    def sign(self, text: str, seconds: int = 0) -> NoteSignature:
        """A cosignature needs the time, in `seconds` since 1970."""
        time = b"" if self.verifier.algorithm is Algorithm.ED25519 else seconds.to_bytes(8, "big")
        signature = self.private.sign(self.verifier.message(text, seconds))
        return NoteSignature(self.verifier.name, self.verifier.id, time + signature)
