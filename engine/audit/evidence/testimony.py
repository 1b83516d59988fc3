"""What witnesses say of the log (A12): how far they vouch for it, and whether it has another history.

A checkpoint under the log's own key that is not in its tree is *proof* of a fork or a rollback, and it is never
forgotten. A witness's unsigned refusal is only a *claim*. That counts until the witness cosigns again or is dropped,
so that a liar can do no lasting harm.
"""

import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import Connection

from tenure.engine.audit.errors import DamagedTree
from tenure.engine.audit.evidence.coverage import Gap, after_parting
from tenure.engine.audit.evidence.survey import Survey
from tenure.engine.audit.log import control
from tenure.engine.audit.records.actions import ForkFound
from tenure.engine.audit.records.witnesses import CLOCKS_MAY_DIFFER_SECONDS, Witness
from tenure.engine.audit.times.clock import iso, now_ms
from tenure.engine.audit.times.period import Period
from tenure.engine.audit.tree import forks
from tenure.engine.audit.tree.cosignatures import LastWord, read_last_words
from tenure.engine.audit.tree.growing import LEAF_MS
from tenure.engine.audit.tree.log_key import log_keys
from tenure.engine.audit.tree.log_tree import LogTree
from tenure.verify.checkpoints import Vouched
from tenure.verify.merkle import root_above
from tenure.verify.notes import SignedNote, VerifierKey

# These reasons go into tenants' notices.
_FORKED = "The log was forked or rolled back: a witness holds a signed history of this time that is not this one."
_DISPUTED = "A witness says that it has seen another history of the log for this time."

_LEAVES_WHILE_COPYING = 200  # a running server adds fewer while a question makes its scratch copy
_SPARE_LEAVES = 1000  # besides the clock's leaves, each start and stop of a server adds one

_WAY_OUT = "If that was a real restore, `tenure audit log-key --new` lets the log be witnessed again."


class Sighting(NamedTuple):
    """What a witness has just said of the log under one key. None of it is verified."""

    witness: Witness
    log: VerifierKey
    checkpoint: str | None
    size: int | None
    failure: str | None  # why it gave neither


# Takes the witnesses, and for each log key the checkpoint of its empty tree, if that can be signed. The present key
# comes last, and so do its sightings.
Ask = Callable[[Sequence[Witness], dict[VerifierKey, SignedNote | None]], list[Sighting]]


class Panel(NamedTuple):
    """The witnesses that an inquiry was given, and the means to ask them."""

    witnesses: Sequence[Witness] = ()
    is_pinned: bool = False  # a responder gave them, so no other's cosignature counts, and each question asks them
    ask: Ask | None = None

    def with_logged(self, found: Survey) -> list[Witness]:
        """Adds those of the log's last start, or if these are pinned, only the URLs that they lack."""
        logged = {each.key: each for each in logged_witnesses(found)}
        given = {each.key: each if each.url else logged.get(each.key, each) for each in self.witnesses}
        return list((given if self.is_pinned else logged | given).values())


def logged_witnesses(found: Survey) -> list[Witness]:
    witnesses = []
    for text in found.servers[-1].detail.witnesses if found.servers else ():
        with suppress(ValueError):  # the record was altered, and so its chain fails
            witnesses.append(Witness.parse(text))
    return witnesses


class Objection(NamedTuple):
    problem: str
    gap: Gap  # it has no end until an operator gives the log a new key


