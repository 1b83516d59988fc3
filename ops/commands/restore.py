"""tenure audit accept-restore."""

from typing import Annotated, Any

import typer

from tenure.engine.audit.custody import Restoring
from tenure.engine.audit.times.clock import iso
from tenure.gateway.tenancy import carrying
from tenure.ops.commands.flags import AsJson, Commands, Reason
from tenure.ops.commands.printing import print_json, print_table, printable
from tenure.ops.host import actor
from tenure.ops.settings import Settings
from tenure.ops.storage.data_dir import require_no_snapshot
from tenure.ops.storage.opening import open_home, server_lock

restore = Commands()

_ABOUT_WITNESSES = (
    "Witnesses: {}. One that has seen the log go further than this copy will refuse it for good. The server then "
    "raises an alert, and no time is cleared until you run `tenure audit log-key --new`. So unless the log was only "
    "moved, run that before you start the server, and give the new key to witnesses and tenants."
)


@restore.add()
def accept_restore(
    settings: Settings,
    reason: Reason = "",
    nothing_ran: Annotated[
        bool, typer.Option("--nothing-ran", help="Sign that the log was only moved, and that no server ran since.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Really accept. Without it, nothing is changed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Let a restored or copied data directory serve. Without --yes, only list what would be live."""
    require_no_snapshot(settings)
    with open_home(settings) as home:
        restoring = Restoring(home, carrying)
        result: dict[str, Any] = {"accepted": bool(yes and restoring.why), "is_copy": bool(restoring.why)}
        if restoring.why:
            result |= {"why": restoring.why, "copy_ends_at": restoring.through and iso(restoring.through)}
            result |= {"nothing_ran": nothing_ran, **restoring.preview()}
            result |= {"looked_in": [shelf.location for shelf in restoring.shelves], "warnings": restoring.warnings}
        if result["accepted"]:
            with server_lock(settings):
                restoring.accept(actor(), reason, nothing_ran=nothing_ran)
            result["copy_ends_at"] = restoring.through and iso(restoring.through)  # checkpoints may have come back
    (print_json if as_json else _show)(result)


def _show(result: dict[str, Any]) -> None:
    if not result["is_copy"]:
        print("This is the original, so there is nothing to accept.")
        return
    will, live = "is" if result["accepted"] else "would be", result["live"]
    print(printable(result["why"]), f"Its evidence ends at {result['copy_ends_at'] or 'its start'}.")
    if result["nothing_ran"]:
        print(f"The time since {will} cleared on your signed word that nothing ran, and answers quote that.")
    else:
        print(f"Nobody {will} cleared for the time since, and its usage {will} forgotten.")

    print("\nRestrictions from after the copy were looked for in:", *result["looked_in"], sep="\n  ")
    print(f"{'Each of these' if result['applied_again'] else 'None was found, so none'} {will} applied again.")
    for each in result["applied_again"]:
        print(f"  {each['time']}  {printable(each['effect'])}")

    print(f"\nAll of this {will} live. If you had restricted any of it since the copy, you must do so again.\n")
    rows = [("tenant", name, "") for name in live["tenants"]]
    rows += [("key", key["key_id"], key["tenant"]) for key in live["keys"]]
    rows += [("admin key", key["key_id"], f"{key['name']} ({key['role']})") for key in live["admins"]]
    rows += [("adapter", each["adapter_id"], each["tenant"]) for each in live["adapters"]]
    rows += [("model", name, "") for name in live["models"]]
    print_table(("what", "name", "of"), [*rows, ("signing key", live["signing_key"] or "a new one", "")])
    print(f"\nLegal holds: {printable(live['holds']) or 'none'}.", *map(printable, result["warnings"]), sep="\n")
    print(_ABOUT_WITNESSES.format(printable(result["witnesses"]) or "none that this copy knows of"))
    print("The restore is accepted." if result["accepted"] else "Nothing was changed. Add --yes to accept.")
