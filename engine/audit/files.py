"""Small files that must survive a power cut and never be seen half written, and locks on files."""

import fcntl
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_NEARLY_FULL_BYTES = 256 << 10


def write_file(path: Path, content: bytes, *, replace: bool = False, mode: int = 0o600) -> None:
    """Writes a file atomically and durably. Without `replace`, a file that already exists is left as it is."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            sync(file.fileno())
        draft.chmod(mode)
        if replace:
            draft.replace(path)
        else:
            with suppress(FileExistsError):
                path.hardlink_to(draft)
    sync_path(path.parent)


def sync(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's cache, and only F_FULLFSYNC empties that."""
    os.fsync(descriptor)
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):  # some file systems do not offer it
            fcntl.fcntl(descriptor, full_sync)


def sync_path(path: Path) -> None:
    """Makes a file durable, or the names of a folder's new files."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def take_lock(descriptor: int, mode: int, seconds: float) -> bool:
    """Tries to take the file lock for up to `seconds`, and returns whether it did."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.001)


def disk_is_full(file: Path) -> bool:
    return file.parent.is_dir() and shutil.disk_usage(file.parent).free < _NEARLY_FULL_BYTES
