"""tenure serve."""

from typing import Annotated

import typer

from tenure.ops.commands.flags import with_settings
from tenure.ops.settings import Settings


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
    from tenure.ops.process.lifetime import load_here, serve_until_signalled

    serve_until_signalled(settings, joined if settings.ray else load_here, quickstart)
