"""A log's two secrets: the key of its digests, and the key that signs its checkpoints and receipts."""

import functools
import json
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from tenure.engine.audit.errors import BadKey, BadStorage
from tenure.engine.audit.files import write_file
from tenure.engine.audit.log import control
from tenure.engine.audit.records.actions import SigningKeyRotated
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.signing import parse_public_keys, public_pem, sign, vouch
from tenure.engine.audit.records.stored import Stored
from tenure.verify.errors import BadSignature
from tenure.verify.signatures import PublicKeys, fields_of, key_id_of

_KEY_BYTES = 32

Sign = Callable[[Stored], dict[str, Any]]


class Signer:
    """Reads its key for each statement, so a rotation takes effect at once. Only `rotate` ever makes a key."""

    def __init__(self, private_file: Path, public_folder: Path) -> None:
        self.private_file = private_file
        self._public_folder = public_folder

    def sign(self, document: Stored) -> dict[str, Any]:
        return sign(self.key(), document)

    def for_tenants(self, log_key: Ed25519PrivateKey | None) -> Sign:
        """Signs with vouchers, which lead to the present key from each earlier one, and from the log key."""
        key, files = self.key(), {file.stem: file for file in self._public_folder.glob("*.voucher")}
        vouchers, key_id = [vouch(log_key, successor=key)] if log_key else [], key_id_of(key.public_key())
        with suppress(OSError, BadSignature):  # a damaged voucher cuts off the keys before it, as a lost key does
            while file := files.pop(key_id, None):
                vouchers.insert(0, fields_of(file.read_bytes()))
                key_id = str(vouchers[0].get("key_id"))
        return functools.partial(sign, key, vouchers=vouchers)

    def rotate(self, *, replace: bool = True) -> str:
        """Makes a new private key. Public keys are kept for ever, so old signatures still verify.

        The old key vouches for it before it is replaced, so that no crash can leave the new one without a voucher.
        """
        key = Ed25519PrivateKey.generate()
        key_id = key_id_of(key.public_key())
        self.publish(key)
        with suppress(BadKey):  # there was no key, or it is lost
            voucher = json.dumps(vouch(self.key(), successor=key)).encode()
            write_file(self._public_folder / f"{key_id}.voucher", voucher, mode=0o644)
        pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        write_file(self.private_file, pem, replace=replace)
        return key_id

    def key(self) -> Ed25519PrivateKey:
        advice = "Restore it from a backup, or run `tenure audit rotate-key`."
        try:
            key = load_pem_private_key(self.private_file.read_bytes(), None)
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


class SecretKeys:
    def __init__(self, data_dir: Path, public_folder: Path) -> None:
        self.digest_key = data_dir / "secrets" / "digest.key"
        self.signer = Signer(data_dir / "secrets" / "signing.key", public_folder)
        self._data_dir = data_dir

    def digests(self) -> Digests:
        try:
            key = self.digest_key.read_bytes()
        except OSError as error:
            raise BadKey(f"{self.digest_key} cannot be read: {error.strerror}.") from error
        if len(key) != _KEY_BYTES:
            raise BadKey(f"{self.digest_key} should hold {_KEY_BYTES} bytes, and holds {len(key)}.")
        return Digests(key)

    def create_digest_key(self, *, unless_usable: bool = False) -> None:
        """Keeps an existing key, except that with `unless_usable` a key of the wrong length is replaced."""
        if not self.digest_key.exists() or (unless_usable and self.digest_key.stat().st_size != _KEY_BYTES):
            write_file(self.digest_key, secrets.token_bytes(_KEY_BYTES), replace=unless_usable)

    def signing_key_id(self) -> str | None:
        """None if the key cannot be read."""
        with suppress(BadKey):
            return key_id_of(self.signer.key().public_key())
        return None

    def create_missing(self) -> None:
        create_data_dir(self._data_dir)
        self.create_digest_key()
        if not self.signer.private_file.exists():
            self.signer.rotate(replace=False)
        self.signer.publish(self.signer.key())

    def rotate_signing_key(self, change: control.Change) -> str:
        create_data_dir(self._data_dir)
        retired = self.signing_key_id()
        change.record(SigningKeyRotated(key_id=(key_id := self.signer.rotate()), retired=retired))
        return key_id


def create_data_dir(path: Path) -> None:
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        if not any(path.iterdir()):  # an empty directory is made private, but one in use keeps its mode
            with suppress(PermissionError):
                path.chmod(0o700)
        (path / "secrets").mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise BadStorage(f"Cannot use {path} as the data directory: {error.strerror}.") from error
