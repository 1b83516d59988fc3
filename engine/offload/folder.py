"""One process's own folder inside --offload-dir, which may also hold other servers' folders and the user's files.

A process holds a lock in its folder for as long as it lives. So a folder whose lock is free was left by a crash.
"""

import errno
import fcntl
import os
import re
import secrets
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

_FOLDER = re.compile(r"tenure-offload-[0-9a-f]{32}")
_PAGE = re.compile(r"[0-9a-f]{32}\.page")
_LOCK = "lock"
_MOST_SPARED_BYTES = 2 << 30  # the audit log may be on the same disk, and the server stops serving if that fills


class OwnFolder:
    def __init__(self, parent: Path) -> None:
        """Raises OSError if it cannot be written to. A disk that is only full is tried again at each write."""
        self.path = parent / f"tenure-offload-{secrets.token_hex(16)}"
        self._locks = ExitStack()
        try:
            self._make()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise

    def new_name(self) -> str:
        return f"{secrets.token_hex(16)}.page"

    def room(self) -> int:
        """How many more bytes the disk can spare. It makes the folder again if somebody has deleted or emptied it."""
        if not (self.path / _LOCK).exists():
            self._make()
        disk = shutil.disk_usage(self.path)
        return disk.free - min(_MOST_SPARED_BYTES, disk.total // 20)

    def create(self, name: str) -> BinaryIO:
        return open(self.path / name, "xb", opener=_private)

    def open(self, name: str) -> BinaryIO:
        return open(self.path / name, "rb", opener=_private)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            (self.path / name).lstat()  # a read-only disk refuses even to delete a file that it does not have
            (self.path / name).unlink()

    def remove(self) -> None:
        with suppress(OSError), self._locks:
            _remove(self.path)

    def remove_leftovers(self) -> None:
        with suppress(OSError):
            for path in self.path.parent.iterdir():
                if _FOLDER.fullmatch(path.name) and path != self.path and not path.is_symlink():
                    with suppress(OSError), open(path / _LOCK, "r+b", opener=_private) as lock:
                        if os.fstat(lock.fileno()).st_size:  # its owner writes to it only once it has the lock
                            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                            _remove(path)

    def _make(self) -> None:
        self._locks.close()
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        lock = self._locks.enter_context(open(self.path / _LOCK, "wb", buffering=0, opener=_private))  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock.write(b"A Tenure server keeps encrypted pages here. They are useless once it has stopped.\n")
        except OSError:
            (self.path / _LOCK).unlink()
            raise


def _private(path: str, flags: int) -> int:
    """Follows no link, and does not wait for a pipe that has been put in a file's place."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _remove(folder: Path) -> None:
    """Deletes only what a server has put there. A folder that holds anything else stays."""
    for path in folder.iterdir():
        if _PAGE.fullmatch(path.name):
            path.unlink()
    (folder / _LOCK).unlink()
    folder.rmdir()
