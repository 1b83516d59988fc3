"""The real stores, on real files."""

import asyncio
import errno
import os
import shutil
import threading
from collections import namedtuple
from contextlib import closing
from pathlib import Path

import pytest

from tenure.engine.api import Holder
from tenure.engine.kv.tables import PageRef
from tenure.engine.kv.transfer import Manifest, PageFrame
from tenure.engine.offload.disk import DiskStore
from tenure.engine.offload.folder import OwnFolder
from tenure.engine.offload.host import HostStore
from tenure.engine.offload.store import Place, StoredFrame

SECRET = b"the tenant's secret " * 60_000  # more than one chunk


def page(number, generation=1, payload=SECRET):
    manifest = Manifest("acme", Holder(1, 0, 0), "model", 32, b"digest", None)
    return StoredFrame(Place(0, PageRef(number, generation)), PageFrame(1, manifest, 0, 0, 32, payload, 0))


async def ask(method, *items):
    done = asyncio.get_running_loop().create_future()
    method(items, done.set_result)
    return await done


def files(folder):
    return sorted(folder.rglob("*.page"))


@pytest.fixture
async def disk(tmp_path):
    with closing(DiskStore(OwnFolder(tmp_path))) as store:
        yield store


async def test_host_memory_gives_a_page_back_and_zeroes_it_when_it_is_erased():
    with closing(HostStore()) as store:
        assert await ask(store.write, page(0)) == [True]
        assert await ask(store.read, page(0).place, page(0, generation=2).place) == [page(0), None]
        [(_, buffer)] = store._pages.values()
        assert await ask(store.erase, page(0).place) == [True]
        assert (buffer, await ask(store.read, page(0).place)) == (bytes(len(SECRET)), [None])


async def test_files_of_equal_pages_have_nothing_in_common_but_their_size(disk, tmp_path):
    await ask(disk.write, page(0), page(1))
    one, other = (file.read_bytes() for file in files(tmp_path))
    blocks = [data[start : start + 16] for data in (one, other) for start in range(0, len(data), 16)]
    assert (len(one), len(set(blocks))) == (len(other), len(blocks))
    assert b"secret" not in one
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}
    assert await ask(disk.read, page(1).place, page(0).place) == [page(1), page(0)]


def swap_chunks(file, other):
    data, size = file.read_bytes(), (1 << 20) + 16
    file.write_bytes(data[size : 2 * size] + data[:size] + data[2 * size :])


DAMAGE = {
    "flipped": lambda file, other: file.write_bytes(bytes([(data := file.read_bytes())[0] ^ 1]) + data[1:]),
    "cut": lambda file, other: os.truncate(file, 100),
    "cut between chunks": lambda file, other: os.truncate(file, (1 << 20) + 16),
    "emptied": lambda file, other: os.truncate(file, 0),
    "grown": lambda file, other: file.write_bytes(file.read_bytes() + b"x"),
    "reordered": swap_chunks,
    "swapped": lambda file, other: shutil.copy(other, file),
    "deleted": lambda file, other: file.unlink(),
    "a pipe": lambda file, other: (file.unlink(), os.mkfifo(file)),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_file_is_not_found(disk, tmp_path, damage):
    first, second = page(0, payload=SECRET * 2), page(1, payload=SECRET * 2)
    await ask(disk.write, first)
    [file] = files(tmp_path)
    await ask(disk.write, second)
    [other] = set(files(tmp_path)) - {file}
    DAMAGE[damage](file, other)
    assert await ask(disk.read, first.place, second.place) == [None, second]
    assert (await ask(disk.erase, first.place), files(tmp_path)) == ([True], [other])


async def test_an_earlier_file_of_the_same_page_and_content_is_not_found(disk, tmp_path):
    await ask(disk.write, page(0))
    old = files(tmp_path)[0].read_bytes()
    await ask(disk.erase, page(0).place)
    await ask(disk.write, page(0, generation=2))
    files(tmp_path)[0].write_bytes(old)
    assert await ask(disk.read, page(0, generation=2).place, page(0).place) == [None, None]


async def test_a_deleted_folder_is_made_again(tmp_path):
    with closing(DiskStore(OwnFolder(tmp_path / "offload"))) as disk:
        await ask(disk.write, page(0))
        shutil.rmtree(tmp_path / "offload")
        assert await ask(disk.write, page(1)) == [True]
        OwnFolder(tmp_path / "offload").remove_leftovers()
        assert await ask(disk.read, page(0).place, page(1).place) == [None, page(1)]
        assert await ask(disk.erase, page(0).place) == [True]


async def test_the_last_of_a_disk_is_left_to_the_audit_log(disk, tmp_path, monkeypatch):
    usage = namedtuple("usage", "total used free")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(10**12, 0, 2 * 10**9))
    assert (await ask(disk.write, page(0)), files(tmp_path)) == ([False], [])
    assert await ask(disk.erase, page(0).place) == [True]


