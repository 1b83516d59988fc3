"""The store in host memory."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tenure.engine.offload.job_thread import JobThread
from tenure.engine.offload.store import Place, StoredFrame


class HostStore:
    """Each payload is copied into a buffer that nothing else refers to, so that erasing it can zero it."""

    def __init__(self) -> None:
        self.capacity = math.inf
        self._pages: dict[Place, tuple[StoredFrame, bytearray]] = {}
        self._reader = JobThread("offload-host-read")
        self._writer = JobThread("offload-host-write")

    def write(self, frames: Sequence[StoredFrame], done: Callable[[list[bool]], None]) -> None:
        self._writer.map(self._write, frames, done)

    def read(self, places: Sequence[Place], done: Callable[[list[StoredFrame | None]], None]) -> None:
        self._reader.map(self._read, places, done)

    def erase(self, places: Sequence[Place], done: Callable[[list[bool]], None]) -> None:
        self._writer.map(self._erase, places, done)

    def close(self) -> None:
        self._reader.stop()
        self._writer.stop()

    def _write(self, stored: StoredFrame) -> bool:
        try:
            buffer = bytearray(bytes(stored.frame.payload))
        except MemoryError:
            return False
        self._pages[stored.place] = stored._replace(frame=replace(stored.frame, payload=b"")), buffer
        return True

    def _read(self, place: Place) -> StoredFrame | None:
        try:
            stored, buffer = self._pages[place]
            return stored._replace(frame=replace(stored.frame, payload=bytes(buffer)))
        except (KeyError, MemoryError):
            return None

    def _erase(self, place: Place) -> bool:
        if page := self._pages.pop(place, None):
            ctypes.memset((ctypes.c_char * len(page[1])).from_buffer(page[1]), 0, len(page[1]))
        return True
