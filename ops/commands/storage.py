"""tenure backup and tenure database."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from tenure.engine.audit.custody import back_up, move_log
from tenure.engine.audit.records.actions import BackupTaken, RolesGranted
from tenure.engine.audit.writing import Database
from tenure.gateway.tenancy.adapters.store import adapter_chunks, adapters
from tenure.gateway.tenancy.keys import api_keys
from tenure.gateway.tenancy.limits import limits
from tenure.migrations import roles
from tenure.ops.commands.access import changing, copying
from tenure.ops.commands.flags import AsJson, Commands, Partial, with_settings
from tenure.ops.commands.printing import print_result
from tenure.ops.host import actor
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.data_dir import home_of
from tenure.ops.storage.inquiries import inquiry_into
from tenure.ops.storage.opening import open_database, server_lock

database = Commands("Move to PostgreSQL, and set up its roles.")

_ACCOUNTS = api_keys, limits, adapters, adapter_chunks


@with_settings()
def backup(settings: Settings, folder: Path, partial: Partial = False, as_json: AsJson = False) -> None:
    """Copy the database, archive, secrets and checkpoints into FOLDER, which can then be used as a data directory."""
    with copying(settings, folder) as (inquiry, draft):
        missing = back_up(inquiry, home_of(settings, inquiry.database), draft, _ACCOUNTS, partial=partial)
    if not inquiry.original:
        with changing(settings, create=False) as change:
            change.record(BackupTaken(str(folder.absolute())))
    said = f"Backed up to {folder}. It holds the secrets, so keep it as private as the data directory."
    print_result({"backup": str(folder.absolute()), "missing": missing}, as_json, said, *missing)


@database.add()
def move(
    settings: Settings,
    url: Annotated[str, typer.Argument(help="The URL of an empty PostgreSQL database.")],
    as_json: AsJson = False,
) -> None:
    """Move a stopped SQLite deployment into PostgreSQL, and verify the log there."""
    with closing(Database(url)) as target, open_database(settings, create=False) as source, server_lock(settings):
        if target.file or not (file := source.file):
            raise BadSettings(f"A move is from SQLite to PostgreSQL, and this is from {source} to {target}.")
        records = move_log(inquiry_into(home_of(settings, source), actor()), target, _ACCOUNTS)
    kept = file.rename(file.with_name(f"{file.name}.moved"))  # so that the log cannot continue in both databases
    said = (
        f"Moved and verified {records} records. Give --database-url from now on, with the same data\n"
        f"directory, which still has the secrets and checkpoints. The old database is kept as {kept}."
    )
    print_result({"ok": True, "records": records, "database": str(target), "kept": str(kept)}, as_json, said)


@database.add()
def grant(
    settings: Settings,
    serving: Annotated[str, typer.Option(metavar="ROLE", help="The server's role. May only append to the log.")],
    forensic: Annotated[str, typer.Option(metavar="ROLE", help="May only read the log and record its queries.")],
    may_archive: Annotated[
        bool, typer.Option("--may-archive", help="Let the serving role delete archived rows, for --archive-after.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Create or upgrade the tables, and grant two existing roles their privileges. Run it as the database's owner."""
    if Database(settings.database_url or "sqlite:///none").file:
        raise BadSettings("Roles are PostgreSQL's. Give its --database-url.")
    with changing(settings, create=True) as change:
        roles.grant(change.connection, serving, forensic, may_archive=may_archive)
        change.record(RolesGranted(serving=serving, forensic=forensic, may_archive=may_archive))
    result = {"serving": serving, "forensic": forensic}
    print_result(result, as_json, f"Serve as {serving}, and investigate as {forensic}.")
