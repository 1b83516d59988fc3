"""Opens every leaf for one tenant. Each must keep all of the entries that the leaf before it had."""

from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from .breaches import Breached, Opening, Removal, check_breach
from .checkpoints import Policy
from .documents import shown_time
from .entries import AdapterEntry, Entry, Subtree
from .errors import Refused
from .excerpts import ALL_TIME, Proven, proven
from .findings import adapter_finding, standings
from .memory import Memory, head_of
from .notes import VerifierKey
from .remote import Unanswered, WatchedServer
from .reports import Report

_LEAVES_AT_ONCE = 256
_NO_TIME = range(0)


class LeafOpener:
    def __init__(self, server: WatchedServer, log: VerifierKey, checkpoint: str, memory: Memory) -> None:
        self._server = server
        self._log = log
        self._checkpoint = checkpoint
        self._head = head_of(checkpoint)
        self._memory = memory

    def catch_up(self, folder: Path, report: Report) -> None:
        memory, size = self._memory, self._head.size
        try:
            while memory.opened < size:
                self._open_more()
                memory.save(folder)
            if memory.reported_leaf is None or memory.reported_leaf < size - 1:
                report.findings += self._new_findings()
        except (Refused, Unanswered) as error:
            self._try_to_convict(error)
            raise
        report.checked.append(f"All {size} leaves have been opened, and none drops any of {memory.reported} entries.")
        if memory.since:
            report.not_checked.append(f"The time before {shown_time(memory.since)}, when no leaf lists the tenant.")

    def _open_more(self) -> None:
        """Each batch begins with the last leaf of the one before, which ties the two together."""
        memory, start = self._memory, max(0, self._memory.opened - 1)
        leaves = range(start, min(start + _LEAVES_AT_ONCE, self._head.size))
        opening, found = self._open(leaves, _NO_TIME)
        listed = next(opened.index for opened in opening.excerpt.leaves if opened.listing)
        memory.first_listed = listed if memory.first_listed is None else min(listed, memory.first_listed)
        memory.since = max(memory.since, found.since)
        memory.opened = leaves.stop
        if not memory.opening or memory.opening.excerpt.leaves[-1].index in leaves:
            memory.opening = opening

    def _open(self, leaves: range, period: range) -> tuple[Opening, Proven]:
        head, memory = self._head, self._memory
        answer = self._server.entries(leaves, size=head.size, period=period)
        opening, due = Opening(self._checkpoint, answer.tenant, answer.excerpt), sorted({*leaves, head.size - 1})
        found = proven(answer.excerpt, head, tenant=answer.tenant, period=period, leaves=due)
        if memory.opening and not opening.is_of_same_tenant(memory.opening):
            raise Refused(
                f"These are not the entries of {memory.opening.tenant!r} that were followed so far. Either the key is "
                "another tenant's, which needs a --state of its own, or the log has replaced them."
            )
        for opened in answer.excerpt.leaves:
            if not opened.listing and memory.first_listed is not None and opened.index >= memory.first_listed:
                raise Refused(f"The server hides what leaf {opened.index} has for this tenant.")
        return opening, found

    def _new_findings(self) -> list[str]:
        """A new entry may be about an old response, so this first asks how far back the new ones reach."""
        memory, last = self._memory, self._head.size - 1
        leaf = last if memory.reported_leaf is None else memory.reported_leaf
        opening, found = self._open(range(leaf, leaf + 1), _NO_TIME)
        subtrees = [piece for piece in _after(opening, memory.reported) if isinstance(piece, Subtree)]
        findings = []
        if subtrees:
            period = range(min(each.earliest for each in subtrees), max(each.latest for each in subtrees) + 1)
            findings = list(dict.fromkeys(self._findings_in(period, leaf)))
        memory.reported = found.roots[-1].size
        memory.reported_leaf = last
        return findings

    def _findings_in(self, period: range, leaf: int) -> Iterator[str]:
        try:
            new = _after(self._open(range(leaf, leaf + 1), period)[0], self._memory.reported)
        except Unanswered as error:
            if error.status != HTTPStatus.BAD_REQUEST or len(period) <= 1:
                raise
            for half in period[: len(period) // 2], period[len(period) // 2 :]:  # it has too many for one answer
                yield from self._findings_in(half, leaf)
            return
        for standing in standings(piece for piece in new if isinstance(piece, Entry)).values():
            yield from standing.findings
        yield from (adapter_finding(piece.adapter) for piece in new if isinstance(piece, AdapterEntry))

    def _try_to_convict(self, error: Exception) -> None:
        """A server that has removed an entry cannot open its older leaves to fit. But its last one may convict it."""
        size, earlier, report = self._head.size, self._memory.opening, None
        if not earlier:
            return
        with suppress(Refused, Unanswered):
            answer = self._server.entries(range(size - 1, size), size=size, period=ALL_TIME)
            removal = Removal(earlier=earlier, later=Opening(self._checkpoint, answer.tenant, answer.excerpt))
            report = check_breach(removal, Policy(self._log))
        if report:
            raise Breached(report.findings[0], removal) from error


def _after(opening: Opening, count: int) -> list[Entry | AdapterEntry | Subtree]:
    """The pieces that stand for any entry after the first `count`."""
    pieces = []
    for piece in opening.excerpt.pieces:
        count -= piece.size if isinstance(piece, Subtree) else 1
        if count < 0:
            pieces.append(piece)
    return pieces
