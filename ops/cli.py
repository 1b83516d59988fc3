"""The `tenure` command. Exit status: 0 for success, 1 for a failed operation, 2 for bad usage or settings."""

import logging
import os
import sys
from typing import Annotated, NoReturn, TypeVar

import typer
from sqlalchemy.exc import DBAPIError

from tenure import __version__
from tenure.engine.adapters.stored import AdapterError
from tenure.engine.audit.errors import DamagedFile, Fenced, Mistake, NotFound, NotTheOriginal, TooSlow, cause_of
from tenure.engine.cluster.roster import RosterError
from tenure.engine.guards.launch import LaunchRefused
from tenure.engine.models.files import ModelError
from tenure.engine.ranks.group import GroupFailed
from tenure.gateway.tenancy.accounts import BadName
from tenure.gateway.tenancy.keys import AccountError
from tenure.migrations.schema import NewerSchema
from tenure.ops.commands import (
    adapters,
    audit,
    bench,
    check,
    cluster,
    console,
    drill,
    evidence,
    keys,
    log_key,
    models,
    plan,
    reproduce,
    restore,
    retention,
    serve,
    storage,
    tenants,
    witness,
)
from tenure.verify.errors import Refused

E = TypeVar("E", bound=Exception)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["--help", "-h"],
        "token_normalize_func": lambda word: word.lower().replace("_", "-"),
    },
)
app.command()(serve.serve)
app.command()(plan.plan)
app.add_typer(tenants.tenants, name="tenants")
app.add_typer(keys.keys, name="keys")
app.add_typer(keys.admins, name="admins")
app.command()(tenants.usage)
app.add_typer(adapters.adapters, name="adapters")
app.add_typer(models.models, name="models")
audit.audit.add_typer(evidence.evidence)
audit.audit.add_typer(log_key.log_key)
audit.audit.add_typer(retention.retention)
audit.audit.add_typer(restore.restore)
app.add_typer(audit.audit, name="audit")
app.add_typer(witness.witness, name="witness")
app.command()(reproduce.reproduce)
app.command()(console.console)
app.command()(storage.backup)
app.add_typer(storage.database, name="database")
app.add_typer(cluster.workers, name="workers")
app.command()(cluster.node)
app.command()(drill.drill)
app.command()(check.check)
app.command()(bench.bench)


@app.callback(invoke_without_command=True)
def root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """A multi-tenant LLM server that logs every KV page."""
    if version:
        print(__version__)
        raise typer.Exit


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        app()
    except* BadName as errors:
        _exit(2, _first(errors))
    except* (
        AccountError,
        AdapterError,
        DamagedFile,
        Fenced,
        NotFound,
        NotTheOriginal,
        OSError,
        Refused,
        RosterError,
        TooSlow,
    ) as errors:
        _exit(1, _first(errors))
    except* (Mistake, LaunchRefused, ModelError, NewerSchema) as errors:
        _exit(2, _first(errors))
    except* GroupFailed as errors:
        print(f"Error: The server has stopped, because {_first(errors)}. Start it again.", file=sys.stderr)
        os._exit(1)  # an orderly exit would wait for the model thread, which may be stuck in a step
    except* DBAPIError as errors:
        _exit(1, f"The database failed: {cause_of(_first(errors))}")


def _first(errors: ExceptionGroup[E]) -> E:
    """Each task group that an error passes through wraps it in another exception group."""
    first = errors.exceptions[0]
    return _first(first) if isinstance(first, ExceptionGroup) else first


def _exit(status: int, problem: object) -> NoReturn:
    print(f"Error: {problem}", file=sys.stderr)
    sys.exit(status)
