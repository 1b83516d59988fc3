"""What `watch` keeps when a log breaks its promise, and the check that anyone can make of it offline."""

from typing import Literal

import msgspec

from .checkpoints import Policy, TreeHead
from .entries import Frontier, Hash, Subtree
from .errors import Refused
from .excerpts import ALL_TIME, Excerpt, Proven, proven
from .files import saved_text
from .merkle import is_consistent
from .reports import Report


class Opening(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An answer of /v1/log/entries, with the checkpoint for which it was asked."""

    checkpoint: str
    tenant: str
    excerpt: Excerpt

    def proven(self, head: TreeHead, period: range) -> Proven:
        leaves = sorted({opened.index for opened in self.excerpt.leaves})
        return proven(self.excerpt, head, tenant=self.tenant, period=period, leaves=leaves)

    def is_of_same_tenant(self, other: "Opening") -> bool:
        mine, theirs = ((each.tenant, each.excerpt.number, each.excerpt.name_salt) for each in (self, other))
        return mine == theirs


class Breach(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: Literal[1] = 1


class Fork(Breach, tag="fork", frozen=True, kw_only=True):
    """The larger tree, when it had the smaller one's size, had another root."""

    smaller: str
    larger: str
    other_root: Hash
    hashes: list[Hash]  # the consistency proof from `other_root` to the larger tree


class Removal(Breach, tag="removal", frozen=True, kw_only=True):
    """The entries that a tenant had earlier are not the first of those that it had later."""

    earlier: Opening  # it lists no entry
    later: Opening  # it lists them all


class Unreconciled(Breach, tag="unreconciled", frozen=True, kw_only=True):
    """The server could not show that two checkpoints are of one tree, as happens after a rollback."""

    kept: str
    shown: str


class Breached(Refused):
    def __init__(self, message: str, breach: Breach) -> None:
        super().__init__(message)
        self.breach = breach


def read_breach(saved: bytes) -> Fork | Removal | Unreconciled:
    try:
        return msgspec.json.decode(saved_text(saved), type=Fork | Removal | Unreconciled)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Refused(f"This is not a file that `watch` has kept: {error}.") from error


def check_breach(breach: Fork | Removal | Unreconciled, policy: Policy) -> Report:
    """The log's own signature is what convicts it. Witnesses are required of only one of the two checkpoints."""
    match breach:
        case Fork():
            notes = breach.smaller, breach.larger
        case Removal():
            notes = breach.earlier.checkpoint, breach.later.checkpoint
        case Unreconciled():
            notes = breach.kept, breach.shown
    first, second = (Policy(policy.log).open(note).head for note in notes)
    try:
        vouched = policy.open(notes[0])
    except Refused:
        vouched = policy.open(notes[1])
    report = Report(checked=[f"The log {first.origin} signed checkpoints of the sizes {first.size} and {second.size}."])
    report.proven = {"breach": None, "witnesses": sorted(key.name for key in vouched.witnesses)}

    match breach:
        case Fork():
            _require_fork(breach, smaller=first, larger=second)
            report.proven["breach"] = "fork"
            report.findings.append(f"The log has forked: it signed two histories of its first {first.size} leaves.")
        case Removal():
            had = _require_removal(breach, earlier=first, later=second)
            report.proven["breach"] = "removal"
            report.findings.append(f"The log has removed or changed one of this tenant's first {had.size} entries.")
        case Unreconciled():
            report.not_checked.append(
                "That the two are of different trees, or that the log was rolled back. The signatures alone do not "
                "show it. An honest server can prove them consistent, so ask it at /v1/log/consistency."
            )
    return report


def _require_fork(fork: Fork, *, smaller: TreeHead, larger: TreeHead) -> None:
    sizes = {"old_size": smaller.size, "size": larger.size}
    is_start = is_consistent(fork.hashes, old_root=fork.other_root, root=larger.root, **sizes)
    if not is_start or fork.other_root == smaller.root:
        raise Refused("This does not prove a fork.")


def _require_removal(removal: Removal, *, earlier: TreeHead, later: TreeHead) -> Subtree:
    had, frontier = removal.earlier.proven(earlier, range(0)).roots[-1], Frontier()
    removal.later.proven(later, ALL_TIME)
    for piece in removal.later.excerpt.pieces[: had.size]:
        frontier.append(piece if isinstance(piece, Subtree) else piece.subtree)
    if frontier.root == had or earlier.size > later.size or not removal.earlier.is_of_same_tenant(removal.later):
        raise Refused("This does not prove that an entry was removed.")
    return had
