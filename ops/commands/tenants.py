"""tenure tenants and tenure usage. A running server sees each change within a second."""

import sys
from typing import Annotated, Any

import typer

from tenure.gateway.reports.spreadsheet import as_csv
from tenure.gateway.tenancy import accounts, leaving
from tenure.gateway.tenancy.accounts import UserCaches
from tenure.gateway.tenancy.limits import DEFAULTS, LimitBook, Setting, TenantLimits, parse_setting
from tenure.gateway.tenancy.usage import usage_report
from tenure.ops.commands.access import changing, reading
from tenure.ops.commands.apply import apply
from tenure.ops.commands.flags import AsJson, Commands, During, From, with_settings
from tenure.ops.commands.keys import show_key
from tenure.ops.commands.printing import print_fields, print_json, print_list, print_records, print_result
from tenure.ops.host import actor
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.inquiries import open_keeper

tenants = Commands("Manage tenants: the customers whose data is kept apart.")

tenants.command()(apply)


def _limit(text: str) -> Any:
    return typer.Option(metavar="N|unlimited|default", help=text)


def _limits(
    rpm: Annotated[str | None, _limit("Requests in any 60 seconds.")] = None,
    tpm: Annotated[str | None, _limit("Prompt and output tokens in any 60 seconds.")] = None,
    max_concurrent: Annotated[str | None, _limit("Requests running or queued.")] = None,
    kv_tokens: Annotated[str | None, _limit("KV tokens that running requests may hold.")] = None,
    monthly_tokens: Annotated[str | None, _limit("Tokens in a calendar month, in UTC.")] = None,
    monthly_budget: Annotated[str | None, _limit("Cost in such a month, by the models' prices.")] = None,
    weight: Annotated[
        str | None, typer.Option(metavar="N|default", help="Scheduling weight under load. 1 is normal.")
    ] = None,
) -> dict[str, Setting]:
    texts = rpm, tpm, max_concurrent, kv_tokens, monthly_tokens, monthly_budget, weight
    named = zip(TenantLimits._fields, texts, strict=True)
    return {name: parse_setting(name, text) for name, text in named if text is not None}


_MODELS = typer.Option(metavar="NAMES|all", help="The models that it may use, with commas between them.")
_PREFIX_CACHE = typer.Option(help="Whether the prefix cache may keep the tenant's prompts for its own later requests.")
_SPECULATION = typer.Option(
    help="Whether tokens may be drafted. Their bursts show an eavesdropper a little of the text."
)
_USER_CACHES = typer.Option(
    case_sensitive=False,
    help="divided, the default, gives each `user` a prefix cache, and requests without one a cache among themselves. "
    "isolated does not cache those. shared gives all of the tenant's requests one cache.",
)
_ISOLATE_USERS = typer.Option(help="The same as --user-caches isolated, or as --user-caches shared.")


def _access(
    models: Annotated[list[str] | None, _MODELS] = None,
    prefix_cache: Annotated[bool | None, _PREFIX_CACHE] = None,
    speculation: Annotated[bool | None, _SPECULATION] = None,
    user_caches: Annotated[UserCaches | None, _USER_CACHES] = None,
    isolate_users: Annotated[bool | None, _ISOLATE_USERS] = None,
) -> dict[str, Any]:
    allowed, caches = models and accounts.parse_models(models), accounts.user_caches_of(user_caches, isolate_users)
    return {"models": allowed, "prefix_cache": prefix_cache, "speculation": speculation, "user_caches": caches}


Limits = Annotated[dict[str, Setting], From(_limits)]
Access = Annotated[dict[str, Any], From(_access)]


@tenants.add("create")
def create_tenant(settings: Settings, name: str, limits: Limits, access: Access, as_json: AsJson = False) -> None:
    """Create a tenant and its first key. The prefix cache and speculation are on, unless a flag turns them off."""
    with changing(settings, create=True) as change:
        key = accounts.create_tenant(change, name, limits, **access)
    show_key(key, as_json, tenant=name)


@tenants.add("update")
def update_tenant(settings: Settings, name: str, limits: Limits, access: Access, as_json: AsJson = False) -> None:
    """Change a tenant's limits."""
    if not limits and all(value is None for value in access.values()):
        raise BadSettings("There is nothing to change. Give a limit, such as --rpm 600.")
    with changing(settings, create=False) as change:
        accounts.update_tenant(change, name, limits, **access)
        [tenant] = accounts.list_tenants(change.connection, name)
    print_fields(tenant, as_json)


@tenants.add("defaults")
def set_defaults(settings: Settings, limits: Limits, as_json: AsJson = False) -> None:
    """Show or set the default limits, which apply wherever a tenant has no limit of its own."""
    with changing(settings, create=bool(limits)) as change:
        accounts.set_defaults(change, limits)
        defaults = LimitBook(change.connection).of(DEFAULTS)
    print_fields(defaults._asdict(), as_json)


@tenants.add("list")
def list_tenants(settings: Settings, as_json: AsJson = False) -> None:
    """List the tenants, with the limits in force."""
    with reading(settings) as connection:
        print_list("tenants", accounts.list_tenants(connection), as_json)


@tenants.add()
def suspend(settings: Settings, name: str, as_json: AsJson = False) -> None:
    """End a tenant's requests, scrub its cached pages, and refuse its keys."""
    _set_suspended(settings, name, True, as_json)


@tenants.add()
def resume(settings: Settings, name: str, as_json: AsJson = False) -> None:
    """Serve a suspended tenant again."""
    _set_suspended(settings, name, False, as_json)


@tenants.add()
def close(settings: Settings, name: str, as_json: AsJson = False) -> None:
    """End a tenant's service for good, and revoke its keys. The log keeps all that it has about the tenant."""
    with changing(settings, create=False) as change:
        leaving.close_tenant(change, name)
        [tenant] = accounts.list_tenants(change.connection, name)
    print_result(tenant, as_json, f"{name} is closed.")


@tenants.add()
def erase(
    settings: Settings,
    name: str,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first. Only a terminal is asked.")] = False,
    as_json: AsJson = False,
) -> None:
    """Close a tenant, and destroy its name, its adapters and the key of its digests. This cannot be undone."""
    if sys.stdin.isatty() and not yes:
        typer.confirm(f"Erase {name!r}? It can never be sent a notice afterwards.", abort=True, err=True)
    with open_keeper(settings, actor()) as keeper:
        erased = leaving.erase_tenant(keeper, name)
    said = f"The tenant is erased. The log now knows it only as {erased.pseudonym}."
    caveat = "Backups, snapshots, exports and telemetry from before now are not changed."
    print_result({"erased": True, **erased._asdict()}, as_json, said, *erased.out_of_reach, caveat)


@with_settings()
def usage(
    settings: Settings,
    period: During,
    tenant: str | None = None,
    by: Annotated[str, typer.Option(help="Any of day, model, key and user, with commas between them.")] = "day",
    as_json: AsJson = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show requests and tokens by tenant, from the audit log."""
    if as_json and csv:
        raise BadSettings("Give --json or --csv, not both.")
    with reading(settings) as connection:
        answer = usage_report(connection, period, tenant, by)
    if csv:
        sys.stdout.write(as_csv(answer))
    elif as_json:
        print_json(answer)
    else:
        print_records(answer["rows"], "No request has ended in this period.")


def _set_suspended(settings: Settings, name: str, suspended: bool, as_json: bool) -> None:
    with changing(settings, create=False) as change:
        accounts.set_suspended(change, name, suspended)
        [tenant] = accounts.list_tenants(change.connection, name)
    print_result(tenant, as_json, f"{name} is {'suspended' if suspended else 'active'}.")
