"""Runs archiving or expiry on copies of a data directory, and kills each run after one more of its writes.

Usage: python -m tests.support.killing archive|expire SOURCE TARGET. The copies are TARGET/1, TARGET/2 and so on.
"""

import itertools
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pyarrow.fs
import pytest

from tenure.engine.audit.archive.folder import ArchiveFolder
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.retention import expiry, keeper
from tenure.ops.settings import Settings
from tests.support import archives
from tests.support.incidents import disk_image


def stop_after_writes(monkeypatch, count, stop):
    """Calls `stop` after the count-th commit, or writing, renaming or deletion of a file."""
    writes = itertools.count(1)

    def counted(action):
        def act(*arguments):
            action(*arguments)
            if next(writes) == count:
                stop()

        return act

    def counted_block(block):
        @contextmanager
        def enter(database):
            with block(database) as connection:
                yield connection
            counted(lambda: None)()

        return enter

    class Files(pyarrow.fs.LocalFileSystem):
        move = counted(pyarrow.fs.LocalFileSystem.move)
        delete_file = counted(pyarrow.fs.LocalFileSystem.delete_file)

    monkeypatch.setattr(ArchiveFolder, "_store", property(lambda folder: (Files(), folder.location)))
    monkeypatch.setattr(ArchiveFolder, "write_pending", counted(ArchiveFolder.write_pending))
    monkeypatch.setattr(Database, "write", counted_block(Database.write))
    monkeypatch.setattr(keeper, "_RECORDS_AT_ONCE", 700)
    monkeypatch.setattr(expiry, "_SEGMENTS_AT_ONCE", 1)
    archives.use_small_segments(monkeypatch, 1000)


def main(verb, source, target):
    for count in itertools.count(1):
        copy = disk_image(source, Path(target, str(count)))
        if not (child := os.fork()):
            stop_after_writes(pytest.MonkeyPatch(), count, lambda: os.kill(os.getpid(), signal.SIGKILL))
            getattr(archives, verb)(Settings(data_dir=copy))
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
