"""The signing key and the public keys, as files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tenure.engine.audit.errors import BadKey
from tenure.engine.audit.files import write_file
from tenure.engine.audit.records.signing import PublicKeys, key_id_of, parse_public_keys, public_pem, sign
from tenure.engine.audit.records.stored import Stored


class Signer:
    """Reads its key for each statement, so a rotation takes effect at once. Only `rotate` ever makes a key."""

    def __init__(self, private_file: Path, public_folder: Path) -> None:
        self.private_file = private_file
        self._public_folder = public_folder

    def sign(self, document: Stored) -> dict[str, Any]:
        return sign(self.key(), document)

    def rotate(self, *, replace: bool = True) -> str:
        """Makes a new private key. Public keys are kept for ever, so old signatures still verify."""
        key = Ed25519PrivateKey.generate()
        self.publish(key)
        write_file(self.private_file, _private_pem(key), replace=replace)
        return key_id_of(key.public_key())

    def key(self) -> Ed25519PrivateKey:
        advice = "Restore it from a backup, or run `tenure audit rotate-key`."
        try:
            key = serialization.load_pem_private_key(self.private_file.read_bytes(), None)
        except OSError as error:
            raise BadKey(f"{self.private_file} cannot be read: {error.strerror}. {advice}") from error
        except (TypeError, ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise BadKey(f"{self.private_file} is not an Ed25519 key. {advice}")
        return key

    def publish(self, key: Ed25519PrivateKey) -> None:
        if not (file := self._public_folder / f"{key_id_of(key.public_key())}.pem").exists():
            self._public_folder.mkdir(parents=True, exist_ok=True)
            write_file(file, public_pem(key.public_key()).encode(), mode=0o644)


def load_public_keys(files: Iterable[Path]) -> PublicKeys:
    return {name: key for file in files for name, key in parse_public_keys(file.read_bytes(), str(file)).items()}


def _private_pem(key: Ed25519PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
