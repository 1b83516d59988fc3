"""Where the settings say that a log's database, checkpoints and archive are."""

import secrets
import socket
from pathlib import Path

from sqlalchemy import URL

from tenure.engine.audit.custody import MARKER, CheckpointFolder, Home, logged_checkpoints
from tenure.engine.audit.writing import Database
from tenure.ops.settings import BadSettings, Settings


def database_url(settings: Settings) -> str | URL:
    return settings.database_url or URL.create("sqlite", database=str(settings.data_dir / "tenure.db"))


def checkpoints_of(settings: Settings) -> CheckpointFolder:
    if settings.checkpoint_dir:
        return CheckpointFolder(settings.checkpoint_dir)
    # If --database-url names another database, this directory's checkpoints may belong to a different log.
    own, url = settings.data_dir / "tenure.db", settings.database_url
    shared = bool(url and own.exists() and not url.endswith(str(own)))
    return CheckpointFolder(settings.data_dir / "checkpoints", shared=shared)


def located(settings: Settings, database: Database) -> Settings:
    """The same settings, with the checkpoints where the log says that they are, unless a flag says so."""
    if settings.checkpoint_dir or not (folder := logged_checkpoints(database, settings.data_dir)):
        return settings
    return settings.model_copy(update={"checkpoint_dir": folder})


def home_of(settings: Settings, database: Database) -> Home:
    checkpoints = checkpoints_of(located(settings, database))
    gateway = _gateway(settings) if settings.shares_cluster else None
    return Home(settings.data_dir, database, checkpoints, archive_dir=settings.archive_dir, gateway=gateway)


def require_no_snapshot(settings: Settings) -> None:
    if (settings.data_dir / MARKER).exists():
        raise BadSettings(f"{settings.data_dir} is a snapshot, which is never changed. Give the server's --data-dir.")


def _gateway(settings: Settings) -> str:
    """Only one live server can have this name, since it includes the port."""
    namespace = Path("/proc/self/ns/net")  # containers with one hostname may still have separate network namespaces
    place = f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else ''}"
    return f"{place} {settings.host} {settings.port or secrets.token_hex(8)}"
