"""tenure backup and tenure database."""

import shutil
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from tenure.engine.audit import custody
from tenure.engine.audit.custody import LostPart
from tenure.engine.audit.records.actions import BackupTaken, RolesGranted
from tenure.engine.audit.times.period import Period
from tenure.engine.audit.writing import Database
from tenure.gateway.tenancy.keys import api_keys
from tenure.gateway.tenancy.limits import limits
from tenure.migrations import roles, schema
from tenure.ops.commands.access import changing, copying
from tenure.ops.commands.flags import AsJson, Commands, Partial, with_settings
from tenure.ops.commands.printing import print_result
from tenure.ops.host import actor
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.data_dir import home_of, located
from tenure.ops.storage.inquiries import inquiry_into
from tenure.ops.storage.opening import open_database, server_lock

database = Commands("Move to PostgreSQL, and set up its roles.")

_ACCOUNTS = api_keys, limits, custody.former_names


@with_settings()
def backup(settings: Settings, folder: Path, partial: Partial = False, as_json: AsJson = False) -> None:
    """Copy the database, archive, secrets and checkpoints into FOLDER, which can then be used as a data directory."""
    secrets = settings.data_dir / "secrets"
    with copying(settings, folder) as (inquiry, draft):
        if not secrets.is_dir():
            raise BadSettings(f"There is no {secrets}, and a backup needs it. Give the server's --data-dir.")
        custody.require_nothing_lost(home_of(settings, inquiry.database), LostPart.DIGEST_KEY, LostPart.SIGNING_KEY)
        with inquiry.about("backup", Period()) as evidence:
            whole = evidence.coverage.has_whole_end
        missing = custody.copy_evidence(inquiry, draft, also=_ACCOUNTS, whole=whole, partial=partial)
        shutil.copytree(secrets, draft / "secrets")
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
        settings, is_original = located(settings, source), custody.is_in_its_place(source)
        if problems := inquiry_into(home_of(settings, source), actor()).verify()["problems"]:
            raise OSError(f"The log does not verify where it is, so nothing was moved. {problems[0]}")
        with source.exclusive() as reading, target.exclusive() as writing:  # nothing may change during the copy
            if schema.stored_version(writing):
                raise BadSettings(f"{target} already has Tenure's tables. Name an empty database.")
            custody.copy_tables(reading, writing, _ACCOUNTS)
        result = inquiry_into(home_of(settings, target), actor()).verify()
        if not result["ok"]:
            raise OSError(f"The copy does not verify, so keep using {source}. {result['problems'][0]}")
        if is_original:  # a backup that is moved stays a copy, until it is accepted
            with source.write() as old, target.write() as new:
                custody.record_place(old, None)
                custody.record_place(new, target)
        source.fold()
    kept = file.rename(file.with_name(f"{file.name}.moved"))  # so that the log cannot continue in both databases
    said = (
        f"Moved and verified {result['records']} records. Give --database-url from now on, with the same data\n"
        f"directory, which still has the secrets and checkpoints. The old database is kept as {kept}."
    )
    print_result({"ok": True, "records": result["records"], "database": str(target), "kept": str(kept)}, as_json, said)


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
