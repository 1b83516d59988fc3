"""Every question is asked the same way: on the record, on current verdicts, and with the evidence's limits stated."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection

from tenure.engine.audit import control
from tenure.engine.audit.chain import CONTROL_CHAIN
from tenure.engine.audit.clock import iso, now_ms
from tenure.engine.audit.database import Database
from tenure.engine.audit.digests import Digests
from tenure.engine.audit.evidence.checkpoints import CheckpointFolder
from tenure.engine.audit.evidence.survey import Survey, survey
from tenure.engine.audit.evidence.verify import verify
from tenure.engine.audit.questions.period import Period
from tenure.engine.audit.replay import results
from tenure.engine.audit.replay.catch_up import catch_up
from tenure.engine.audit.store import read_head

Answer = dict[str, Any]


class Evidence(NamedTuple):
    connection: Connection
    period: Period
    survey: Survey
    description: Answer

    @property
    def intact(self) -> bool:
        return not self.description["problems"]

    def answer(self, *, unknown: bool = False, **findings: object) -> Answer:
        """`unknown` says that one of the verdicts that the answer rests on is."""
        return {"complete": self.intact and not unknown, **findings, "evidence": self.description}


@dataclass(frozen=True)
class Inquiry:
    database: Database
    checkpoints: CheckpointFolder
    actor: str
    digests: Digests | None = None
    live: bool = False  # a server is known to be writing to the database
    original: str | None = None  # set if `database` is a scratch copy of one that cannot or must not be written
    caveats: Sequence[str] = ()

    @contextmanager
    def about(self, question: str, period: Period, /, *, rebuild: bool = False, **terms: object) -> Iterator[Evidence]:
        as_of = now_ms()
        found = self.update_verdicts(rebuild=rebuild)
        self.put_on_record(found, question, **period.shown(), **terms)
        with self.database.read() as connection:
            cursors, problems = results.read_cursors(connection), list(found.problems)
            for chain, standing in sorted(found.chains.items()):
                boot = standing.registration
                if not boot or period.overlaps(boot.opened, boot.closed):
                    cursor = cursors.pop(chain if standing.lead is None else standing.lead, None)
                    problems += (cursor.problems + standing.waits if cursor else []) + standing.problems
                    problems += results.alterations(connection, cursor)
            description = self._describe(found, period) | {"as_of": iso(as_of), "problems": problems}
            yield Evidence(connection, period, found, description)

    def update_verdicts(self, *, rebuild: bool = False) -> Survey:
        found = survey(self.database, self.checkpoints)
        for chain, standing in sorted(found.chains.items()):
            if standing.lead is None:
                circle, waits = catch_up(self.database, chain, found.doubts, rebuild=rebuild)
                for member in map(found.standing, circle.ends):
                    member.lead, member.waits = circle.lead, waits
        return found

    def confirms(self) -> bool:
        """Whether the whole log, read again, gives the stored verdicts. An all-clear needs this."""
        return not verify(self.database, survey(self.database, self.checkpoints, thorough=True))[1]

    def verify(self) -> Answer:
        """It changes no stored verdict, and goes on the record last, so that it judges the log as it found it."""
        found = survey(self.database, self.checkpoints, thorough=True)
        records, problems = verify(self.database, found)
        description = self._describe(found, Period())
        description["caveats"] += self._unsigned(found)
        if not problems:  # a damaged log is left exactly as it is
            self.put_on_record(found, "verify")
        return {"ok": not problems, "records": records, "problems": problems, "evidence": description}

    def put_on_record(self, found: Survey, question: str, /, **terms: object) -> None:
        """Unless the control chain is damaged, since a record added to it would cover up how."""
        if found.problems or found.standing(CONTROL_CHAIN).problems:
            return
        with control.change(self.database, self.actor) as change:
            change.record("forensic_query", question=question, **terms)

    def _describe(self, found: Survey, period: Period) -> Answer:
        caveats = list(self.caveats)
        if not found.signed_at:
            caveats.append(
                f"No signed checkpoint was found in {self.checkpoints.path}, so a chain that was recomputed, or cut "
                "together with its close, would not be noticed."
            )
        boots = [s.registration for s in found.chains.values() if s.registration]
        circles = {
            b.chain: b.detail.get("cluster", b.chain) for b in boots if not b.end and period.overlaps(b.opened, None)
        }
        unclosed = sorted(circles)
        unexplained = [chain for chain in unclosed if not (self.live and circles[chain] == circles[unclosed[-1]])]
        for chain in unexplained:
            caveats.append(
                f"Boot {chain} was never closed. Its server crashed, or was running when this copy was made, so later "
                "responses may be missing. A plain copy of a live tenure.db also loses what is in tenure.db-wal."
            )
        return {
            "database": self.original or str(self.database),
            "log": found.log,
            **period.shown(),
            "last_checkpoint": found.signed_at,
            "open_boots": unclosed,
            "closed": not unexplained,
            "caveats": caveats,
        }

    def _unsigned(self, found: Survey) -> Sequence[str]:
        """A closed chain is as well anchored as the control chain, which holds its last hash."""
        with self.database.read() as connection:
            return [
                f"Records {standing.signed_through + 1} to {last} of chain {chain} are newer than its last checkpoint."
                for chain, standing in sorted(found.chains.items())
                if found.signed_at
                and (chain == CONTROL_CHAIN or not (standing.registration and standing.registration.end))
                and (last := read_head(connection, chain).seq) > standing.signed_through
            ]
