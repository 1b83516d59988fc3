"""Renders docs/reference.md from the settings, commands, routes, request bodies and metrics themselves."""

import inspect
import re
import textwrap
import typing
from collections import defaultdict
from unittest.mock import MagicMock, patch

import typer

from tenure.gateway.admin.status import Vitals
from tenure.gateway.admin_port import admin_app
from tenure.gateway.http.base_urls import ALIAS
from tenure.gateway.protocols.anthropic.routes import MESSAGES
from tenure.gateway.protocols.openai.routes import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES
from tenure.gateway.protocols.reranking import RERANK
from tenure.gateway.telemetry.metrics import Metrics
from tenure.gateway.telemetry.tenant_series import TenantSeries
from tenure.gateway.tenant_port import tenant_app
from tenure.ops import cli
from tenure.ops.settings import Settings, flag
from tests.docs.fields import read_by, treatment
from tests.support.system import ROOT

PAGE = ROOT / "docs/reference.md"
FLAGGED = {name: field for name, field in Settings.model_fields.items() if field.description}  # the rest have no flag

TEMPLATE = """\
# Reference

`make docs` writes this page from the code, so do not edit it.

## Settings

These are the flags of `tenure serve`. Each is also [a variable and a key in the settings file](operations.md#settings).

{settings}

## Commands

`tenure COMMAND --help` explains each command and flag. Commands also take `--config` and the settings that they use,
such as `--data-dir`, and those that print a report take `--json`. The exit status is 0 for success, 1 for a failed
operation, and 2 for bad usage or settings.

```
{commands}
```

## Tenant routes

{tenant_routes}

## Admin routes

These are listed under the lowest role that may call them.

{admin_routes}

## Request fields

Every field that OpenAI's SDK, Anthropic's SDK or vLLM 0.36 can send for generation is listed here, and any other is
ignored. A refused field gets a 400 that names it, unless its value has no effect.

{request_fields}

## Metrics

These are the OpenTelemetry names. On `/metrics`, dots become underscores, and units and `_total` are appended. The
label `model` appears only on a server with several models. Tenants after the first 100 share the label `_others`.

{metrics}
"""


def render():
    return TEMPLATE.format(
        settings=settings(),
        commands="\n".join(synopses(typer.main.get_command(cli.app))),
        tenant_routes=tenant_routes(),
        admin_routes=admin_routes(),
        request_fields=request_fields(),
        metrics=metrics(),
    )


def built(builder, **given):
    """Calls `builder` with a stand-in for each other argument, since only what it declares is wanted."""
    return builder(**{name: MagicMock() for name in inspect.signature(builder).parameters} | given)


def table(headings, rows):
    lines = ["| " + " | ".join(row) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def bullet(title, names):
    listed = ", ".join(f"`{name}`" for name in names)
    return textwrap.fill(f"- **{title}:** {listed}.", 120, subsequent_indent="  ", break_on_hyphens=False)


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for member in typing.get_args(annotation) for choice in choices(member)]


def settings():
    rows = []
    for name, field in FLAGGED.items():
        usage = f"{flag(name)} {'/'.join(choices(field.annotation))}".strip()
        has_default = isinstance(field.default, str | int | float)
        rows.append((f"`{usage}`", field.description + (f" Default: `{field.default}`." if has_default else "")))
    return table(("Flag", "Meaning"), rows)


def synopses(command, *words):
    if hasattr(command, "commands"):
        return [line for word, child in command.commands.items() for line in synopses(child, *words, word)]
    settings = tuple(field.description for field in FLAGGED.values())  # a command's own flag may have a setting's name
    shared = {"--config", "--json"} | {
        each.opts[0] for each in command.params if (each.help or "").startswith(settings)
    }
    own = [parameter for parameter in command.params if parameter.opts[0] not in shared]
    arguments = [parameter.name.upper() for parameter in own if parameter.param_type_name == "argument"]
    flags = ["/".join(option.opts + option.secondary_opts) for option in own if option.param_type_name == "option"]
    return textwrap.wrap(" ".join([*words, *arguments, *flags]), 110, subsequent_indent="    ", break_on_hyphens=False)


def handlers(app):
    """Yields each route's method, path and handler. A path with {kind:keys|admins} in it is two routes."""
    for route in app.router.routes():
        if route.method != "HEAD" and ALIAS not in (path := route.resource.canonical):
            pattern = getattr(route.resource.get_info().get("pattern"), "pattern", "")
            alternatives = re.search(r"\(\?P<(\w+)>(\w+(?:\|\w+)+)\)", pattern)
            words = alternatives[2].split("|") if alternatives else []
            for each in [path.replace(f"{{{alternatives[1]}}}", word) for word in words] or [path]:
                yield route.method, each, route.handler


def tenant_routes():
    routes = handlers(built(tenant_app))
    rows = [(f"`{method} {path}`", " ".join(handler.__doc__.split())) for method, path, handler in routes]
    return table(("Route", "What it gives"), rows)


def admin_routes():
    app = built(admin_app)
    methods = defaultdict(list)
    for method, path, handler in handlers(app):
        if not getattr(handler, "open_to_all", False):  # the console's files
            methods[str(getattr(handler, "role", "operator")), path].append(method)
    routes = [(role, f"{'/'.join(sorted(methods[role, path]))} {path}") for role, path in sorted(methods)]
    return "\n\n".join(
        f"### {role}\n\n```\n" + "\n".join(route for lowest, route in routes if lowest == role) + "\n```"
        for role in ("monitor", "auditor", "operator")
    )


def request_fields():
    by_route = {route.path: treatment(route) for route in (COMPLETIONS, CHAT, RESPONSES, MESSAGES)}
    shared = {kind: set.intersection(*(own[kind] for own in by_route.values())) for kind in by_route[CHAT.path]}
    sections = {"Every route that generates": shared}
    for path, own in by_route.items():
        sections[path] = {kind: names - shared[kind] for kind, names in own.items()}
    for route in (EMBEDDINGS, RERANK):
        sections[route.path] = {"Honoured": read_by(route.wire), "Refused": set(route.wire.REFUSED)}
    return "\n\n".join(
        f"### {title}\n\n" + "\n".join(bullet(kind, sorted(names)) for kind, names in lists.items() if names)
        for title, lists in sections.items()
    )


def metrics():
    meter, tenants = MagicMock(), TenantSeries()
    built(Metrics, meter=meter, tenants=tenants)
    with patch.object(Vitals, "read"):
        built(Vitals, meter=meter)
    found = [(family.name, ("tenant", *family.labels), family.text) for family in tenants.families]
    for method, (name, *others), _ in meter.method_calls:
        is_observed = method.startswith("create_observable")
        labels = inspect.getclosurevars(others[0][0]).nonlocals["labels"] if is_observed else ()
        found.append((name, labels, others[-1]))
    rows = [(f"`{name}{{{','.join(labels)}}}`".replace("{}", ""), text) for name, labels, text in sorted(found)]
    return table(("Metric and labels", "Meaning"), rows)
