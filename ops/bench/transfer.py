"""Pages over TLS, between two processes."""

import asyncio
import multiprocessing
import secrets
import socket
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import uvloop

from tenure.engine.api import Holder
from tenure.engine.audit.records.facts import Rule
from tenure.engine.cluster.connection import Connection
from tenure.engine.cluster.trust import Trust
from tenure.engine.guards.transfer import TransferVerifier
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.kv.transfer import Manifest, PageFrame, checksum
from tenure.engine.protocol.messages import Address, Drain, Message
from tenure.kernels.interface import KvLayout
from tenure.kernels.memory import PageMemory
from tenure.ops import host
from tenure.ops.bench.figure import Figure, median_ratio
from tenure.ops.settings import Settings

_LAYOUT = KvLayout((30, 2, 3), 64, torch.bfloat16)  # the default model's
_SLOTS, _POOL_PAGES, _PAGES = 32, 256, 2000
_GROUP = CacheGroup("full_attention", Rule.ALL, _LAYOUT.token_bytes, _SLOTS)
_MANIFEST = Manifest("bench", Holder(1, 0, 0), "model", _PAGES * _SLOTS, bytes(16), adapter=None)

End = Callable[[socket.socket, bytes], float]


def transfer(settings: Settings) -> Iterator[Figure]:
    """From pool to pool, with both checksums, beside a socket that only sends and receives."""
    rounds = [(_rate(_send_pages, _receive_pages), _rate(_send_plain, _receive_plain)) for _ in range(3)]
    ours, plain = zip(*rounds, strict=True)
    yield Figure("transfer", statistics.median(ours), "MB/s")
    yield Figure("plain TLS socket", statistics.median(plain), "MB/s")
    yield Figure("transfer, ratio", median_ratio(ours, plain), "x")


def _rate(send: End, receive: End) -> float:
    secret = secrets.token_bytes(32)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        receiver = multiprocessing.get_context("spawn").Process(target=receive, args=(listener, secret))
        receiver.start()
        seconds = send(listener, secret)
        receiver.join()
    if receiver.exitcode:
        raise OSError("The receiver failed.")
    return _PAGES * _GROUP.page_bytes / seconds / 1e6


def _send_plain(listener: socket.socket, secret: bytes) -> float:
    payload = bytes(_GROUP.page_bytes)
    with Trust.of(secret).client.wrap_socket(socket.create_connection(listener.getsockname())) as tls:
        start = time.perf_counter()
        for _ in range(_PAGES):
            tls.sendall(payload)
        tls.recv(1)
        return time.perf_counter() - start


def _receive_plain(listener: socket.socket, secret: bytes) -> float:
    buffer, left = bytearray(_GROUP.page_bytes), _PAGES * _GROUP.page_bytes
    with Trust.of(secret).server.wrap_socket(listener.accept()[0], server_side=True) as tls:
        while left > 0:
            left -= tls.recv_into(buffer) or left
        return tls.send(b".")


def _send_pages(listener: socket.socket, secret: bytes) -> float:
    host.keep_freed_memory()
    memory, connection = PageMemory(_POOL_PAGES, _SLOTS, _LAYOUT), Connection()

    async def send() -> float:
        await connection.connect(Address(0, *listener.getsockname()), Trust.of(secret))
        start = time.perf_counter()
        for page in range(_PAGES):
            payload, position = memory.gather(page % _POOL_PAGES, _SLOTS), page * _SLOTS
            frame = PageFrame(1, _MANIFEST, 0, position, _SLOTS, payload, checksum(payload, 1, 0, position))
            connection.channel.send([frame])
            await connection.drained()
        connection.channel.on_message = lambda _: connection.channel.close()
        await connection.listen()
        return time.perf_counter() - start

    return uvloop.run(send())


def _receive_pages(listener: socket.socket, secret: bytes) -> float:
    host.keep_freed_memory()
    memory, verifier = PageMemory(_POOL_PAGES, _SLOTS, _LAYOUT), TransferVerifier([_GROUP])

    async def receive() -> float:
        accepted = asyncio.Queue[Connection]()
        await Connection.serve(listener, Trust.of(secret), accepted.put_nowait)
        connection = await accepted.get()

        def take(frame: Message) -> None:
            if isinstance(frame, PageFrame):
                verifier.check_frame(_MANIFEST, [frame.position], frame)
                memory.scatter(frame.position // _SLOTS % _POOL_PAGES, _SLOTS, frame.payload)
                if frame.position == (_PAGES - 1) * _SLOTS:
                    connection.channel.send([Drain()])

        connection.channel.on_message = take
        await connection.listen()
        return 0

    return uvloop.run(receive())
