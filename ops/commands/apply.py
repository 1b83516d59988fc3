"""tenure tenants apply."""

from pathlib import Path
from typing import Annotated, Any

import typer
from sqlalchemy import Connection

from tenure.engine.audit.custody import scratch
from tenure.gateway.tenancy import accounts, declared
from tenure.ops.commands.access import changing, reading
from tenure.ops.commands.flags import AsJson, with_settings
from tenure.ops.commands.printing import print_json, printable
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.settings.sources import read_toml
from tenure.ops.storage.opening import has_database


@with_settings()
def apply(
    settings: Settings,
    file: Annotated[Path, typer.Argument(help="TOML, with a [tenants.NAME] table for each tenant.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would change.")] = False,
    create_keys: Annotated[
        bool, typer.Option("--create-keys", help="Give each new tenant a key, and print it.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make the tenants match a file, in one transaction. A tenant that the file does not list is left as it is."""
    try:
        wanted = declared.parse_declared(read_toml(file))
        if dry_run:
            with reading(settings) if has_database(settings) else scratch() as connection:
                result = _planned(connection, wanted)
        else:
            result = _applied(settings, wanted, create_keys)
    except declared.BadTenantsFile as error:
        raise BadSettings(f"{file} was not applied. {error}") from error
    (print_json if as_json else _show)(result | {"dry_run": dry_run})


def _planned(connection: Connection, wanted: declared.Declared) -> dict[str, Any]:
    still_open = [tenant["tenant"] for tenant in accounts.list_tenants(connection) if not tenant["closed_at"]]
    changes = [difference._asdict() for difference in declared.differences(connection, wanted)]
    return {"changes": changes, "unlisted": [name for name in still_open if name not in wanted.tenants]}


def _applied(settings: Settings, wanted: declared.Declared, create_keys: bool) -> dict[str, Any]:
    with changing(settings, create=True) as change:
        result = _planned(change.connection, wanted)
        for entry in result["changes"]:
            declared.apply(change, declared.Difference(**entry))
            if create_keys and entry["action"] == "create":
                entry |= accounts.create_key(change, entry["tenant"])._asdict()
    return result


def _written(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else printable(value) or "none"


def _show(result: dict[str, Any]) -> None:
    for entry in result["changes"]:
        print(entry["action"], "the defaults" if entry["tenant"] is None else printable(entry["tenant"]))
        for name, values in entry["settings"].items():
            print(f"  {name}: {_written(values['from'])} -> {_written(values['to'])}")
        if "api_key" in entry:
            print(f"  key, which is shown only once: {entry['api_key']}")
    if result["unlisted"]:
        print(f"These are not in the file, and stay as they are: {printable(result['unlisted'])}")
    if not result["changes"]:
        print("There is nothing to change.")
    elif result["dry_run"]:
        print("This was a dry run, so nothing was changed.")
    elif any(entry["action"] == "create" and "api_key" not in entry for entry in result["changes"]):
        print("A new tenant has no key yet. `tenure keys create NAME` makes one.")