class Testimony:
    """Begin the connection's transaction after the sightings, so that the tree is no older than they are."""

    def __init__(
        self, connection: Connection, found: Survey, panel: Panel, sightings: Sequence[Sighting], *, is_scratch: bool
    ) -> None:
        self.objections: list[Objection] = []
        self.new_forks: list[ForkFound] = []  # those that the log has no record of yet
        self.failures: list[str] = []  # what keeps the log from verifying, though it takes no time from the evidence
        self.claims: list[tuple[int, VerifierKey, VerifierKey]] = []  # each size, with the log's and witness's keys
        self.caveats: list[str] = []
        self._connection = connection
        self._found = found
        self._panel = panel
        self._tree = LogTree(connection)
        self._log_keys = {str(key): key for key in log_keys(connection)} | {str(s.log): s.log for s in sightings}
        self._listed = {each.key for each in (*panel.witnesses, *logged_witnesses(found))}
        self._vouched: dict[VerifierKey, Vouched | None] = {each.key: None for each in panel.with_logged(found)}
        self._contested: set[tuple[str, str]] = set()  # each log key and witness's name that has an objection
        is_moving = is_scratch and any(not boot.end for boot in found.servers)
        self._may_lag = sys.maxsize if found.label else _LEAVES_WHILE_COPYING if is_moving else 0
        for entry in control.entries(connection, ForkFound):
            self._object_to_fork(entry.detail, entry.seq)
        try:
            self._weigh(sightings)
        except (
            DamagedTree,
            AttributeError,
            TypeError,
            ValueError,
            struct.error,
        ):  # an altered row can cause any of these
            self._vouched = dict.fromkeys(self._vouched)
            self.failures.append("The log's Merkle tree is damaged, so its cosignatures cannot be checked.")
        self.caveats = list(dict.fromkeys(self.caveats))
        self.caveats += [
            f"At {iso(act.time)}, {act.actor} signed that the log has a new key: {act.detail.reason!r}. Witnesses "
            "began afresh then, and do not vouch that its history before that is the one that they had seen."
            for act in found.new_log_keys
        ]

    @property
    def gaps(self) -> list[Gap]:
        return [each.gap for each in self.objections]

    def problems(self, period: Period) -> list[str]:
        return [each.problem for each in self.objections if each.gap.period.within(period)]

    def standing_problems(self) -> list[str]:
        """Leaves out those that an operator has answered with a new log key."""
        return [each.problem for each in self.objections if each.gap.period.until is None]

    def shown(self) -> dict[str, Any]:
        """It has nothing that a tenant may not see."""
        each = [self._shown(witness, vouched) for witness, vouched in self._vouched.items()]
        return {
            "through": max(filter(None, (one["through"] for one in each)), default=None),
            "pinned": self._panel.is_pinned,
            "witnesses": each,
            "new_log_keys": [iso(act.time) for act in self._found.new_log_keys],
        }

    def _shown(self, witness: VerifierKey, vouched: Vouched | None) -> dict[str, Any]:
        shown = {"name": witness.name, "verifier_key": str(witness)}
        if not vouched:
            return shown | dict.fromkeys(("origin", "size", "cosigned_at", "through"))
        cosigned_at, (origin, size, _) = 1000 * vouched.witnesses[witness], vouched.head
        through = min(cosigned_at, self._tree.leaf(size - 1).time)
        return shown | {"origin": origin, "size": size, "cosigned_at": iso(cosigned_at), "through": iso(through)}

    def _weigh(self, sightings: Sequence[Sighting]) -> None:
        for word in read_last_words(self._connection):
            self._weigh_last_word(word)
        for sighting in sightings:
            self._weigh_sighting(sighting, is_of_present_key=sighting.log == sightings[-1].log)
        for size, log, witness in self.claims:
            if (str(log), witness.name) not in self._contested:
                self._weigh_claim(size, log, witness)

    def _weigh_last_word(self, word: LastWord) -> None:
        log, witness = self._log_keys.get(word.log_key), _witness_key(word.witness)
        if not (log and witness) or (word.checkpoint and not self._weigh_checkpoint(word.checkpoint, log, witness)):
            self.failures.append("A stored cosignature was altered, so it counts for nothing.")
        elif word.claimed_size:
            self.claims.append((word.claimed_size, log, witness))

    def _weigh_sighting(self, sighting: Sighting, *, is_of_present_key: bool) -> None:
        witness, log, checkpoint, size, failure = sighting
        if checkpoint and forks.opened(checkpoint, log=log, witness=witness.key):
            self._weigh_checkpoint(checkpoint, log, witness.key)
        elif size is None and is_of_present_key:
            self._note_silence(witness, failure)
        if size and size > self._tree.size and not self._is_excused(size, witness.key):
            self.claims.append((size, log, witness.key))

    def _weigh_checkpoint(self, checkpoint: str, log: VerifierKey, witness: VerifierKey) -> bool:
        """Returns whether both the log and the witness have signed it."""
        if not (vouched := forks.opened(checkpoint, log=log, witness=witness)):
            return False
        if fork := forks.fork_shown_by(self._connection, checkpoint, log=log, witness=witness):
            if (fork.log_key, fork.witness) not in self._contested and not self._is_excused(fork.size, witness):
                self.new_forks.append(fork)
                self._object_to_fork(fork, recorded=sys.maxsize)
            self._object_if_it_went_on(fork, 1000 * vouched.witnesses.get(witness, 0))
        elif vouched.witnesses and vouched.head.size and (witness in self._vouched or not self._panel.is_pinned):
            self._require_last_leaf(vouched)
            known = self._vouched.get(witness) or vouched
            self._vouched[witness] = max(vouched, known, key=lambda each: each.head.size)
        return bool(vouched.witnesses)

    def _require_last_leaf(self, vouched: Vouched) -> None:
        """The root may come from stored hashes alone, and the leaf's time is about to be relied on."""
        _, size, root = vouched.head
        path = self._tree.inclusion(size - 1, size=size)
        if root_above(self._tree.leaf(size - 1).hash, path, index=size - 1, size=size) != root:
            raise DamagedTree(f"leaf {size - 1} is not the one that was cosigned")

    def _is_excused(self, size: int, witness: VerifierKey) -> bool:
        """A snapshot or a backup says that it is a copy, and its evidence ends where it does."""
        if is_excused := 0 < size - self._tree.size <= self._may_lag:
            self.caveats.append(
                f"This is a copy, so it is behind the witness {witness.name!r}, which has seen the log go on. "
                "Only the original can show that this copy is a part of that history."
            )
        return is_excused

    def _note_silence(self, witness: Witness, failure: str | None) -> None:
        sentence = (
            f"The witness {witness.name!r} has not said what it last saw, so a rollback would not be noticed. "
            f"{failure or 'It shows no checkpoint that this log has signed.'}"
        )
        was_named = self._panel.is_pinned and witness in self._panel.witnesses and witness.url
        (self.failures if was_named else self.caveats).append(sentence)

    def _weigh_claim(self, size: int, log: VerifierKey, witness: VerifierKey) -> None:
        self._contested.add((str(log), witness.name))
        claim = (
            f"The witness {witness.name!r} says that this log was forked or rolled back: that it has cosigned a tree "
            f"of {size} leaves which is not this one. It shows no signed proof"
        )
        age = now_ms() - self._tree.leaf(0).time if self._tree.size else now_ms()
        if size > max(self._tree.size, age // LEAF_MS) + _SPARE_LEAVES:
            self.caveats.append(f"{claim}, and the log is too young to have had so many, so that is disregarded.")
        elif witness not in self._listed:
            self.caveats.append(f"{claim}, and it is no longer one of the log's witnesses, so that is disregarded.")
        else:
            parted_after = forks.parting(
                self._connection, forks.common_size(self._connection, log=log, witness=witness)
            )
            period = after_parting(self._found, parted_after, until=self._retirement(str(log), sys.maxsize))
            problem = f"{claim}. If it is lying, start the server without it. {_WAY_OUT}"
            self.objections.append(Objection(problem, Gap(period, _DISPUTED)))

    def _object_to_fork(self, fork: ForkFound, recorded: int) -> None:
        self._contested.add((fork.log_key, fork.witness))
        what = f"and this log had only {fork.own_size}" if fork.size > fork.own_size else "which are not this log's"
        until = self._retirement(fork.log_key, recorded)
        problem = (
            f"The log was forked or rolled back. The witness {fork.witness!r} has shown a checkpoint under the log's "
            f"own key, of {fork.size} leaves, {what}. {'It has had a new key since.' if until else _WAY_OUT}"
        )
        self.objections.append(Objection(problem, Gap(after_parting(self._found, fork.parted_after, until), _FORKED)))

    def _object_if_it_went_on(self, fork: ForkFound, cosigned_at: int) -> None:
        """A new key says that the other history has ended. This rests on the witness's clock, so it is not recorded."""
        retired = self._retirement(fork.log_key, sys.maxsize)
        if retired and cosigned_at > retired + 1000 * CLOCKS_MAY_DIFFER_SECONDS:
            problem = (
                f"The log's other history went on after the new key of {iso(retired)}: the witness {fork.witness!r} "
                f"cosigned it at {iso(cosigned_at)}. Stop the server that has it, and then start a new key again."
            )
            until = next((act.time for act in self._found.new_log_keys if act.time >= cosigned_at), None)
            self.objections.append(Objection(problem, Gap(Period(retired, until), _FORKED)))

    def _retirement(self, log_key: str, otherwise_used: int) -> int | None:
        """When a signed act replaced that key. `otherwise_used` stands for a key that only a lost history had."""
        acts = self._found.new_log_keys
        uses = [boot.chain for boot in self._found.servers if boot.detail.log_key == log_key]
        last_use = max([*uses, *(act.seq for act in acts if act.detail.log_key == log_key)], default=otherwise_used)
        return next((act.time for act in acts if act.seq > last_use), None)


def unvouched(witnessed: dict[str, Any]) -> dict[str, Any]:
    """For a log that is damaged, and so is not the one to which the cosigned tree commits."""
    return witnessed | {"through": None, "witnesses": [each | {"through": None} for each in witnessed["witnesses"]]}


def _witness_key(text: str) -> VerifierKey | None:
    with suppress(ValueError):
        return Witness.parse(text).key
    return None
