"""tenure tenants and tenure usage. A running server sees each change within a second."""

import sys
from typing import Annotated

import typer

from tenure.engine.audit.queries.spreadsheet import as_csv
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.times.parsing import parse_period
from tenure.gateway.tenancy import accounts, leaving
from tenure.gateway.tenancy.limits import DEFAULTS, LimitBook, Setting, TenantLimits, parse_setting
from tenure.gateway.tenancy.usage import usage_report
from tenure.gateway.tenancy.user_caches import UserCaches
from tenure.ops.commands.apply import apply
from tenure.ops.commands.common import (
    AsJson,
    Since,
    Until,
    changing,
    print_fields,
    print_json,
    print_list,
    print_records,
    reading,
    with_settings,
)
from tenure.ops.commands.keys import show_key
from tenure.ops.host import actor
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.data_dir import DataDir

tenants = typer.Typer(help="Manage tenants: the customers whose data is kept apart.", no_args_is_help=True)

_LIMIT = "N|unlimited|default"
Rpm = Annotated[str | None, typer.Option(metavar=_LIMIT, help="Requests in any 60 seconds.")]
Tpm = Annotated[str | None, typer.Option(metavar=_LIMIT, help="Prompt and output tokens in any 60 seconds.")]
MaxConcurrent = Annotated[str | None, typer.Option(metavar=_LIMIT, help="Requests running or queued.")]
KvTokens = Annotated[str | None, typer.Option(metavar=_LIMIT, help="KV tokens that running requests may hold.")]
MonthlyTokens = Annotated[str | None, typer.Option(metavar=_LIMIT, help="Tokens in a calendar month, in UTC.")]
MonthlyBudget = Annotated[str | None, typer.Option(metavar=_LIMIT, help="Cost in such a month, by the models' prices.")]
Models = Annotated[
    list[str] | None, typer.Option(metavar="NAMES|all", help="The models that it may use, with commas between them.")
]
Weight = Annotated[str | None, typer.Option(metavar="N|default", help="Scheduling weight under load. 1 is normal.")]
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

tenants.command()(apply)


@tenants.command("create")
@with_settings()
def create_tenant(
    settings: Settings,
    name: str,
    rpm: Rpm = None,
    tpm: Tpm = None,
    max_concurrent: MaxConcurrent = None,
    kv_tokens: KvTokens = None,
    monthly_tokens: MonthlyTokens = None,
    monthly_budget: MonthlyBudget = None,
    weight: Weight = None,
    models: Models = None,
    prefix_cache: Annotated[bool, _PREFIX_CACHE] = True,
    speculation: Annotated[bool, _SPECULATION] = True,
    user_caches: Annotated[UserCaches | None, _USER_CACHES] = None,
    isolate_users: Annotated[bool | None, _ISOLATE_USERS] = None,
    as_json: AsJson = False,
) -> None:
    """Create a tenant and its first key."""
    limits = _given(rpm, tpm, max_concurrent, kv_tokens, monthly_tokens, monthly_budget, weight)
    switches: dict[str, bool | str | None] = {"prefix_cache": prefix_cache, "speculation": speculation}
    switches["user_caches"] = accounts.user_caches_of(user_caches, isolate_users)
    with changing(settings, create=True) as change:
        key = accounts.create_tenant(change, name, limits, _allowed(models), **switches)
    show_key(key, as_json, tenant=name)


@tenants.command("update")
@with_settings()
def update_tenant(
    settings: Settings,
    name: str,
    rpm: Rpm = None,
    tpm: Tpm = None,
    max_concurrent: MaxConcurrent = None,
    kv_tokens: KvTokens = None,
    monthly_tokens: MonthlyTokens = None,
    monthly_budget: MonthlyBudget = None,
    weight: Weight = None,
    models: Models = None,
    prefix_cache: Annotated[bool | None, _PREFIX_CACHE] = None,
    speculation: Annotated[bool | None, _SPECULATION] = None,
    user_caches: Annotated[UserCaches | None, _USER_CACHES] = None,
    isolate_users: Annotated[bool | None, _ISOLATE_USERS] = None,
    as_json: AsJson = False,
) -> None:
    """Change a tenant's limits."""
    limits = _given(rpm, tpm, max_concurrent, kv_tokens, monthly_tokens, monthly_budget, weight)
    switches: dict[str, bool | str | None] = {"prefix_cache": prefix_cache, "speculation": speculation}
    switches["user_caches"] = accounts.user_caches_of(user_caches, isolate_users)
    if not limits and models is None and set(switches.values()) == {None}:
        raise BadSettings("There is nothing to change. Give a limit, such as --rpm 600.")
    with changing(settings, create=False) as change:
        accounts.update_tenant(change, name, limits, _allowed(models), **switches)
        [tenant] = accounts.list_tenants(change.connection, name)
    print_fields(tenant, as_json)


