"""The store on disk: a file for each page, encrypted and authenticated with AES-256-GCM.

Each write has a new random key, which exists only in memory. So no nonce is ever used twice with one key, a file that
was swapped, cut or brought back from earlier fails its tag, and a page whose key is gone cannot be read from any copy.
A file has a random name, and nothing in it but ciphertext. All pages of a cache group have one size.
"""

import errno
import logging
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tenure.engine.offload.folder import OwnFolder
from tenure.engine.offload.job_thread import JobThread
from tenure.engine.offload.store import Place, StoredFrame

log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20  # each is sealed by itself, so that a large state never holds the GIL for long
_TAG_BYTES = 16
_CLOSING_SECONDS = 2


@dataclass(frozen=True, slots=True)
class _File:
    name: str
    key: bytes = field(repr=False)
    size: int  # of the payload
    stored: StoredFrame  # without its payload

    def chunks(self) -> list[tuple[bytes, int, int]]:
        """Each one's nonce, and its start and end in the payload."""
        starts = range(0, self.size, _CHUNK_BYTES)
        return [(start.to_bytes(12), start, min(start + _CHUNK_BYTES, self.size)) for start in starts]

    @property
    def associated_data(self) -> bytes:
        frame = self.stored.frame
        return repr((self.stored.place, frame.manifest, frame.group, frame.position, self.size)).encode()


class DiskStore:
    def __init__(self, folder: OwnFolder) -> None:
        self.capacity = math.inf  # each write measures it
        self._folder = folder
        self._files: dict[Place, _File] = {}
        self._stored_bytes = 0
        self._undeleted: dict[Place, str] = {}  # the names of files, for another try
        self._is_failing = False
        self._reader = JobThread("offload-read")
        self._writer = JobThread("offload-write", first_job=folder.remove_leftovers)

    def write(self, frames: Sequence[StoredFrame], done: Callable[[list[bool]], None]) -> None:
        self._writer.map(self._write, frames, done)

    def read(self, places: Sequence[Place], done: Callable[[list[StoredFrame | None]], None]) -> None:
        self._reader.map(self._read, places, done)

    def erase(self, places: Sequence[Place], done: Callable[[list[bool]], None]) -> None:
        self._writer.map(self._erase, places, done)

    def close(self) -> None:
        self._reader.stop()
        self._writer.stop(self._folder.remove, seconds=_CLOSING_SECONDS)

    def _write(self, stored: StoredFrame) -> bool:
        payload = memoryview(bytes(stored.frame.payload))
        header = stored._replace(frame=replace(stored.frame, payload=b""))
        file = _File(self._folder.new_name(), secrets.token_bytes(32), len(payload), header)
        cipher, associated_data = AESGCM(file.key), file.associated_data
        try:
            room = self._folder.room()
            self.capacity = self._stored_bytes + room
            if room < file.size:
                raise OSError(errno.ENOSPC, "The disk is nearly full")
            with self._folder.create(file.name) as out:
                for nonce, start, end in file.chunks():
                    out.write(cipher.encrypt(nonce, payload[start:end], associated_data))
        except (OSError, MemoryError) as error:
            if not self._is_failing:
                log.warning("Pages cannot be offloaded to %s, so they are dropped: %s", self._folder.path, error)
            self._is_failing = True
            self._undeleted[stored.place] = file.name  # a part of it may have been written
            return False
        self._files[stored.place] = file
        self._stored_bytes += file.size
        self._is_failing = False
        return True

    def _read(self, place: Place) -> StoredFrame | None:
        if not (file := self._files.get(place)):
            return None
        cipher, associated_data = AESGCM(file.key), file.associated_data
        try:
            with self._folder.open(file.name) as source:
                payload = b"".join(
                    cipher.decrypt(nonce, source.read(end - start + _TAG_BYTES), associated_data)
                    for nonce, start, end in file.chunks()
                )
                if source.read(1):
                    return None
        except (OSError, MemoryError, InvalidTag):
            return None
        return file.stored._replace(frame=replace(file.stored.frame, payload=payload))

    def _erase(self, place: Place) -> bool:
        """The key goes even if the file cannot."""
        if file := self._files.pop(place, None):
            self._undeleted[place] = file.name
            self._stored_bytes -= file.size
        if name := self._undeleted.get(place):
            try:
                self._folder.delete(name)
            except OSError:
                return False
            del self._undeleted[place]
        return True
