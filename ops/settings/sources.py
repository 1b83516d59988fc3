"""Reads the settings from flags, then TENURE_* variables, then a TOML file."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from tenure.gateway.tenancy import readings
from tenure.ops.settings import spellings
from tenure.ops.settings.fields import BadSettings, Settings, bad_value, flag, sentence

# For a service named tenure, Kubernetes sets TENURE_PORT to such a value. It is not a setting.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")
_SERVICE_VARIABLE = re.compile(r"\w+_(SERVICE_HOST|SERVICE_PORT\w*|PORT_\d+_(TCP|UDP|SCTP)\w*)")  # and so are these
_OTHER_VARIABLES = "config", "api_key", "neighbour_key"  # for flags that are not settings


def load_settings(flags: dict[str, Any], config: Path | None) -> Settings:
    """`flags` has a key for each setting that the command uses. A mistake in any other setting does not stop it."""
    given = {name: value for name, value in flags.items() if value is not None}
    environment = {
        name: bare
        for name, value in EnvSettingsSource(Settings)().items()
        if (bare := _unquoted(value)) and not _SERVICE_LINK.match(bare)
    }
    values: dict[str, Any] = (_read_settings(config) if config else {}) | environment | given
    if "models" not in flags:  # this command has no use for them
        values.pop("models", None)
    try:
        return Settings(**values)
    except ValidationError as error:
        if not (first := next((problem for problem in error.errors() if problem["loc"][0] in flags), None)):
            wrong = {problem["loc"][0] for problem in error.errors()}
            return Settings(**{name: value for name, value in values.items() if name not in wrong})
        name = str(first["loc"][0])
        if name in given:
            source = flag(name)
        else:
            source = f"TENURE_{name.upper()}" if name in environment else f"{name} in {config}"
        if name in ("models", "witness"):  # a witness's URL may hold a secret
            raise BadSettings(f"There is a mistake in {source}. {sentence(first['msg'])}") from error
        raise bad_value(source, values[name], first["msg"]) from error


def _unquoted(value: str) -> str:
    """Docker's --env-file keeps a value's quotes, and a shell keeps the carriage returns of a file from Windows."""
    return re.sub(r"""^(["'])([^"']*)\1$""", r"\2", value.strip())


def stray_variables() -> Iterator[str]:
    """Warnings for the TENURE_* variables that nothing reads, other than those that Kubernetes sets for a service."""
    known = [*Settings.model_fields, *_OTHER_VARIABLES]
    for variable, value in sorted(os.environ.items()):
        prefix, _, name = variable.lower().partition("_")
        is_of_a_service = _SERVICE_VARIABLE.fullmatch(variable) or _SERVICE_LINK.match(value)
        if prefix == "tenure" and name not in known and not is_of_a_service:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            hint = f"Did you mean TENURE_{close[0].upper()}?" if close else "`tenure serve --help` lists the settings."
            yield f"{variable} is not a setting, and is ignored. {hint}"


def read_toml(path: Path) -> dict[str, Any]:
    try:
        raw = path.expanduser().read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return tomllib.loads(text, parse_float=readings.float_or_text)
    except (OSError, ValueError) as error:
        raise BadSettings(f"Cannot read {path}: {error}") from error


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = spellings.by_setting(read_toml(path), str(path))
    except ValueError as error:
        raise BadSettings(f"{error}.") from error
    for name in settings.keys() - Settings.model_fields.keys():
        close = difflib.get_close_matches(name, Settings.model_fields, n=1)
        hint = f"Did you mean {close[0]}?" if close else "Settings are named like their flags, outside any table."
        raise BadSettings(f"{path} sets {name}, which is not a setting. {hint}")
    return settings
