"""Witnesses inside the test's process."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tenure.engine.audit.proving import current_log_key
from tenure.gateway.watchdog.witnessing import Witnessing
from tenure.ops.process.ports import site
from tenure.ops.settings import Settings
from tenure.ops.storage.opening import open_home
from tenure.ops.witness.cosigner import Cosigner
from tenure.ops.witness.folder import WitnessFolder, origin_hash
from tenure.ops.witness.port import witness_site
from tenure.verify.checkpoints import TreeHead
from tenure.verify.notes import SignedNote


def log_verifier_key_of(data_dir, **settings):
    """As `tenure audit log-key` gives it, even before the first server."""
    with open_home(Settings(data_dir=data_dir, **settings), create=True) as home, home.database.read() as connection:
        home.create_first_keys()
        return current_log_key(connection, home.keys.digests()).verifier


async def witnessed(server):
    """Adds a leaf, offers it to the witnesses, and returns the checkpoint that tenants are then given."""
    await asyncio.to_thread(server.service.audit.tree.grow, even_if_early=True)
    await server.service.audit.witnessing.offer()
    return (await server.call("GET", "/v1/log/checkpoint")).text


def wait_for_witnesses(monkeypatch, seconds):
    for name in ("submitter.PROMPT_SECONDS", "witnessing.PROMPT_SECONDS", "witnessing._PARTING_SECONDS"):
        monkeypatch.setattr(f"tenure.gateway.watchdog.{name}", seconds)


class RunningWitness:
    """`address` is for --witness. `logs` is the list of the logs that it knows, to which a test may add."""

    def __init__(self, folder, logs, handler):
        self.folder, self.logs, self._handler = folder, logs, handler
        self.private = folder.key()
        self.key = self.private.verifier
        self._port = 0

    def head(self, log):
        """The last that it cosigned."""
        checkpoint = self.folder.checkpoints().get(origin_hash(log.name))
        return checkpoint and TreeHead.parse(SignedNote.parse(checkpoint).text)

    async def start(self):
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self.address = f"{self.key}@{self.url}"
        started, self._stop = asyncio.Event(), asyncio.Event()

        async def keep():  # a task group must be left by the task that entered it
            async with self._site(listener):
                started.set()
                await self._stop.wait()

        self._task = asyncio.create_task(keep())
        await started.wait()
        return self

    async def stop(self):
        self._stop.set()
        await self._task

    @asynccontextmanager
    async def _site(self, listener):
        self.cosigner = Cosigner(self.folder, self.private, self.logs)
        if self._handler:
            app = web.Application()
            app.router.add_route("*", "/{path:.*}", self._handle)
        async with (
            site(app, listener, None, 30, lambda: 64) if self._handler else witness_site(self.cosigner, listener)
        ):
            yield

    async def _handle(self, request):
        return await self._handler(self, request)


@pytest.fixture
async def witness(tmp_path, monkeypatch):
    """Starts a witness of those logs' verifier keys. An async `handler(witness, request)` answers in its place."""
    started = []
    wait_for_witnesses(monkeypatch, 30)  # on a busy machine, an honest one could be taken for a slow one

    async def start(*logs, handler=None):
        started.append(RunningWitness(WitnessFolder(tmp_path / f"witness-{len(started)}"), list(logs), handler))
        return await started[-1].start()

    yield start
    for each in started:
        await each.stop()


@pytest.fixture
def patience_with_witnesses(monkeypatch):
    """On a busy machine a witness can be slow, and a server would rightly publish without its cosignature."""
    monkeypatch.setattr("tenure.gateway.watchdog.submitter.PROMPT_SECONDS", 60)
    monkeypatch.setattr(Witnessing.offer, "__defaults__", (60,))
