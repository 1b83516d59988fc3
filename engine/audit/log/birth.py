"""Tells a file from a copy of it. A rename, a remount and a change of owner all leave a file's birth as it was.

An inode's number would not be enough, since a copy that replaces a deleted file often gets that file's number.
"""

import ctypes
import os
import struct
from pathlib import Path
from typing import NamedTuple

# Python has no statx, which is the only way to ask Linux when a file was created.
_AT_FDCWD, _AT_EMPTY_PATH, _STATX_BTIME = -100, 0x1000, 0x800
_STATX = struct.Struct("=I76xqI164x")  # the mask, and the seconds and nanoseconds of the birth


class Birth(NamedTuple):
    inode: int
    nanoseconds: int  # since 1970, or 0 if the file system keeps no time of birth that a copy cannot set

    @classmethod
    def of(cls, file: Path | int) -> "Birth":
        """Takes a path or a descriptor. It opens nothing, because closing a SQLite file would drop its locks."""
        inode, buffer = os.stat(file).st_ino, ctypes.create_string_buffer(_STATX.size)  # noqa: PTH116
        where = (file, b"", _AT_EMPTY_PATH) if isinstance(file, int) else (_AT_FDCWD, os.fsencode(file), 0)
        if statx := getattr(ctypes.CDLL(None), "statx", None):
            statx(*where, _STATX_BTIME, buffer)
        mask, seconds, nanoseconds = _STATX.unpack(buffer.raw)
        return cls(inode, seconds * 10**9 + nanoseconds if mask & _STATX_BTIME else 0)

    def __str__(self) -> str:
        return f"{self.inode} {self.nanoseconds}"

    def is_written_as(self, text: str) -> bool:
        """The time decides where there is one, because some network file systems renumber files at each mount."""
        inode, _, nanoseconds = text.partition(" ")
        if self.nanoseconds and nanoseconds.isdecimal() and int(nanoseconds):
            return self.nanoseconds == int(nanoseconds)
        return inode == str(self.inode)
