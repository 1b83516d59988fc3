"""tenure keys and tenure admins. A running server sees each change within a second."""

from typing import Annotated

import typer

from tenure.gateway.tenancy import accounts
from tenure.gateway.tenancy import keys as store
from tenure.gateway.tenancy.keys import NewKey, Role, Successor, expiry
from tenure.ops.commands.access import changing, reading
from tenure.ops.commands.flags import AsJson, Commands
from tenure.ops.commands.printing import print_fields, print_list, print_result
from tenure.ops.settings import Settings

keys = Commands("Tenants' API keys.")
admins = Commands("Keys for the admin port.")

_WHEN = "A duration such as 30d, a date, an ISO 8601 time, now or never."
Expires = Annotated[str, typer.Option(metavar="TIME", help=f"When the new key stops working. {_WHEN}")]


@keys.add("create")
def create_key(settings: Settings, tenant: str, expires: Expires = "never", as_json: AsJson = False) -> None:
    """Give a tenant another key."""
    with changing(settings, create=True) as change:
        key = accounts.create_key(change, tenant, expiry(expires))
    show_key(key, as_json, tenant=tenant)


@keys.add("list")
def list_keys(
    settings: Settings, tenant: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False
) -> None:
    """List the keys of one tenant, or of all."""
    with reading(settings) as connection:
        print_list("keys", accounts.list_keys(connection, admin=False, tenant=tenant), as_json)


@keys.add("expire")
def expire_key(
    settings: Settings,
    key_id: str,
    at: Annotated[str, typer.Option(metavar="TIME", help=_WHEN)] = "now",
    as_json: AsJson = False,
) -> None:
    """Set when a key stops working."""
    with changing(settings, create=False) as change:
        key = store.expire(change, key_id, expiry(at))
    print_fields(key, as_json)


@keys.add("rotate")
def rotate_key(
    settings: Settings,
    key_id: str,
    grace: Annotated[str, typer.Option(metavar="TIME", help="How long the old key still works, such as 1h.")] = "now",
    expires: Annotated[str | None, typer.Option(metavar="TIME", help="Default: the old key's full lifetime.")] = None,
    as_json: AsJson = False,
) -> None:
    """Replace a key with a new one."""
    with changing(settings, create=False) as change:
        successor = store.rotate(change, key_id, expiry(grace), expires)
    show_key(successor, as_json)


@keys.add("revoke")
def revoke_key(settings: Settings, key_id: str, as_json: AsJson = False) -> None:
    """Revoke a tenant's key."""
    _revoke(settings, key_id, as_json, admin=False)


@admins.add("create")
def create_admin(
    settings: Settings,
    name: str,
    role: Annotated[Role, typer.Option(help="monitor reads status, auditor also reads the log, operator does all.")],
    expires: Expires = "never",
    as_json: AsJson = False,
) -> None:
    """Create an admin key."""
    with changing(settings, create=True) as change:
        key = accounts.create_admin(change, name, role, expiry(expires))
    show_key(key, as_json, name=name, role=role.value)


@admins.add("list")
def list_admins(settings: Settings, as_json: AsJson = False) -> None:
    """List the admin keys."""
    with reading(settings) as connection:
        print_list("admins", accounts.list_keys(connection, admin=True), as_json)


@admins.add("revoke")
def revoke_admin(settings: Settings, key_id: str, as_json: AsJson = False) -> None:
    """Revoke an admin key."""
    _revoke(settings, key_id, as_json, admin=True)


def show_key(key: NewKey | Successor, as_json: bool, **owner: str) -> None:
    print_fields(owner | key._asdict(), as_json)
    if not as_json:
        print("\nKeep the key now. Only its digest is stored, so it cannot be shown again.")


def _revoke(settings: Settings, key_id: str, as_json: bool, *, admin: bool) -> None:
    with changing(settings, create=False) as change:
        store.revoke(change, key_id, admin=admin)
    print_result({"key_id": key_id, "revoked": True}, as_json, f"Revoked {key_id}.")
