"""Serves the tenants' and the admins' ports, and drains them at the end."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from tenure.gateway.admin.status import Vitals
from tenure.gateway.admin_port import admin_app
from tenure.gateway.generation.service import Service
from tenure.gateway.telemetry.disk import DiskWatch
from tenure.gateway.tenant_port import tenant_app
from tenure.ops.file_limit import admin_connections, tenant_connections
from tenure.ops.process.ports import site
from tenure.ops.serving.server import Parts


@asynccontextmanager
async def listening(
    parts: Parts, service: Service, tenants: socket.socket, admins: socket.socket, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """Both ports. On the way out, running requests get a while to finish, and then an error."""
    settings, telemetry = parts.settings, parts.telemetry
    disk = DiskWatch(parts.database, int(settings.log_disk_gb * 1e9) if settings.log_disk_gb else None)
    vitals = Vitals(service, disk, telemetry.meter)
    async with asyncio.TaskGroup() as group, AsyncExitStack() as stack:
        for watcher in (disk, vitals):
            stack.callback(group.create_task(watcher.run()).cancel)
        for app, listener, most_connections in (
            (admin_app(service, vitals, telemetry.scrape), admins, admin_connections),
            (tenant_app(service, settings.cors_origins), tenants, tenant_connections),
        ):
            await stack.enter_async_context(site(app, listener, tls, service.client_seconds, most_connections))
        for model in service.models:
            stack.callback(model.engine.interrupt, "shutting_down", "the server stopped")
        yield
        service.intake.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(settings.drain_seconds):
                while service.intake.in_flight:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
