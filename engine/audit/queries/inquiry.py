"""What every query does: it logs the question, brings the verdicts up to date, and states the evidence's limits."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from sqlalchemy import Connection

from tenure.engine.audit.archive.reader import Archive
from tenure.engine.audit.errors import BadKey
from tenure.engine.audit.evidence.caveats import caveats, unsigned_records
from tenure.engine.audit.evidence.checkpoints import Checkpoint, CheckpointFolder, read_checkpoints
from tenure.engine.audit.evidence.coverage import Coverage, life
from tenure.engine.audit.evidence.holders import NameHistory, history_of
from tenure.engine.audit.evidence.home import Home
from tenure.engine.audit.evidence.survey import Survey, survey
from tenure.engine.audit.evidence.testimony import Panel, Sighting, Testimony, unvouched
from tenure.engine.audit.log import control
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.faults import read_faults
from tenure.engine.audit.queries.archived import ArchivedEvents
from tenure.engine.audit.queries.responses import require_tenant
from tenure.engine.audit.queries.unentered import omissions
from tenure.engine.audit.records.actions import ForensicQuery
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.witnesses import Witness
from tenure.engine.audit.replay import results
from tenure.engine.audit.replay.alarms import new_alarms, trip_on_new_verdicts
from tenure.engine.audit.replay.catch_up import Rebuild, catch_up
from tenure.engine.audit.replay.integrity import CursorSigner, alterations
from tenure.engine.audit.replay.parallel import Source, Spread
from tenure.engine.audit.replay.verify import misnamed, verify
from tenure.engine.audit.times.clock import iso, now_ms
from tenure.engine.audit.times.period import Period
from tenure.engine.audit.tree.checking import tree_problems
from tenure.engine.audit.tree.forks import record_fork
from tenure.engine.audit.tree.log_key import empty_trees

Answer = dict[str, Any]
_PATIENCE_SECONDS = 5


class Evidence(NamedTuple):
    connection: Connection
    period: Period
    survey: Survey
    coverage: Coverage
    description: Answer
    archived: ArchivedEvents
    name: NameHistory  # of the tenant that the question names, if it names one

    def answer(self, *, clears: bool, **findings: object) -> Answer:
        """`clears` says that the answer found nothing wrong, so that a reader could take it for an all-clear."""
        coverage, known = self.coverage.less_damaged(self.survey, self.archived.problems), self.description["problems"]
        problems = list(dict.fromkeys([*known, *(p for listed in self.archived.problems.values() for p in listed)]))
        description = self.description | {"problems": problems} | coverage.shown(self.period)
        return {"complete": coverage.is_complete(self.period, clears=clears), **findings, "evidence": description}


class ReplayRound(NamedTuple):
    """How a chain's group stands after a round of a server's own replay."""

    verdicts: dict[str, int]
    is_doubted: bool  # a known fault may have been at work in it
    is_behind: bool  # some of its records wait for another chain


@dataclass(frozen=True)
class Inquiry:
    database: Database
    checkpoints: CheckpointFolder
    archive: Archive
    actor: str
    signer: CursorSigner
    digests: Digests | None = None
    may_be_live: bool = False  # a server may be writing to the database, so its next checkpoint is worth waiting for
    wake_server: Callable[[], None] = lambda: None  # tells a server in this process that the control chain has grown
    # The original's name, if `database` is a scratch copy of a database that cannot or must not be written.
    original: str | None = None
    caveats: Sequence[str] = ()
    spread: Spread | None = None
    home: Home | None = None  # None for a scratch copy
    panel: Panel = field(default_factory=Panel)

    @classmethod
    def of(cls, home: Home, actor: str, pinned_keys: Sequence[Path] = (), spread: Spread | None = None) -> Self:
        """Takes whichever secret keys can be read. Most questions need none of them."""
        checkpoints, digests, key = replace(home.checkpoints, pinned_keys=pinned_keys), None, None
        with suppress(BadKey):
            digests = home.keys.digests()
        with suppress(BadKey):
            key = home.keys.signer.key()
        signer = CursorSigner(key, checkpoints.public_keys)
        archive = replace(home.archive, public_keys=checkpoints.public_keys)
        return cls(home.database, checkpoints, archive, actor, signer, digests, spread=spread, home=home)

    def change(self) -> AbstractContextManager[control.Change]:
        return self.home.change(self.actor) if self.home else control.change(self.database, self.actor)

    @property
    def source(self) -> Source:
        return Source(self.database, self.archive, self.spread, bool(self.checkpoints.pinned_keys))

    @contextmanager
    def about(self, question: str, period: Period, /, *, rebuild: bool = False, **terms: object) -> Iterator[Evidence]:
        """If the `terms` name a `tenant`, the evidence is narrowed to the identity that has that name now."""
        as_of, found = now_ms(), survey(self.database, self.checkpoints, self.archive)
        sightings = self.ask_witnesses(
            found, [each for each in self.panel.witnesses if each.url and self.panel.is_pinned]
        )
        if (live := self.put_on_record(found, question, **period.shown(), **terms)) or rebuild:
            found = survey(self.database, self.checkpoints, self.archive, read_archive=rebuild)
        self.update_verdicts(found, Rebuild.ALWAYS if rebuild else Rebuild.IF_UNSIGNED)
        with self.database.read() as connection:
            # An act may have been committed since the survey, and the archive must fit this view of the database.
            found.catalog, folder = self.archive.open(connection)
            found.faults = read_faults(connection)  # one may have been logged since the survey
            name = NameHistory()
            if isinstance(tenant := terms.get("tenant"), str):
                require_tenant(connection, tenant)
                name = history_of(connection, self.digests, tenant)
                # An open start means the tenant's own, unless the question may well be about a known earlier holder.
                if period.since is None and not name.had_earlier_holder:
                    period = period.within(Period(name.since)) or period
            damage = damage_of(connection, found)
            problems = [p for chain, listed in damage.items() if life(found, chain).within(period) for p in listed]
            testimony = self.testimony(connection, found, sightings)
            problems += testimony.problems(period) + testimony.failures
            description = self._describe(found, period, live, testimony) | {"as_of": iso(as_of), "problems": problems}
            coverage = Coverage.of(found, live=live).less_damaged(found, damage).less(testimony.gaps).for_holder(name)
            archived = ArchivedEvents(found.catalog, folder)
            yield Evidence(connection, period, found, coverage, description, archived, name)

    def update_verdicts(self, found: Survey | None = None, rebuild: Rebuild = Rebuild.IF_STALE) -> Survey:
        found = found or survey(self.database, self.checkpoints)
        for chain, standing in sorted(found.chains.items()):
            if standing.lead is None:
                group, waits = catch_up(self.source, chain, found.doubts, self.signer, rebuild=rebuild)
                for member in map(found.standing, group.ends):
                    member.lead, member.waits = group.lead, waits
        return found

    def replay_round(self, chain: int) -> ReplayRound:
        """Brings the verdicts of one chain's group up to date, without a survey."""
        group, waits = catch_up(self.source, chain, None, self.signer)
        with self.database.read() as connection:
            verdicts = cursor.verdicts if (cursor := results.read_cursor(connection, group.lead)) else {}
            is_doubted = any(group.lead in fault.boots for fault in read_faults(connection))
            return ReplayRound(verdicts, is_doubted, bool(waits))

    def sound_alarm(self) -> None:
        """Trips the kill switch if there is a bad verdict that has not done so yet."""
        with self.database.read() as connection:
            alarmed = new_alarms(connection)
        if alarmed:
            with self.change() as change:
                trip_on_new_verdicts(change)

    def confirmed(self, evidence: Evidence) -> Evidence:
        """Verifies the whole log and every checkpoint again, and removes whatever fails from the coverage."""
        problems = verify(self.source, survey(self.database, self.checkpoints, self.archive, thorough=True))[1]
        witnessed = evidence.description["witnessed"]
        if witnessed["through"] and (problems or any(tree_problems(evidence.connection))):
            evidence = evidence._replace(description=evidence.description | {"witnessed": unvouched(witnessed)})
        return evidence._replace(coverage=evidence.coverage.less_damaged(evidence.survey, problems))

    def verify(self) -> Answer:
        """Verifies the log as it was found: no stored verdict is changed, and the question is logged last."""
        found = survey(self.database, self.checkpoints, self.archive, thorough=True)
        records, damage = verify(self.source, found)
        sightings = self.ask_witnesses(found, self.panel.with_logged(found))
        with self.database.read() as connection:
            unsigned = list(unsigned_records(connection, found))
            testimony = self.testimony(connection, found, sightings)
            # No verdict rests on the tree, so its damage takes nothing from what answers cover.
            of_tree = list(tree_problems(connection)) or ([] if damage else list(omissions(connection)))
        live = not (damage or of_tree) and self.put_on_record(found, "verify")  # a damaged log is left exactly as it is
        description = self._describe(found, Period(), live, testimony)
        description["caveats"] += unsigned
        if damage or of_tree:
            description["witnessed"] = unvouched(description["witnessed"])
        description |= Coverage.of(found, live=live).less_damaged(found, damage).less(testimony.gaps).shown(Period())
        problems = [problem for listed in damage.values() for problem in listed]
        problems += of_tree + testimony.standing_problems() + testimony.failures
        return {"ok": not problems, "records": records, "problems": problems, "evidence": description}

    def ask_witnesses(self, found: Survey, witnesses: Sequence[Witness]) -> list[Sighting]:
        """Records any fork that they prove (A11), unless the control chain is damaged."""
        with self.database.read() as connection:
            logs = empty_trees(connection, self.digests) if witnesses else {}
        sightings = self.panel.ask(witnesses, logs) if self.panel.ask and logs else []
        if sightings and self.home and not (found.problems or found.standing(CONTROL_CHAIN).problems):
            with self.database.read() as connection:
                forks = self.testimony(connection, found, sightings).new_forks
            for fork in forks:
                with self.change() as change:
                    record_fork(change, fork)
        return sightings

    def testimony(self, connection: Connection, found: Survey, sightings: Sequence[Sighting]) -> Testimony:
        return Testimony(connection, found, self.panel, sightings, is_scratch=bool(self.original))

    def put_on_record(self, found: Survey, question: str, /, **terms: object) -> bool:
        """Logs the question. Returns True if there are running servers, and all of them have signed that record.

        Nothing is added to a damaged control chain, since that would cover up how it was damaged.
        """
        if found.problems or found.standing(CONTROL_CHAIN).problems:
            return False
        with control.change(self.database, self.actor) as change:
            seq = change.record(ForensicQuery.of({"question": question, **terms}))
        if not (self.may_be_live and any(not boot.end for boot in found.servers)):
            return False
        self.wake_server()
        return _await_checkpoints(self.checkpoints, found, seq)

    def _describe(self, found: Survey, period: Period, live: bool, testimony: Testimony) -> Answer:
        open_boots = [boot.chain for boot in found.boots if not boot.end and period.overlaps(boot.opened, None)]
        return {
            "database": self.original or str(self.database),
            "log": found.log,
            **period.shown(),
            "last_checkpoint": max((iso(checkpoint.time) for checkpoint in found.checkpoints), default=None),
            "signing_keys": sorted({checkpoint.key_id for checkpoint in found.checkpoints}),
            "open_boots": open_boots,
            "closed": live or not open_boots,
            "restores": [restore.shown() for restore in found.restores],
            "witnessed": testimony.shown(),
            "caveats": [*self.caveats, *caveats(found, self.checkpoints, period, live=live), *testimony.caveats],
        }


