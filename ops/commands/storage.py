"""tenure backup."""

import shutil
from pathlib import Path

from tenure.engine.audit.evidence.snapshot import copy_evidence
from tenure.gateway.tenancy.keys import api_keys
from tenure.gateway.tenancy.limits import limits
from tenure.ops.commands.common import AsJson, actor, changing, print_json, with_settings
from tenure.ops.data_dir import DataDir, require_empty
from tenure.ops.settings import BadSettings, Settings


@with_settings()
def backup(settings: Settings, folder: Path, as_json: AsJson = False) -> None:
    """Copy the database, secrets and checkpoints into FOLDER, which is then a whole data directory."""
    secrets = settings.data_dir / "secrets"
    with DataDir(settings).inquiry(actor()) as inquiry:
        if not secrets.is_dir():
            raise BadSettings(f"There is no {secrets}, and a backup needs it. Give the server's --data-dir.")
        require_empty(folder)
        copy_evidence(inquiry.database, inquiry.checkpoints, folder, also=[api_keys, limits])
        shutil.copytree(secrets, folder / "secrets")
    if not inquiry.original:
        with changing(settings, create=False) as change:
            change.record("backup_taken", folder=str(folder.absolute()))
    if as_json:
        print_json({"backup": str(folder.absolute())})
    else:
        print(f"Backed up to {folder}. It holds the secrets, so keep it as private as the data directory.")
