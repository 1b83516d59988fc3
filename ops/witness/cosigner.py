"""Decides whether a checkpoint is cosigned, with the checks of c2sp.org/tlog-witness in their order."""

import logging
import re
import threading
import time
from collections.abc import Sequence
from http import HTTPStatus

from tenure.engine.audit.proving import NoteKey
from tenure.ops.witness.folder import WitnessFolder, origin_hash
from tenure.verify.checkpoints import NUMBER, TreeHead
from tenure.verify.errors import Refused
from tenure.verify.merkle import EMPTY_ROOT, HASH_BYTES, is_consistent
from tenure.verify.notes import SignedNote, VerifierKey, decoded

log = logging.getLogger(__name__)

_REQUEST = re.compile(rf"old ({NUMBER})\n((?:.+\n){{0,63}})\n((?s:.*))")


class NotCosigned(Exception):
    def __init__(self, status: HTTPStatus, answer: str) -> None:
        super().__init__(answer)
        self.status = status


class Cosigner:
    """The caller must hold the folder's lock."""

    def __init__(self, folder: WitnessFolder, key: NoteKey, logs: Sequence[VerifierKey]) -> None:
        self.checkpoints = folder.checkpoints()
        self._folder = folder
        self._key = key
        self._logs = logs
        self._turn = threading.Lock()

    def add_checkpoint(self, body: bytes) -> str:
        """Returns the cosignature's line, once the checkpoint is on the disk."""
        old_size, proof, note, head = _parsed(body)
        note = self._verified(note, head.origin)
        with self._turn:
            if old_size > head.size:
                self._keep_if_suspect(note, head)
                raise NotCosigned(HTTPStatus.BAD_REQUEST, "The old size is larger than the checkpoint's.")
            last = self._last(head.origin)
            if old_size != last.size:
                self._keep_if_suspect(note, head)
                raise NotCosigned(HTTPStatus.CONFLICT, str(last.size))
            if not is_consistent(proof, old_size=last.size, old_root=last.root, size=head.size, root=head.root):
                self._keep_if_suspect(note, head, otherwise="inconsistent")
                raise NotCosigned(HTTPStatus.UNPROCESSABLE_ENTITY, "The tree is not shown to extend the last one.")
            cosignature = self._key.sign(note.text, int(time.time()))
            checkpoints = self.checkpoints | {origin_hash(head.origin): f"{note}{cosignature}"}
            self._folder.store(checkpoints)
            self.checkpoints = checkpoints
        return str(cosignature)

    def _verified(self, note: SignedNote, origin: str) -> SignedNote:
        """Drops the signatures of unknown keys."""
        if not (keys := [key for key in self._logs if key.name == origin]):
            raise NotCosigned(HTTPStatus.NOT_FOUND, "This witness does not know that log.")
        try:
            signers = {(key.name, key.id) for key in keys if note.signed_at(key) is not None}
        except Refused as error:
            raise NotCosigned(HTTPStatus.FORBIDDEN, str(error)) from error
        if not signers:
            raise NotCosigned(HTTPStatus.FORBIDDEN, "The checkpoint is not signed by the log's key.")
        kept = {each.key_id: each for each in note.signatures if (each.name, each.key_id) in signers}
        return SignedNote(note.text, tuple(kept.values()))

    def _last(self, origin: str) -> TreeHead:
        checkpoint = self.checkpoints.get(origin_hash(origin))
        return TreeHead.parse(SignedNote.parse(checkpoint).text) if checkpoint else TreeHead(origin, 0, EMPTY_ROOT)

    def _keep_if_suspect(self, note: SignedNote, head: TreeHead, otherwise: str | None = None) -> None:
        """Only a second root for one size proves a fork. The other kinds may be an old checkpoint, sent by anyone."""
        last = self._last(head.origin)
        kind = "forked" if head.size == last.size else "behind" if head.size < last.size else otherwise
        if kind and head.size and last.size and head != last:
            log.warning("Refused a checkpoint of %s at size %d: it is %s.", head.origin, head.size, kind)
            self._folder.keep_refused(kind, note, self.checkpoints[origin_hash(head.origin)])


def _parsed(body: bytes) -> tuple[int, list[bytes], SignedNote, TreeHead]:
    try:
        if not (match := _REQUEST.fullmatch(body.decode())):
            raise Refused("The body should be `old SIZE`, at most 63 hashes, an empty line, and a checkpoint.")
        proof = [decoded(line) for line in match[2].split("\n")[:-1]]
        if any(len(each) != HASH_BYTES for each in proof):
            raise Refused("A line of the proof is not a hash.")
        note = SignedNote.parse(match[3])
        return int(match[1]), proof, note, TreeHead.parse(note.text)
    except (Refused, UnicodeDecodeError) as error:
        raise NotCosigned(HTTPStatus.BAD_REQUEST, str(error)) from error
