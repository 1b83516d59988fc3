"""Small files that must not be seen half written."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path


def write_file(path: Path, content: bytes, *, replace: bool = False, mode: int = 0o600) -> None:
    """The file appears whole and durable. Without `replace`, one that another process wrote first stays."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.chmod(mode)
        if replace:
            draft.replace(path)
        else:
            with suppress(FileExistsError):
                path.hardlink_to(draft)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
