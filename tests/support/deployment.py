"""A deployment as its operator handles it: commands, a server that may leak or crash, copies and restores."""

import asyncio
import dataclasses
import io
import itertools
import json
import shutil
import subprocess
import tempfile
import threading
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest

from tenure.engine.assembly import Guards
from tenure.engine.audit.times.clock import now_ms
from tenure.gateway.tenancy.controls import Caller
from tenure.ops import cli
from tenure.ops.drill import broken
from tenure.ops.drill.shadow import Truth, shadowed
from tenure.ops.drill.stage import Stage
from tenure.ops.drill.traffic import SMALL, Traffic
from tenure.ops.loading.boot import Loaded
from tenure.ops.serving.server import Parts, running
from tenure.ops.storage.opening import open_database, server_lock
from tests.support.history import Unalarmed
from tests.support.incidents import small_pools
from tests.support.rig import plain_runtime


class Result(NamedTuple):
    status: int
    printed: str
    errors: str

    @property
    def json(self):
        assert self.printed, self.errors
        return json.loads(self.printed)


def command(*words):
    """Runs `tenure` in this process."""
    with (
        patch("sys.argv", ["tenure", *map(str, words)]),
        redirect_stdout(io.StringIO()) as printed,
        tempfile.TemporaryFile("w+") as errors,  # a server's log needs a descriptor
        redirect_stderr(errors),
    ):
        try:
            cli.main()
        except SystemExit as ending:
            errors.seek(0)
            return Result(int(ending.code or 0), printed.getvalue(), errors.read())


class Incident(NamedTuple):
    """The truth from the shadow tags: between those moments, a response touched these tenants."""

    since: int
    until: int
    tenants: set
    is_leak: bool


