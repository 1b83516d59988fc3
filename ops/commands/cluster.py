"""tenure workers and tenure node."""

import json
import os
import sys
from enum import StrEnum
from typing import Annotated

import typer

from tenure.engine.audit.custody import create_data_dir
from tenure.engine.cluster import roster
from tenure.gateway.tenancy.accounts import require_open
from tenure.ops.cluster import quiet_ray
from tenure.ops.commands.access import changing, reading
from tenure.ops.commands.flags import AsJson, Commands, with_settings
from tenure.ops.commands.printing import print_list, print_result
from tenure.ops.settings import BadSettings, Settings

workers = Commands("Manage a cluster's workers. Gateways apply changes at once.")


class PoolKind(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


@workers.add("list")
def list_workers(settings: Settings, as_json: AsJson = False) -> None:
    """List the workers. A worker in the state `wanted` is still loading, or is waiting for Ray to find resources."""
    with reading(settings) as connection:
        hint = "There are no workers of a cluster. `tenure serve --ray` makes the first."
        print_list("workers", roster.described(connection), as_json, hint)


@workers.add()
def add(
    settings: Settings,
    pool: PoolKind,
    tenant: Annotated[str | None, typer.Option(help="Dedicate the worker to this tenant, permanently.")] = None,
    pool_tokens: Annotated[int | None, typer.Option(min=1, help="KV pool size. Default: the gateway's.")] = None,
    cell: Annotated[str | None, typer.Option(help="The worker's cell. Needed if there are several.")] = None,
    model: Annotated[str | None, typer.Option(help="The name of its model. Needed if there are several.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add a worker."""
    with changing(settings, create=False) as change:
        if tenant is not None:
            require_open(change.connection, tenant)
        name = roster.add(change, pool.value, tenant, pool_tokens, cell, model)
    print_result({"name": name}, as_json, f"Added {name}. `tenure workers list` shows when it has started.")


@workers.add()
def drain(settings: Settings, name: str, as_json: AsJson = False) -> None:
    """Remove a worker, once its requests have finished or moved and its pages are scrubbed."""
    with changing(settings, create=False) as change:
        roster.drain(change, name)
    print_result({"name": name, "drained": True}, as_json, f"Draining {name}.")


@workers.add()
def retire(settings: Settings, cell: str, as_json: AsJson = False) -> None:
    """Drain a cell's workers that no running gateway uses, as after an upgrade or the removal of a model."""
    with changing(settings, create=False) as change:
        names = roster.retire(change, cell)
    print_result({"cell": cell, "drained": names}, as_json, f"Draining {', '.join(names)}.")


@with_settings("instruction_set")
def node(
    settings: Settings,
    address: Annotated[str, typer.Option(metavar="IP", help="This host's address inside the cluster.")],
    head: Annotated[bool, typer.Option("--head", help="Start a new cluster.")] = False,
    join: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Join the cluster with this head node.")] = None,
    port: Annotated[int, typer.Option(help="The port that the head node listens on.")] = 6379,
    cpus: Annotated[
        int | None, typer.Option(min=0, help="CPUs that workers may use. Default: all. Use 0 on a gateway's host.")
    ] = None,
    pool: Annotated[list[PoolKind] | None, typer.Option(help="Run these workers only on hosts with this flag.")] = None,
) -> None:
    """Run this host's Ray node. It uses token authentication, and contacts nothing outside the cluster."""
    if head == bool(join):
        raise BadSettings("Give --head on the first host, and --join HOST:PORT on the others.")
    quiet_ray.require_installed("A node")
    create_data_dir(settings.data_dir)
    variables = quiet_ray.environment(settings, new_token=head) | quiet_ray.node_environment(settings)
    variables["TENURE_INSTRUCTION_SET"] = settings.instruction_set or "auto"  # for the workers that run here
    role = ["--head", f"--port={port}", "--include-dashboard=false"] if head else [f"--address={join}"]
    resources = json.dumps({f"tenure-{kind}": 1 for kind in pool or ()})
    options = [*role, f"--node-ip-address={address}", f"--resources={resources}", *quiet_ray.node_options()]
    options += [] if cpus is None else [f"--num-cpus={cpus}"]
    variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = str(int(not head))  # Ray lets no node join without it
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *options]
    os.execve(sys.executable, command, os.environ | variables)
