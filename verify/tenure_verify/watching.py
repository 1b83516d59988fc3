"""Follows a log. Each checkpoint must be of the same tree as the last one, and as those that the witnesses have."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from .breaches import Breached, Fork, Unreconciled, check_breach
from .checkpoints import Policy
from .errors import Refused
from .memory import Memory, head_of
from .merkle import claimed_root, is_consistent
from .notes import VerifierKey
from .opening import LeafOpener
from .remote import Unanswered, WatchedServer, witnessed_checkpoint
from .reports import Report

_STALE_SECONDS = 3600


@dataclass(frozen=True)
class Watcher:
    server: WatchedServer
    policy: Policy
    witness_urls: Mapping[VerifierKey, str]
    folder: Path
    memory: Memory

    def look(self, report: Report) -> None:
        """Raises Refused if the log is at fault, and Unanswered if it is too early to say. Then save the memory."""
        elsewhere = self._ask_witnesses(report)  # they come first, so that none can be ahead of an honest server
        shown = self.server.checkpoint()
        try:
            Policy(self.policy.log).open(shown)
        except Refused as error:  # anyone on the way could have sent it
            raise Unanswered(str(error)) from error

        known = [("the one that was kept", kept) for kept in self.memory.checkpoints[-1:]]
        for source, kept in [*known, *elsewhere]:
            if self._is_reconciled(kept=kept, shown=shown):
                report.checked.append(f"The checkpoint is of the same tree as {source}, of size {head_of(kept).size}.")
            else:
                report.not_checked.append(f"Whether it is of the same tree as {source}, which is a leaf ahead.")
                break
        else:
            self.memory.keep(shown)
            if self.server.api_key and head_of(shown).size:
                LeafOpener(self.server, self.policy.log, shown, self.memory).catch_up(self.folder, report)
            else:
                report.not_checked.append("Whether a tenant's entries were removed, or have findings. Give --api-key.")
        if not known:
            report.not_checked.append("What the log showed before this first look.")
        try:
            vouched = self.policy.open(shown)
        except Refused as error:
            raise Unanswered(str(error)) from error
        report.proven = report.note_checkpoint(vouched)
        if vouched.seconds and time.time() - vouched.seconds > _STALE_SECONDS:
            raise Unanswered("The checkpoint was witnessed over an hour ago, so whatever came after it is hidden.")

    def _ask_witnesses(self, report: Report) -> list[tuple[str, str]]:
        held = []
        for key, url in self.witness_urls.items():
            try:
                checkpoint = witnessed_checkpoint(url, origin=self.policy.log.name)
                Policy(self.policy.log).open(checkpoint)
                held.append((f"the one that {key.name} has", checkpoint))
            except (Unanswered, Refused) as error:
                report.not_checked.append(f"What the witness {key.name} has. {error}")
        return held

    def _is_reconciled(self, *, kept: str, shown: str) -> bool:
        """Returns False if the server is just one leaf behind. If that leaf is lost, its next one will be a fork."""
        smaller, larger = sorted(map(head_of, (kept, shown)), key=lambda head: head.size)
        behind = head_of(kept).size - head_of(shown).size
        try:
            hashes = self.server.consistency(old_size=smaller.size, size=larger.size)
            if is_consistent(hashes, old_size=smaller.size, old_root=smaller.root, size=larger.size, root=larger.root):
                return True
        except Unanswered as error:
            if error.status != HTTPStatus.BAD_REQUEST or behind <= 0:
                raise
            if behind == 1 and not self._fork(shown, kept):
                return False
        if fork := self._fork(shown, kept):
            raise Breached(check_breach(fork, Policy(self.policy.log)).findings[0], fork)
        what = "been rolled back" if behind > 0 else "forked"
        sizes = f"its checkpoints of the sizes {head_of(kept).size} and {head_of(shown).size}"
        message = f"The log has {what}: the server cannot show that {sizes} are of one tree."
        raise Breached(message, Unreconciled(kept=kept, shown=shown))

    def _fork(self, shown: str, kept: str) -> Fork | None:
        """Looks for a root that the shown tree had, where the log has also signed another."""
        head = head_of(shown)
        earlier = [each for each in (*self.memory.checkpoints, kept) if 0 < head_of(each).size <= head.size]
        for smaller in sorted(earlier, key=lambda each: -head_of(each).size)[:3]:
            size = head_of(smaller).size
            with suppress(Unanswered, Refused):
                hashes = self.server.consistency(old_size=size, size=head.size)
                if size == head.size:
                    roots = [head.root]
                elif size & (size - 1):
                    roots = [claimed_root(hashes, old_size=size, size=head.size)]
                else:  # a proof omits the root of a full tree, but the proof from the next size has it
                    roots = self.server.consistency(old_size=size + 1, size=head.size)
                for root in roots:
                    with suppress(Refused):
                        fork = Fork(smaller=smaller, larger=shown, other_root=root, hashes=hashes)
                        check_breach(fork, Policy(self.policy.log))
                        return fork
        return None
