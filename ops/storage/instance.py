"""Distinguishes a server's own dead predecessors from other servers that write to the same audit log."""

import secrets
import socket
from pathlib import Path

from tenure.engine.audit.records.digests import Digests
from tenure.ops.settings import Settings


def gateway_instance(settings: Settings, digests: Digests) -> str:
    """Returns a name that lasts across restarts. The directory's lock, or the port, limits it to one live server."""
    if not settings.shares_cluster:
        return digests.instance()
    namespace = Path("/proc/self/ns/net")  # containers with one hostname may still have separate network namespaces
    place = f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else ''}"
    return f"{digests.instance()}@{place} {settings.host} {settings.port or secrets.token_hex(8)}"
