"""Proving the log to those who do not trust its operator (A12): growing its Merkle tree, and opening that."""

from tenure.engine.audit.queries.responses import response_named
from tenure.engine.audit.queries.unentered import unproven
from tenure.engine.audit.receipts.entering import Registrar
from tenure.engine.audit.receipts.proofs import END_OF_TIME, MOST_RESPONSES, receipt_proof
from tenure.engine.audit.tree.excerpting import excerpt
from tenure.engine.audit.tree.growing import LEAF_MS, add_leaf
from tenure.engine.audit.tree.log_key import log_key, signed_head
from tenure.engine.audit.tree.log_tree import LogTree
from tenure.engine.audit.tree.note_keys import NoteKey
from tenure.engine.audit.tree.publishing import published_head
