"""Finds out which version of the stored format a database has, and brings it up to date."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from tenure.engine.audit.records.versions import SCHEMA_VERSION


class NewerSchema(Exception):
    pass


def stored_version(connection: Connection) -> str | None:
    """Returns None for a database that Tenure has never set up."""
    if not inspect(connection).has_table("alembic_version"):
        return None
    version: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if version is not None and version > SCHEMA_VERSION:
        raise NewerSchema(
            f"The database has format version {version}, and this Tenure knows only up to {SCHEMA_VERSION}. "
            "It was written by a newer version: upgrade Tenure. Nothing was changed."
        )
    return version


def upgrade(connection: Connection) -> None:
    """Runs inside the caller's exclusive transaction, so the upgrade is atomic and happens only once."""
    if stored_version(connection) == SCHEMA_VERSION:
        return
    from alembic import command, config  # slow to import, and seldom needed

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(settings, SCHEMA_VERSION)
