"""tenure serve."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from tenure.ops.commands.flags import with_settings
from tenure.ops.settings import Settings

if TYPE_CHECKING:
    from tenure.engine.assembly import ModelRuntime
    from tenure.ops.loading.boot import Loaded


@with_settings(*Settings.model_fields)
def serve(
    settings: Settings,
    quickstart: Annotated[
        bool,
        typer.Option("--quickstart", help="If there is no tenant yet, create one and an admin, and print their keys."),
    ] = False,
) -> None:
    """Serve a model, or the [[models]] of a settings file."""
    # Imported here because they are slow to import, and other commands should not wait for them.
    from tenure.ops.cluster.joining import joined
    from tenure.ops.process.lifetime import serve_until_signalled

    serve_until_signalled(settings, joined if settings.ray else _load, quickstart)


@contextmanager
def _load(settings: Settings, _: object) -> Iterator[list["Loaded[ModelRuntime]"]]:
    from tenure.ops.loading.models import load_all  # imports torch, which a cluster's gateway does not need

    yield load_all(settings)
