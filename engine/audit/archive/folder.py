"""The archive's files, in a local folder or an object store.

A file is written under a pending name, and gets its own name only once its act is in the log. So a reader of
*.parquet never sees a segment that the log does not vouch for.
"""

import functools
import hashlib
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tenure.engine.audit.archive.catalog import File
from tenure.engine.audit.errors import DamagedFile
from tenure.engine.audit.files import sync_path, write_file

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

_PENDING = ".pending"
_LISTINGS = 5


class LogFolder:
    """One log's files in a local folder or an object store."""

    def __init__(self, location: str, log: str) -> None:
        """`location` is an absolute path or a URI. Several logs may share it, since a file's name begins with `log`."""
        self.location = location
        self._prefix = f"{log}-"

    @functools.cached_property
    def _store(self) -> tuple["FileSystem", str]:
        from pyarrow import fs  # slow to import, and needed only once a log has an archive

        try:
            store, root = fs.FileSystem.from_uri(self.location)
        except ValueError as error:
            raise OSError(f"The archive cannot be at {self.location}: {error}") from error
        return store, root

    @property
    def _local_folder(self) -> Path | None:
        if (folder := Path(self.location)).is_absolute():  # most commands ask this, and pyarrow is slow to import
            return folder
        return Path(self._store[1]) if self._store[0].type_name == "local" else None

    def _path(self, name: str) -> str:
        return f"{self._store[1].rstrip('/')}/{self._prefix}{name}"

    def sizes(self) -> dict[str, int]:
        """The size of each of this log's files, by name."""
        if folder := self._local_folder:
            return _local_sizes(folder, self._prefix)
        from pyarrow import fs

        listed = self._store[0].get_file_info(fs.FileSelector(self._store[1], allow_not_found=True))
        return {
            each.base_name.removeprefix(self._prefix): each.size
            for each in listed
            if each.is_file and each.base_name.startswith(self._prefix)
        }

    def get(self, name: str) -> bytes | None:
        """Returns None if there is no such file."""
        with suppress(FileNotFoundError):
            if folder := self._local_folder:
                return (folder / f"{self._prefix}{name}").read_bytes()
            with self._store[0].open_input_stream(self._path(name), None) as stream:
                return bytes(stream.read())
        return None

    def put(self, name: str, content: bytes) -> None:
        """The file is durable once this returns, and is never seen half written."""
        if folder := self._local_folder:  # pyarrow does not sync a local file
            folder.mkdir(parents=True, exist_ok=True)
            write_file(folder / f"{self._prefix}{name}", content, replace=True, mode=0o644)
        else:
            with self._store[0].open_output_stream(self._path(name), None) as stream:
                stream.write(content)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            if folder := self._local_folder:
                (folder / f"{self._prefix}{name}").unlink()
            else:
                self._store[0].delete_file(self._path(name))


class ArchiveFolder(LogFolder):
    def check_size(self, file: File, sizes: dict[str, int]) -> None:
        if (size := sizes.get(file.name, sizes.get(file.name + _PENDING))) != file.size:
            raise self._damage(file, is_missing=size is None)

    def read(self, file: File) -> bytes:
        """Raises DamagedFile unless the content is what the act signed."""
        if (content := self.read_unchecked(file)) is None or hashlib.sha256(content).hexdigest() != file.sha256:
            raise self._damage(file, is_missing=content is None)
        return content

    def read_unchecked(self, file: File) -> bytes | None:
        for name in (file.name, file.name + _PENDING, file.name):  # it may be renamed between two attempts
            if (content := self.get(name)) is not None:
                return content
        return None

    def write_pending(self, file: File, content: bytes) -> None:
        self.put(file.name + _PENDING, content)

    def settle(self, current: Iterable[File], obsolete: Iterable[File] = ()) -> None:
        """Makes the folder agree with the catalog, whatever an interrupted run left. Unknown files are left alone."""
        store, present, wanted = self._store[0], self.sizes(), {file.name for file in current}
        pending = {name for name in present if name.endswith(_PENDING)}
        ready = {name for name in pending if name.removesuffix(_PENDING) in wanted}
        for name in (pending - ready) | (present.keys() & {file.name for file in obsolete} - wanted):
            store.delete_file(self._path(name))
        for name in ready:
            store.move(self._path(name), self._path(name.removesuffix(_PENDING)))
        if folder := self._local_folder:
            for draft in folder.glob(f"tmp*/{self._prefix}*{_PENDING}"):  # `write_file` was killed as it wrote this
                shutil.rmtree(draft.parent)
            if present:
                sync_path(folder)

    def strays(self, current: Iterable[File]) -> list[str]:
        """The files of page events that no act of this log names. A history that was lost in a restore wrote them."""
        return sorted({name for name in self.sizes() if name.endswith(".parquet")} - {file.name for file in current})

    def _damage(self, file: File, *, is_missing: bool) -> DamagedFile:
        state = "is missing from" if is_missing else "was edited or swapped in"
        return DamagedFile(f"the archive file {self._prefix}{file.name} {state} {self.location}")


def _local_sizes(folder: Path, prefix: str) -> dict[str, int]:
    for _ in range(_LISTINGS):
        with suppress(FileNotFoundError):  # a pending file got its own name meanwhile, or an expired one was deleted
            return {file.name.removeprefix(prefix): file.stat().st_size for file in folder.glob(f"{prefix}*")}
    raise OSError(f"A file in {folder} cannot be found, although it is listed. It may be a broken link.")