@tenants.command("defaults")
@with_settings()
def set_defaults(
    settings: Settings,
    rpm: Rpm = None,
    tpm: Tpm = None,
    max_concurrent: MaxConcurrent = None,
    kv_tokens: KvTokens = None,
    monthly_tokens: MonthlyTokens = None,
    monthly_budget: MonthlyBudget = None,
    weight: Weight = None,
    as_json: AsJson = False,
) -> None:
    """Show or set the default limits, which apply wherever a tenant has no limit of its own."""
    limits = _given(rpm, tpm, max_concurrent, kv_tokens, monthly_tokens, monthly_budget, weight)
    with changing(settings, create=bool(limits)) as change:
        accounts.set_defaults(change, limits)
        defaults = LimitBook(change.connection).of(DEFAULTS)
    print_fields(defaults._asdict(), as_json)


@tenants.command("list")
@with_settings()
def list_tenants(settings: Settings, as_json: AsJson = False) -> None:
    """List the tenants, with the limits in force."""
    with reading(settings) as connection:
        print_list("tenants", accounts.list_tenants(connection), as_json)


@tenants.command()
@with_settings()
def suspend(settings: Settings, name: str, as_json: AsJson = False) -> None:
    """End a tenant's requests, scrub its cached pages, and refuse its keys."""
    _set_suspended(settings, name, True, as_json)


@tenants.command()
@with_settings()
def resume(settings: Settings, name: str, as_json: AsJson = False) -> None:
    """Serve a suspended tenant again."""
    _set_suspended(settings, name, False, as_json)


@tenants.command()
@with_settings()
def close(settings: Settings, name: str, as_json: AsJson = False) -> None:
    """End a tenant's service for good, and revoke its keys. The log keeps all that it has about the tenant."""
    with changing(settings, create=False) as change:
        leaving.close_tenant(change, name)
        [tenant] = accounts.list_tenants(change.connection, name)
    if as_json:
        print_json(tenant)
    else:
        print(f"{name} is closed.")


@tenants.command()
@with_settings()
def erase(
    settings: Settings,
    name: str,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first. Only a terminal is asked.")] = False,
    as_json: AsJson = False,
) -> None:
    """Close a tenant, and destroy its name and the key of its digests. This cannot be undone."""
    if sys.stdin.isatty() and not yes:
        typer.confirm(f"Erase {name!r}? It can never be sent a notice afterwards.", abort=True, err=True)
    with DataDir(settings).keeper(actor()) as keeper:
        erased = leaving.erase_tenant(keeper, name)
    if as_json:
        print_json({"erased": True, **erased._asdict()})
    else:
        print(f"The tenant is erased. The log now knows it only as {erased.pseudonym}.", *erased.out_of_reach, sep="\n")
        print("Backups, snapshots, exports and telemetry from before now are not changed.")


@with_settings()
def usage(
    settings: Settings,
    since: Since = None,
    until: Until = None,
    tenant: str | None = None,
    by: Annotated[str, typer.Option(help="Any of day, model, key and user, with commas between them.")] = "day",
    as_json: AsJson = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show requests and tokens by tenant, from the audit log."""
    if as_json and csv:
        raise BadSettings("Give --json or --csv, not both.")
    with reading(settings) as connection:
        answer = usage_report(connection, parse_period(since, until, now_ms()), tenant, by)
    if csv:
        sys.stdout.write(as_csv(answer))
    elif as_json:
        print_json(answer)
    else:
        print_records(answer["rows"], "No request has ended in this period.")


def _allowed(models: list[str] | None) -> accounts.Models | None:
    return None if models is None else accounts.parse_models(models)


def _given(*texts: str | None) -> dict[str, Setting]:
    named = zip(TenantLimits._fields, texts, strict=True)
    return {name: parse_setting(name, text) for name, text in named if text is not None}


def _set_suspended(settings: Settings, name: str, suspended: bool, as_json: bool) -> None:
    with changing(settings, create=False) as change:
        accounts.set_suspended(change, name, suspended)
        [tenant] = accounts.list_tenants(change.connection, name)
    if as_json:
        print_json(tenant)
    else:
        print(f"{name} is {'suspended' if suspended else 'active'}.")
