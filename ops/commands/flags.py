"""The flags that commands share, and those that are generated from Settings."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.times.parsing import parse_period
from tenure.engine.audit.times.period import Period
from tenure.ops.settings import STORAGE, Settings, flag
from tenure.ops.settings.sources import load_settings, stray_variables

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Config = Annotated[
    Path | None, typer.Option("--config", envvar="TENURE_CONFIG", metavar="FILE", help="A TOML file of settings.")
]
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


class Commands(typer.Typer):
    """A group of commands, each of which takes the settings of the storage, and any other `settings`."""

    def __init__(self, summary: str | None = None, *, settings: Sequence[str] = ()) -> None:
        super().__init__(help=summary, no_args_is_help=True)
        self._settings = settings

    def add(self, name: str | None = None, *, settings: Sequence[str] = ()) -> Callable[[Command], Command]:
        return lambda command: self.command(name)(with_settings(*self._settings, *settings)(command))


@dataclass(frozen=True)
class From:
    """Marks a parameter that is built from several flags, which are the parameters of `build`."""

    build: Callable[..., object]


def _period(since: Since = None, until: Until = None) -> Period:
    return parse_period(since, until, now_ms())


During = Annotated[Period, From(_period)]


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Replaces a command's first parameter, its Settings, with flags for the storage and for `names`.

    It also replaces each parameter that is marked with `From`.
    """
    names = tuple(dict.fromkeys((*STORAGE, *names)))

    def decorate(command: Command) -> Command:
        flags: list[inspect.Parameter] = []
        builders: dict[str, Callable[..., object]] = {}
        for parameter in _parameters(command)[1:]:
            if isinstance(mark := getattr(parameter.annotation, "__metadata__", [None])[0], From):
                builders[parameter.name] = mark.build
                flags += _parameters(mark.build)
            else:
                flags.append(parameter)

        @functools.wraps(command, assigned=("__name__", "__doc__"))
        def run(config: Path | None, **given: Any) -> None:
            if "log_format" not in names:  # a server writes these in its own log
                for warning in stray_variables():
                    print(f"Warning: {warning}", file=sys.stderr)
            settings = load_settings({name: given.pop(name, None) for name in names}, config)
            for name, build in builders.items():
                given[name] = build(*(given.pop(each.name) for each in _parameters(build)))
            command(settings, **given)

        flags += [_setting_flag(name) for name in names if name != "models"]
        flags.append(_parameter("config", Config))
        run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in flags}
        return run

    return decorate


def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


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