def _await_checkpoints(folder: CheckpointFolder, found: Survey, control_seq: int) -> bool:
    """Returns whether every server with an open chain signed record `control_seq` of the control chain in time.

    A server signs whenever the control chain grows. So a checkpoint that covers the record of a question was made after
    the question was asked, and the evidence then reaches that moment without trusting any clock or lock.
    """
    silent = {boot.chain for boot in found.servers if not boot.end}
    if not all(found.chains[chain].checkpoint for chain in silent):
        return False  # some server's checkpoints are not in this folder, so waiting would be useless
    deadline, keys = time.monotonic() + _PATIENCE_SECONDS, folder.public_keys

    def has_signed(chain: int) -> bool:
        files = folder.files(found.log, chain)
        lines = (line for file in files for line in read_checkpoints(file, keys(), last_only=True))
        return any(isinstance(line, Checkpoint) and line.control_seq >= control_seq for line in lines)

    while (silent := {chain for chain in silent if not has_signed(chain)}) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not silent


def damage_of(connection: Connection, found: Survey) -> dict[int, list[str]]:
    """The problems of each chain that has any. Problems of the log as a whole are listed under the control chain."""
    cursors = results.read_cursors(connection)
    damage = {CONTROL_CHAIN: [*found.problems, *misnamed(connection, found.catalog.erased, thorough=False)]}
    for chain, standing in sorted(found.chains.items()):
        problems = damage.setdefault(chain, [])
        if chain == standing.lead:
            cursor = cursors.get(chain)
            problems += (cursor.problems if cursor else []) + standing.waits
            if cursor and cursor.tally and cursor.tally.unjudged:
                problems.append(
                    f"Chain {chain}: {cursor.tally.unjudged} responses read slots that the log cannot trace."
                )
            problems += [problem for problem in alterations(connection, cursor) if problem not in problems]
        problems += standing.problems
    return {chain: problems for chain, problems in damage.items() if problems}
