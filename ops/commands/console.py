"""tenure console."""

import asyncio
import signal
from typing import Annotated

import typer

from tenure.ops.commands.access import inquiring
from tenure.ops.commands.flags import with_settings
from tenure.ops.host import actor
from tenure.ops.settings import Settings


@with_settings("tls_cert", "tls_key", "witness")
def console(
    settings: Settings,
    host: Annotated[str, typer.Option("--host", "--admin-host")] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", "--admin-port", min=0, max=65535, help="0 picks a free port.")] = 8002,
) -> None:
    """Serve the console's incident pages for a stored audit log, without a model or a running server."""
    asyncio.run(_show(settings, host, port))


async def _show(settings: Settings, host: str, port: int) -> None:
    from tenure.gateway.admin.common import AuditAccess
    from tenure.gateway.admin_port import forensic_app  # slow to import, like the rest of the gateway
    from tenure.gateway.http.cpu_budget import CpuBudgets
    from tenure.gateway.tenancy.controls import Controls
    from tenure.gateway.tenancy.keys import Role
    from tenure.ops.file_limit import admin_connections
    from tenure.ops.process import ports

    stop, tls = asyncio.Event(), ports.tls_context(settings)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with inquiring(settings, None) as inquiry, ports.listen(host, port, "--host or --port") as listener:
        controls = Controls(inquiry.database)
        access, seconds = AuditAccess(inquiry, lambda: asyncio.sleep(0)), settings.client_timeout_seconds
        app = forensic_app(access, controls, CpuBudgets(admin_connections), seconds)
        async with asyncio.TaskGroup() as group, ports.site(app, listener, tls, seconds, admin_connections):
            watching = group.create_task(controls.run(lambda: None))
            url = f"{ports.url_of(listener, tls)}/console#key={controls.invite(actor(), Role.AUDITOR)}"
            print(f"This link holds an auditor's key, which works until you press Ctrl-C:\n\n{url}", flush=True)
            await stop.wait()
            watching.cancel()
