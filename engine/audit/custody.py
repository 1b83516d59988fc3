"""Keeping the evidence. A `Home` is where a log's evidence lives, and a `Keeper` removes from it by signed acts."""

from tenure.engine.audit.archive.catalog import Segment
from tenure.engine.audit.evidence.checkpoints import CheckpointFolder, CheckpointWriter
from tenure.engine.audit.evidence.home import Home
from tenure.engine.audit.evidence.locations import logged_checkpoints
from tenure.engine.audit.evidence.losses import LostPart, database_is_lost, prepare_to_serve, require_nothing_lost
from tenure.engine.audit.evidence.restrictions import Restriction, Revision
from tenure.engine.audit.evidence.secret_keys import Signer, create_data_dir, load_public_keys
from tenure.engine.audit.log.place import record_place
from tenure.engine.audit.replay.results import scratch
from tenure.engine.audit.retention.archiving import archive
from tenure.engine.audit.retention.expiry import expire
from tenure.engine.audit.retention.keeper import Keeper, keeping
from tenure.engine.audit.retention.renaming import use_pseudonym
from tenure.engine.audit.retention.replacing import accept_losses, rotate_key, start_new_log_key
from tenure.engine.audit.retention.restoring import Restoring
from tenure.engine.audit.retention.snapshot import MARKER, back_up, move_log, take_snapshot
from tenure.engine.audit.retention.space import give_back, in_turn
