"""tenure models: the kill switch."""

from typing import Annotated

import typer

from tenure.engine.audit import switch
from tenure.ops.commands.access import changing
from tenure.ops.commands.flags import AsJson, Commands, Reason
from tenure.ops.commands.printing import print_result, printable
from tenure.ops.host import actor
from tenure.ops.settings import Settings
from tenure.ops.storage.inquiries import inquiry_into
from tenure.ops.storage.opening import open_home

models = Commands("The kill switch: stop or resume serving a model.")

Name = Annotated[str | None, typer.Argument(help="Default: every model.")]


@models.add()
def disable(settings: Settings, name: Name = None, reason: Reason = "", as_json: AsJson = False) -> None:
    """Stop serving. Within a second, new requests get 503 and running ones end with an error."""
    with changing(settings, create=False) as change:
        switch.disable(change, name, reason)
        still_enabled = switch.still_enabled(change.connection)
    notes = [f"These have other weights or were served beside it, and stay enabled: {printable(still_enabled)}."]
    _show(name, False, notes if still_enabled else [], as_json)


@models.add()
def enable(
    settings: Settings,
    name: Name = None,
    reason: Reason = "",
    new_baseline: Annotated[
        bool, typer.Option("--new-baseline", help="Discard the canaries' reference answers, if those were wrong.")
    ] = False,
    repaired: Annotated[
        bool, typer.Option("--repaired", help="What made a response differ is mended, so later starts need no doubt.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Resume serving. This acknowledges every verdict so far, so none of them trips the kill switch again."""
    with open_home(settings) as home:
        inquiry = inquiry_into(home, actor())
        inquiry.update_verdicts()
        with inquiry.change() as change:
            differed = switch.enable(change, name, reason, new_baseline=new_baseline, repaired=repaired)
    notes = [
        f"{printable(differed)} differed when computed again, so no response with that fingerprint on those hosts is "
        "`clean`, even after an upgrade. Once the cause is mended, run this with --repaired. Then start the server "
        "again, or in a cluster start a new --cell."
    ]
    _show(name, True, notes if differed else [], as_json)


def _show(name: str | None, enabled: bool, notes: list[str], as_json: bool) -> None:
    result = {"model": name, "enabled": enabled, "notes": notes}
    print_result(result, as_json, f"{name or 'Every model'} is {'enabled' if enabled else 'disabled'}.", *notes)
