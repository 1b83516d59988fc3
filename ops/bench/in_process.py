"""A server inside the benchmark's own process, for those that time or break its parts."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tenure.engine.assembly import ModelRuntime
from tenure.engine.audit import control
from tenure.gateway.generation.service import Service
from tenure.gateway.tenancy import accounts
from tenure.ops import host
from tenure.ops.bench.harness import LoadClient, connected
from tenure.ops.loading.boot import Loaded
from tenure.ops.process.listening import listening
from tenure.ops.serving.server import Parts, running
from tenure.ops.settings import Settings
from tenure.ops.storage.opening import open_database


@asynccontextmanager
async def serving(settings: Settings, loaded: Loaded[ModelRuntime]) -> AsyncIterator[tuple[Service, LoadClient]]:
    with open_database(settings, create=True) as database:
        with control.change(database, "bench") as change:
            key = accounts.create_tenant(change, "bench").api_key
        tenants, admins = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
        parts = Parts(settings, [loaded], database)
        host.settle()
        async with running(parts) as service, listening(parts, service, tenants, admins), connected() as http:
            yield service, LoadClient(http, f"http://127.0.0.1:{tenants.getsockname()[1]}", key)