class Server:
    """Runs on a thread of its own, so that commands can be run beside it."""

    def __init__(self, settings, loaded, guards):
        self._truth, self._loop = Truth(), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._traffic = Traffic(loaded.vocabulary, SMALL, 0)
        loaded = dataclasses.replace(loaded, runtime=shadowed(loaded.runtime, self._truth))
        try:
            self.call(self._start(settings, loaded, guards))
        except BaseException:
            self._end_thread()
            raise

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def send(self, tenant, *, over_long=False):
        """Returns what went wrong with the response, if anything did."""
        if over_long:
            return self.call(self._send(self._traffic.over_long(tenant)))
        ask = self._traffic.ordinary(tenant)
        incident = self.call(self._send(ask._replace(prompt=ask.prompt[:120], max_tokens=4)))
        assert self.reply.body
        return incident

    def stop(self):
        self.call(self._end(self._stopping.set))
        self._end_thread()

    def crash(self):
        self.call(self._end(self._task.cancel))
        self._end_thread()

    async def _start(self, settings, loaded, guards):
        async def serve():
            with server_lock(settings), open_database(settings, create=True) as database:
                async with running(Parts(settings, [loaded], database, guards=guards, auditor=Unalarmed)) as service:
                    started.set_result(service)
                    await self._stopping.wait()

        started, self._stopping = self._loop.create_future(), asyncio.Event()
        self._task = asyncio.create_task(serve())
        await asyncio.wait([started, self._task], return_when=asyncio.FIRST_COMPLETED)
        self.service = started.result() if started.done() else self._task.result()

    async def _send(self, ask):
        await self.service.controls.reloaded()
        stage, since = Stage(self.service, self._truth, {ask.tenant: Caller("key_0", ask.tenant)}), now_ms()
        await stage.send(ask)
        [self.reply], until = stage.replies, now_ms()
        await self.service.audit.log.settled()
        await self.service.audit.auditor.next_round()
        if self.reply.body and (verdict := self._truth.verdict(self.reply.key)) != "clean":
            return Incident(
                since, until, {ask.tenant, *self._truth.source_tenants(self.reply.key)}, verdict == "exposed"
            )
        return None

    async def _end(self, how):
        how()
        await asyncio.wait([self._task])
        if not self._task.cancelled():
            self._task.result()

    def _end_thread(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()


class Copy(NamedTuple):
    folder: Path
    database_url: str | None  # None for a backup, or with SQLite


class Deployment:
    def __init__(self, root, vocabulary, template, postgres=None, outside=()):
        """`outside` may have "checkpoints" and "archive", which are then not in the data directory."""
        self.root, self.folder, self.server = root, root / "data", None
        self.checkpoint_dir, self.archive_dir = (root / n if n in outside else None for n in ("checkpoints", "archive"))
        self.database_url, self._postgres = postgres and postgres(), postgres
        self.witness = ()  # the servers' setting
        self._text, self._numbers = (vocabulary, template), itertools.count()
        if self.checkpoint_dir:
            self.checkpoint_dir.mkdir()

    def __call__(self, *words, status=0, flags=True):
        """Without `flags`, the command is told only of the data directory and the database."""
        storage = {"--data-dir": self.folder, "--database-url": self.database_url}
        storage |= {"--checkpoint-dir": self.checkpoint_dir, "--archive-dir": self.archive_dir} if flags else {}
        # A question waits for each open boot's server to sign. If none is running, that wait only takes time.
        with nullcontext() if self.server else patch("tenure.engine.audit.queries.inquiry._PATIENCE_SECONDS", 0):
            result = command(*words, *(word for pair in storage.items() if pair[1] for word in pair))
        assert status in (None, result.status), (words, result)
        return result

    def json(self, *words, **options):
        return self(*words, "--json", **options).json

    def new_path(self, name):
        return self.root / f"{name}-{next(self._numbers)}"

    def start(self, *, leaky=False, name="chat", weights="first", fingerprint="weightless", adaptable=None):
        places = {"checkpoint_dir": self.checkpoint_dir, "archive_dir": self.archive_dir and str(self.archive_dir)}
        settings = small_pools(self.folder, self.database_url).model_copy(
            update=places | {"served_model_name": (name,), "witness": tuple(self.witness)}
        )
        vocabulary, template = self._text
        runtime = plain_runtime(8, 32, 16, SMALL.window, len(vocabulary))
        runtime = dataclasses.replace(runtime, weights=weights, fingerprint=fingerprint)
        loaded = Loaded(runtime, vocabulary, template, "none", "none", "none", adaptable=adaptable)
        self.server = Server(settings, loaded, broken.only() if leaky else Guards())
        return self.server

    def stop(self):
        server, self.server = self.server, None
        if server:
            server.stop()

    def crash(self):
        server, self.server = self.server, None
        server.crash()

    def serve(self, *tenants, **options):
        """One whole boot, with a request of each tenant."""
        self.start(**options)
        for tenant in tenants:
            assert self.server.send(tenant) is None
        self.stop()

    def leak(self, source, reader):
        """One whole boot, in which the source's data reaches the reader."""
        self.start(leaky=True).send(source)
        incident = self.server.send(reader, over_long=True)
        self.stop()
        assert (incident.is_leak, incident.tenants) == (True, {source, reader})
        return incident

    def copy(self):
        """With `cp -a`, and with PostgreSQL's own tools."""
        subprocess.run(["cp", "-a", self.folder, folder := self.new_path("copy")], check=True)
        return Copy(folder, self.database_url and self.dumped(self.database_url))

    def dumped(self, source):
        """Returns the URL of a new database, into which a dump of the source was restored."""
        dump, url = subprocess.run(["pg_dump", source], check=True, capture_output=True).stdout, self._postgres()
        subprocess.run(["psql", "-qv", "ON_ERROR_STOP=1", url], input=dump, check=True, stdout=subprocess.DEVNULL)
        return url

    def back_up(self, *flags):
        self("backup", folder := self.new_path("backup"), *flags)
        return Copy(folder, None)

    def restore(self, copy, how="replace"):
        """Goes back to a copy: in the folder's place, over its files, or beside it."""
        self.stop()
        if how == "beside":
            self.folder = self.new_path("data")
        elif how == "replace":
            shutil.rmtree(self.folder)
        else:
            for spare in self.folder.glob("tenure.db-*"):
                spare.unlink()
        subprocess.run(["cp", "-aT", copy.folder, self.folder], check=True)
        if self.database_url:
            self.database_url = self.dumped(copy.database_url) if copy.database_url else self._postgres()
            if not copy.database_url:
                assert command("database", "move", self.database_url, "--data-dir", self.folder).status == 0

    def accept(self, *flags):
        return self.json("audit", "accept-restore", "--yes", *flags)

    def rename(self):
        self.folder = self.folder.rename(self.new_path("renamed"))

    def cleared(self, tenant, *flags):
        report = self.json("audit", "report", tenant, *flags, status=None)
        return report["status"], [(part["from"], part["through"]) for part in report["cleared"]]


@pytest.fixture
def deploy(tmp_path, vocabulary, template, request, monkeypatch):
    """Makes a deployment that has the tenants clinic, bank and bakery, whose keys are in `keys`."""
    # A question waits until the server has noticed and signed its record.
    monkeypatch.setattr("tenure.gateway.tenancy.controls._POLL_SECONDS", 0.05)
    made = []

    def make(database="sqlite", outside=(), *, postgres=None):
        (root := tmp_path / f"deployment-{len(made)}").mkdir()
        postgres = request.getfixturevalue("postgres") if database == "postgresql" else postgres
        made.append(deployment := Deployment(root, vocabulary, template, postgres, outside))
        deployment.keys = {name: deployment.json("tenants", "create", name) for name in ("clinic", "bank", "bakery")}
        return deployment

    yield make
    for deployment in made:
        if deployment.server:
            deployment.crash()
