"""tenure audit log-key."""

from typing import Annotated

import typer

from tenure.engine.audit.custody import MARKER, LostPart, require_nothing_lost, start_new_log_key
from tenure.engine.audit.proving import current_log_key, log_keys
from tenure.ops.commands.access import inquiring, reading
from tenure.ops.commands.flags import AsJson, Commands, Reason
from tenure.ops.commands.printing import print_result
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.data_dir import require_no_snapshot
from tenure.ops.storage.opening import open_home, server_lock
from tenure.verify.notes import VerifierKey

log_key = Commands()

_AFTER_A_NEW_KEY = "The log has a new key. Give it to each witness, and to each tenant, who must pin it again."


@log_key.add("log-key", settings=("witness",))
def show_log_key(
    settings: Settings,
    new: Annotated[
        bool,
        typer.Option("--new", help="Start a new key, as witnesses require after a restore. Stop the server first."),
    ] = False,
    reason: Reason = "",
    as_json: AsJson = False,
) -> None:
    """Print the verifier key that witnesses and tenants pin. It works before the first `serve`."""
    if new != bool(reason.strip()):
        raise BadSettings("Give --new and --reason together. Every later answer mentions a new log key, and why.")
    key = _new_key(settings, reason) if new else _present_key(settings)
    print_result({"origin": key.name, "verifier_key": str(key)}, as_json, *[_AFTER_A_NEW_KEY] * new, str(key))


def _present_key(settings: Settings) -> VerifierKey:
    if (settings.data_dir / MARKER).exists():  # a snapshot has no secrets
        with reading(settings) as connection:
            if not (keys := log_keys(connection)):
                raise BadSettings(f"{settings.data_dir} is a snapshot of a log that had no log key yet.")
            return keys[-1]
    with open_home(settings, create=True) as home:
        require_nothing_lost(home, LostPart.DIGEST_KEY, LostPart.DATABASE)
        home.create_first_keys()
        with home.database.read() as connection:
            return current_log_key(connection, home.keys.digests()).verifier


def _new_key(settings: Settings, reason: str) -> VerifierKey:
    require_no_snapshot(settings)
    with inquiring(settings, None) as inquiry, server_lock(settings):
        return start_new_log_key(inquiry, reason)
