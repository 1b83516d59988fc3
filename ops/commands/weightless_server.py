"""`tenure serve` with the weightless stand-in model (see ops/loading/weightless.py) in place of a real one."""

from contextlib import nullcontext

import typer

from tenure.ops.commands.flags import with_settings
from tenure.ops.loading.weightless import load_weightless
from tenure.ops.process.lifetime import serve_until_signalled
from tenure.ops.settings import Settings


@with_settings(*Settings.model_fields)
def serve(settings: Settings) -> None:
    models = settings.each_model().values()
    serve_until_signalled(settings, lambda *_: nullcontext([load_weightless(own, 8192) for own in models]))


if __name__ == "__main__":
    typer.run(serve)
