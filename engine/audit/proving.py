"""Proving the log to those who do not trust its operator (A12): growing its Merkle tree, and opening that."""

from tenure.engine.audit.evidence.secret_keys import Sign
from tenure.engine.audit.evidence.testimony import Panel, Sighting
from tenure.engine.audit.queries.responses import response_named
from tenure.engine.audit.queries.unentered import unproven
from tenure.engine.audit.receipts.entering import Registrar
from tenure.engine.audit.receipts.notices import notice_signer
from tenure.engine.audit.receipts.proofs import END_OF_TIME, MOST_RESPONSES, receipt_proof
from tenure.engine.audit.tree.cosignatures import cosigning, keep_claim, keep_cosignature, read_last_words
from tenure.engine.audit.tree.excerpting import excerpt
from tenure.engine.audit.tree.forks import fork_shown_by, read_forks, record_fork
from tenure.engine.audit.tree.growing import LEAF_MS, add_leaf
from tenure.engine.audit.tree.log_key import current_log_key, log_keys, signed_head
from tenure.engine.audit.tree.log_tree import LogTree
from tenure.engine.audit.tree.note_keys import NoteKey
from tenure.engine.audit.tree.publishing import publish, published_head, stop_waiting_for_witnesses
