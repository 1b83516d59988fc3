"""What all commands use: flags generated from Settings, access to the database, and output as text or JSON."""

import dataclasses
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from rich.cells import cell_len, set_cell_size
from sqlalchemy import Connection

from tenure.engine.audit.log import control
from tenure.engine.audit.queries.inquiry import Inquiry
from tenure.ops.host import actor
from tenure.ops.settings import STORAGE, Settings, flag, load_settings, stray_variables
from tenure.ops.storage.data_dir import DataDir
from tenure.ops.storage.filling import filling

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Reason = Annotated[str, typer.Option(help="A reason to record in the audit log.")]
Partial = Annotated[bool, typer.Option("--partial", help="Make the copy even if some of the evidence is missing.")]
Since = Annotated[
    str | None, typer.Option(metavar="TIME", help="A date, a time (UTC unless it has a zone), or an age like 1h30m.")
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Like --since. A date includes its whole day.")]
PublicKeys = Annotated[
    list[Path] | None,
    typer.Option(
        "--public-key", exists=True, dir_okay=False, help="Trust only the keys in this PEM file. May be repeated."
    ),
]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Replay on Ray's nodes: `local`, or its head's HOST:PORT.")
]

Command = Callable[..., None]


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Replaces a command's first parameter, its Settings, with flags for the storage and for `names`."""
    names = tuple(dict.fromkeys((*STORAGE, *names)))

    def decorate(command: Command) -> Command:
        @functools.wraps(command, assigned=("__name__", "__doc__"))
        def run(config: Path | None, **arguments: Any) -> None:
            if "log_format" not in names:  # a server writes these in its own log
                for warning in stray_variables():
                    print(f"Warning: {warning}", file=sys.stderr)
            command(load_settings({name: arguments.pop(name, None) for name in names}, config), **arguments)

        own = list(inspect.signature(command).parameters.values())[1:]
        config = typer.Option("--config", envvar="TENURE_CONFIG", metavar="FILE", help="A TOML file of settings.")
        flags = [
            *(_setting_flag(name) for name in names if name != "models"),
            _parameter("config", Annotated[Path | None, config]),
        ]
        run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *flags]}
        return run

    return decorate


def _setting_flag(name: str) -> inspect.Parameter:
    """Flags are taken as strings, so that Settings validates flags, environment variables and the config file alike."""
    field = Settings.model_fields[name]
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    default = "" if field.default_factory or field.default in (None, ()) else f" Default: {field.default}."
    metavar = "|".join(choices) or name.rpartition("_")[2].upper()
    option = typer.Option(flag(name), help=f"{field.description}{default}", metavar=metavar, show_default=False)
    if get_origin(field.annotation) is tuple:  # a flag for a list may be repeated
        return _parameter(name, Annotated[list[str] | None, option])
    return _parameter(name, Annotated[str | None, option])


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def one_model(settings: Settings) -> Settings:
    """For a command that runs one model. Of several, it takes the first, as a request that names none does."""
    first, *others = settings.chosen_models()
    if others:
        names = ", ".join(other.names[0] for other in others)
        print(
            f"Using {first.names[0]}, the first of the [[models]]. --model chooses another: {names}.", file=sys.stderr
        )
    return first


def changing(settings: Settings, *, create: bool) -> AbstractContextManager[control.Change]:
    return DataDir(settings).changing(actor(), create=create)


@contextmanager
def copying(settings: Settings, folder: Path) -> Iterator[tuple[Inquiry, Path]]:
    """Yields the log, and the draft of a folder to copy it into."""
    if settings.checkpoint_dir and not settings.checkpoint_dir.is_dir():
        raise OSError(
            f"Nothing was copied, because --checkpoint-dir is {settings.checkpoint_dir}, which is not a folder."
        )
    with DataDir(settings).inquiry(actor()) as inquiry, filling(folder) as draft:
        yield inquiry, draft


@contextmanager
def inquiring(settings: Settings, public_keys: Sequence[Path] | None, ray: str | None = None) -> Iterator[Inquiry]:
    with DataDir(settings).inquiry(actor(), public_keys or ()) as inquiry:
        if ray:
            from tenure.ops.cluster.spread import over_ray  # slow to import

            spread = over_ray(settings.model_copy(update={"ray": ray}), is_sqlite=bool(inquiry.database.file))
            inquiry = dataclasses.replace(inquiry, spread=spread)
        yield inquiry


@contextmanager
def reading(settings: Settings) -> Iterator[Connection]:
    with DataDir(settings).readable() as (database, _), database.read() as connection:
        yield connection


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """No cell is ever truncated or wrapped, so that ids can be pasted and lines can be searched."""
    lines = [list(map(printable, row)) for row in (columns, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("  ".join(map(set_cell_size, line, widths)).rstrip())


def print_records(records: Sequence[Mapping[str, object]], empty: str) -> None:
    if records:
        print_table(list(records[0]), [record.values() for record in records])
    else:
        print(empty)


def print_list(noun: str, records: Sequence[Mapping[str, object]], as_json: bool) -> None:
    if as_json:
        print_json({noun: records})
    else:
        print_records(records, f"There are no {noun}. `tenure {noun} create` makes one.")


def print_fields(fields: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        print_json(fields)
        return
    for name, value in fields.items():
        print(f"{name:<{max(map(len, fields))}}  {printable(value) or '-'}")


def printable(value: object) -> str:
    """Escapes control characters, so that text from the database cannot act as terminal escape codes."""
    text = "" if value is None else ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if text.isprintable() else repr(text)
