"""A cluster inside the test's process: real TLS links, chains and gateways, on the weightless model and with no Ray."""

import asyncio
import dataclasses
import socket
from contextlib import AsyncExitStack, suppress

import pytest
from opentelemetry.metrics import NoOpMeter

from tenure.engine.audit.evidence.losses import prepare_to_serve
from tenure.engine.audit.log import control
from tenure.engine.cluster import roster
from tenure.engine.cluster.trust import Trust
from tenure.ops.cluster.worker import WorkerSpec, work
from tenure.ops.loading.boot import Loaded
from tenure.ops.loading.remote import Remote
from tenure.ops.settings import Settings
from tenure.ops.storage.data_dir import home_of
from tenure.ops.storage.opening import open_database
from tests.support.databases import query
from tests.support.rig import VOCABULARY, plain_runtime
from tests.support.servers import serving
from tests.support.system import eventually


def secret_of(cell):
    return cell.encode().ljust(32, b"s")


class Cluster:
    def __init__(self, settings, database, vocabulary, template):
        self.settings, self.database, self.text = settings, database, (vocabulary, template)
        self.tasks, self.runtimes, self.cells, self.gateways, self._stops = {}, {}, {}, [], []

    def change(self, action, *arguments):
        with control.change(self.database, "test") as change:
            return action(change, *arguments)

    def sql(self, statement, **parameters):
        return query(self.database, statement, **parameters)

    async def add(self, pool, tenant=None, cell=None, model=None, **options):
        name = self.change(roster.add, pool, tenant, None, cell, model)
        await self.start(name, **options)
        return name

    async def start(self, name, pages=64, guards=None, runtime=None, loaded=None, tiers=(), **changes):
        """As Ray would, the first time or again. `loaded` is a real model, in place of the weightless one."""
        with self.database.read() as connection:
            place = roster.read_roster(connection)[name]
        runtime = loaded.runtime if loaded else runtime
        runtime = runtime or dataclasses.replace(plain_runtime(pages, pages, 16, 1 << 20, VOCABULARY), **changes)
        own = self.settings.model_copy(update={"cell": place.cell}).each_model()[place.model]
        adapters_key = home_of(self.settings, self.database).keys.digests().adapters_key()
        spec = WorkerSpec(own, self.settings.database_url, place, secret_of(place.cell), "cluster", adapters_key)
        self.cells[name] = place.cell
        loaded, started = loaded or Loaded(runtime, *self.text, "none", "none", "none"), asyncio.Event()
        listener, self.runtimes[name] = socket.create_server(("127.0.0.1", 0)), runtime
        self.tasks[name] = asyncio.create_task(
            work(spec, loaded, listener, NoOpMeter("test"), started.set, guards, tiers)
        )
        await eventually(lambda: started.is_set() or (self.tasks[name].done() and self.tasks[name].result()))

    async def kill(self, name):
        """Whatever it had not committed is lost with it."""
        (task := self.tasks.pop(name)).cancel()
        await asyncio.wait([task])

    async def gateway(self, cell=roster.DEFAULT_CELL, **parts):
        settings, digests = (
            self.settings.model_copy(update={"cell": cell}),
            home_of(self.settings, self.database).keys.digests().instance(),
        )
        started, stop, transports = asyncio.get_running_loop().create_future(), asyncio.Event(), []

        def join(label, own):
            remote = Remote.found(own, self.database, Trust.of(secret_of(cell)), digests, label)
            build = remote.transport
            vars(remote)["transport"] = lambda *arguments: transports.append(build(*arguments)) or transports[-1]
            return Loaded(remote, *self.text, "none", "none", "none")

        loaded = [join(*model) for model in settings.each_model().items()]

        async def keep():  # a task group must be left by the task that entered it
            async with AsyncExitStack() as stack:
                started.set_result(await stack.enter_async_context(serving(settings, loaded, **parts)))
                await stop.wait()

        self._stops.append(stop)
        self.gateways.append(asyncio.create_task(keep()))
        await asyncio.wait([started, self.gateways[-1]], return_when=asyncio.FIRST_COMPLETED)
        server = started.result() if started.done() else self.gateways.pop().result()
        server.transport, server.stop = transports[0], stop.set
        workers = sum(self.cells[name] == cell for name in self.tasks)
        await eventually(lambda: sum(len(transport.heads()) - 1 for transport in transports) == workers)
        return server

    async def stop_gateways(self):
        for stop in self._stops:
            stop.set()
        for gateway in self.gateways:
            with suppress(asyncio.CancelledError):
                await gateway

    async def close(self):
        await self.stop_gateways()
        for name in list(self.tasks):
            await self.kill(name)


@pytest.fixture
async def cluster(tmp_path, postgres, vocabulary, template):
    """With no workers and no gateway yet."""
    options = {"model": "weightless", "ray": "test:0", "port": 0, "drain_seconds": 1, "recheck_share": 0}
    settings = Settings(data_dir=tmp_path / "data", database_url=postgres(), **options)
    with open_database(settings, create=True) as database:
        prepare_to_serve(home_of(settings, database))
        cluster = Cluster(settings, database, vocabulary, template)
        yield cluster
        await cluster.close()
