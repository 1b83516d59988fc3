"""What a cluster adds: pages over TLS between two processes, and the log in PostgreSQL."""

import asyncio
import multiprocessing
import secrets
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing

import torch
import uvloop
from sqlalchemy import create_engine

from tenure.engine.audit import control
from tenure.engine.audit.database import Database
from tenure.engine.audit.facts import Holder, Kind, PageFact
from tenure.engine.audit.writer import LogWriter
from tenure.engine.cluster.link import Link
from tenure.engine.cluster.trust import Trust
from tenure.engine.cluster.wire import Address, Drain
from tenure.engine.frames import Manifest, PageFrame, checksum
from tenure.engine.guards.transfer import TransferVerifier
from tenure.kernels.interface import KvLayout
from tenure.kernels.memory import PageMemory
from tenure.migrations import schema
from tenure.ops import host
from tenure.ops.bench.figure import Figure
from tenure.ops.settings import Settings

_LAYOUT = KvLayout((30, 2, 3), 64, torch.bfloat16)  # the default model's
_SLOTS, _POOL_PAGES, _PAGES = 32, 256, 2000
_PAGE_BYTES = _SLOTS * _LAYOUT.token_bytes
_MANIFEST = Manifest("bench", Holder(1, 0, 0), "model", _PAGES * _SLOTS, bytes(16))
_RECORDS = 500_000

End = Callable[[socket.socket, bytes], float]


def transfer(settings: Settings) -> Iterator[Figure]:
    """From pool to pool, with both checksums, beside a socket that only sends and receives."""
    rounds = [(_rate(_send_pages, _receive_pages), _rate(_send_plain, _receive_plain)) for _ in range(3)]
    yield Figure("transfer", statistics.median(ours for ours, _ in rounds), "MB/s")
    yield Figure("plain TLS socket", statistics.median(plain for _, plain in rounds), "MB/s")
    yield Figure("transfer, ratio", statistics.median(ours / plain for ours, plain in rounds), "x")


def _rate(send: End, receive: End) -> float:
    secret = secrets.token_bytes(32)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        receiver = multiprocessing.get_context("spawn").Process(target=receive, args=(listener, secret))
        receiver.start()
        seconds = send(listener, secret)
        receiver.join()
    if receiver.exitcode:
        raise OSError("The receiver failed.")
    return _PAGES * _PAGE_BYTES / seconds / 1e6


def _send_plain(listener: socket.socket, secret: bytes) -> float:
    payload = bytes(_PAGE_BYTES)
    with Trust.of(secret).client.wrap_socket(socket.create_connection(listener.getsockname())) as tls:
        start = time.perf_counter()
        for _ in range(_PAGES):
            tls.sendall(payload)
        tls.recv(1)
        return time.perf_counter() - start


def _receive_plain(listener: socket.socket, secret: bytes) -> float:
    buffer, left = bytearray(_PAGE_BYTES), _PAGES * _PAGE_BYTES
    with Trust.of(secret).server.wrap_socket(listener.accept()[0], server_side=True) as tls:
        while left > 0:
            left -= tls.recv_into(buffer) or left
        return tls.send(b".")


def _send_pages(listener: socket.socket, secret: bytes) -> float:
    host.keep_freed_memory()
    memory, link = PageMemory(_POOL_PAGES, _SLOTS, _LAYOUT), Link()

    async def send() -> float:
        await link.connect(Address(0, *listener.getsockname()), Trust.of(secret), gateway=False)
        start = time.perf_counter()
        for page in range(_PAGES):
            payload, position = memory.gather(page % _POOL_PAGES, _SLOTS), page * _SLOTS
            link.send([PageFrame(1, _MANIFEST, position, _SLOTS, payload, checksum(payload, 1, position))])
            await link.drained()
        async for _ in link.messages():
            link.close()
        return time.perf_counter() - start

    return uvloop.run(send())


def _receive_pages(listener: socket.socket, secret: bytes) -> float:
    host.keep_freed_memory()
    memory, verifier = PageMemory(_POOL_PAGES, _SLOTS, _LAYOUT), TransferVerifier(_SLOTS, _LAYOUT.token_bytes)

    async def receive() -> float:
        links, pages = asyncio.Queue[Link](), 0
        await Link.serve(listener, Trust.of(secret), links.put_nowait)
        async for frame in (link := await links.get()).messages():
            if isinstance(frame, PageFrame):
                verifier.check_frame(_MANIFEST, pages * _SLOTS, frame)
                memory.scatter(pages % _POOL_PAGES, _SLOTS, frame.payload)
                if (pages := pages + 1) == _PAGES:
                    link.send([Drain()])
        return pages

    return uvloop.run(receive())


def postgresql(settings: Settings) -> Iterator[Figure]:
    """One chain, hashed and durable, in a database of its own. Every record is one page, which is the worst case."""
    if not settings.database_url or (server := Database(settings.database_url)).file:
        print("Skipping postgresql. It needs a --database-url whose role may create a database.", file=sys.stderr)
        return
    name = f"tenure_bench_{secrets.token_hex(4)}"
    with create_engine(server.url, isolation_level="AUTOCOMMIT").connect() as admin:
        admin.exec_driver_sql(f"CREATE DATABASE {name}")
        try:
            with closing(Database(server.url.set(database=name))) as database:
                with database.exclusive() as connection:
                    schema.upgrade(connection)
                size, seconds = database.size(), uvloop.run(_write_events(database))
                yield Figure("page events into PostgreSQL", _RECORDS / seconds, "a second", at_least=50_000)
                yield Figure("each record, with its indexes", (database.size() - size) / _RECORDS, "bytes")
        finally:
            admin.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


async def _write_events(database: Database) -> float:
    with control.change(database, "bench") as change:
        writer = LogWriter(database, control.open_chain(change))
    async with asyncio.TaskGroup() as tasks:
        writing, start = tasks.create_task(writer.run()), time.perf_counter()
        for n in range(_RECORDS):
            request = (1 << 40) + n // 10_000 * 256 + n % 256  # a batch's worth are running at any time
            writer.append(
                PageFact(Kind.WRITE.value, 1, request, 0, 0, n // 256, n * 7 % 20_000, 1, n, 0, _SLOTS, n % 4096)
            )
            if n % 1000 == 0:
                await asyncio.sleep(0)
                await writer.room()
        await writer.durable(writer.last_seq)
        writing.cancel()
    return time.perf_counter() - start