async def test_a_disks_capacity_is_what_it_holds_and_what_it_can_spare(disk, tmp_path, monkeypatch):
    room = 2 * len(SECRET) + 5
    monkeypatch.setattr(OwnFolder, "room", lambda folder: room - len(SECRET) * len(files(tmp_path)))
    assert (await ask(disk.write, page(0), page(1), page(2)), disk.capacity) == ([True, True, False], room)
    assert await ask(disk.erase, page(0).place, page(2).place) == [True, True]
    assert (await ask(disk.write, page(3)), disk.capacity) == ([True], room)


async def test_a_file_that_cannot_be_deleted_loses_its_key_but_does_not_count_as_erased(disk, tmp_path, monkeypatch):
    def refuse(path):
        raise OSError(errno.EROFS, "Read-only file system")

    await ask(disk.write, page(0))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", refuse)
        assert (await ask(disk.erase, page(0).place), await ask(disk.read, page(0).place)) == ([False], [None])
    assert (await ask(disk.erase, page(0).place), files(tmp_path)) == ([True], [])


async def test_a_read_does_not_wait_for_a_write(disk, monkeypatch):
    await ask(disk.write, page(0))
    allowed, create = threading.Event(), OwnFolder.create
    monkeypatch.setattr(OwnFolder, "create", lambda *arguments: allowed.wait() and create(*arguments))
    writing = asyncio.create_task(ask(disk.write, page(1)))
    assert (await ask(disk.read, page(0).place), writing.done()) == ([page(0)], False)
    allowed.set()
    assert await writing == [True]


async def test_a_read_of_host_memory_does_not_wait_for_a_write():
    allowed = threading.Event()

    class SlowPayload:
        def __bytes__(self):
            allowed.wait(10)
            return SECRET

    with closing(HostStore()) as store:
        await ask(store.write, page(0))
        store.write([page(1, payload=SlowPayload())], lambda results: None)
        assert await ask(store.read, page(0).place, page(1).place) == [page(0), None]
        allowed.set()


async def test_only_what_a_dead_server_left_is_cleaned_up(disk, tmp_path):
    await ask(disk.write, page(0))
    dead, visited = OwnFolder(tmp_path), OwnFolder(tmp_path)
    for folder in (dead, visited):
        folder.create(folder.new_name()).close()
        folder._locks.close()
    lookalike = tmp_path / f"tenure-offload-{'0' * 32}"
    lookalike.mkdir()
    users = [tmp_path / dead.new_name(), tmp_path / "lock", visited.path / "notes.txt", lookalike / dead.new_name()]
    for file in users:
        file.write_text("mine")

    with closing(DiskStore(OwnFolder(tmp_path))) as second:
        await ask(second.write, page(0))
    assert (dead.path.exists(), files(visited.path)) == (False, [])
    assert all(file.read_text() == "mine" for file in users)
    assert await ask(disk.read, page(0).place) == [page(0)]
    assert len(list(tmp_path.glob("tenure-offload-*"))) == 3  # the second has removed its own
