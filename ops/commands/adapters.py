"""tenure adapters. A running server sees each change within a second."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tenure.engine.audit.custody import LostPart, require_nothing_lost
from tenure.gateway.tenancy.adapters.registering import Registry
from tenure.gateway.tenancy.adapters.store import EVERYONE, AdapterStore
from tenure.ops.commands.flags import AsJson, Commands
from tenure.ops.commands.printing import print_list, print_result
from tenure.ops.host import actor
from tenure.ops.settings import Settings
from tenure.ops.storage.data_dir import require_no_snapshot
from tenure.ops.storage.opening import open_home

adapters = Commands("Manage LoRA adapters, each of which belongs to a tenant or is offered to all.")

Tenant = Annotated[str, typer.Argument(help=f"The tenant that it belongs to, or {EVERYONE} if it is for every tenant.")]
Name = Annotated[str, typer.Argument(help="What requests give as their `model`.")]


@adapters.add()
def add(
    settings: Settings,
    tenant: Tenant,
    name: Name,
    folder: Annotated[Path, typer.Argument(help="A folder that PEFT's save_pretrained() wrote.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its base model. Needed only if it fits several that are served.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Copy an adapter in, and offer it. This replaces any that the tenant has of that name."""
    from tenure.engine.adapters.peft import read_peft  # slow to import

    stored = read_peft(folder)
    with _registry(settings, create=tenant == EVERYONE) as registry:
        added = registry.add(tenant=tenant, name=name, stored=stored, model=model)
    owner = "Every tenant" if tenant == EVERYONE else tenant
    said = f"{owner} has the adapter {name!r}, whose digest is {added['digest']}."
    base = f"It runs on {added['model']}." if added["model"] else "The first server to start will check that it fits."
    print_result(added, as_json, said, base)


@adapters.add("list")
def list_adapters(
    settings: Settings,
    tenant: Annotated[str | None, typer.Argument(help="Default: every tenant's, and those for all.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the adapters."""
    with _registry(settings) as registry:
        listed = registry.listed(tenant)
    print_list("adapters", listed, as_json, "There are no adapters. `tenure adapters add` adds one.")


@adapters.add()
def remove(settings: Settings, tenant: Tenant, name: Name, as_json: AsJson = False) -> None:
    """Stop offering an adapter, and delete it."""
    with _registry(settings) as registry:
        removed = registry.remove(tenant=tenant, name=name)
    print_result(removed, as_json, f"The adapter {name!r} is removed.")


@contextmanager
def _registry(settings: Settings, *, create: bool = False) -> Iterator[Registry]:
    require_no_snapshot(settings)
    with open_home(settings, create=create) as home:
        home.create_first_keys()
        require_nothing_lost(home, LostPart.DIGEST_KEY)  # a server could not decrypt what another key has encrypted
        yield Registry(AdapterStore(home.database, home.keys.digests().adapters_key()), partial(home.change, actor()))
