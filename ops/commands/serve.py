"""tenure serve."""

from typing import Annotated

import typer

from tenure.ops.commands.common import with_settings
from tenure.ops.settings import Settings


@with_settings(*Settings.model_fields)
def serve(
    settings: Settings,
    quickstart: Annotated[
        bool,
        typer.Option("--quickstart", help="If there is no tenant yet, create one and an admin, and print their keys."),
    ] = False,
) -> None:
    """Serve a model."""
    from tenure.ops.loading import load  # imports torch, which other commands should not wait for
    from tenure.ops.process import serve_until_signalled

    serve_until_signalled(settings, load, quickstart)
