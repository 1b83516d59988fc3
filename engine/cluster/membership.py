"""A gateway's watch on the control chain: who may join (G1), who should leave, and who has died."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from tenure.engine.audit import control
from tenure.engine.audit.records.actions import Member, WorkerRefused
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.writing import Database, DeadChain, read_head
from tenure.engine.cluster import roster
from tenure.engine.cluster.roster import RosterEntry
from tenure.engine.guards.launch import LaunchGate, LaunchRefused
from tenure.engine.scheduling.routing import Processor

log = logging.getLogger(__name__)

LEASE_ROUNDS = 120  # a chain that does not grow for this many of the gateway's rounds, about a minute, is fenced


@dataclass(frozen=True)
class Requirements:
    """What every worker of one model must meet."""

    window: int
    traits: Mapping[str, Any]
    model: str | None = None  # the workers of any other model are not refused, but ignored

    def check(self, gate: LaunchGate, member: Member) -> None:
        gate.check_traits(self.traits, member.traits)
        gate.check_worker(self.window, member.pool, member.longest_sequence)


class View(NamedTuple):
    entries: Mapping[str, RosterEntry] = {}
    members: Mapping[int, Member] = {}  # the workers that meet the requirements, by chain
    refused: Mapping[int, Member] = {}
    processors: Mapping[int, Processor] = {}


class Membership:
    """The methods block on the database, so call them off the event loop."""

    def __init__(self, database: Database, cluster: str, requirements: Requirements, gate: LaunchGate) -> None:
        self._database = database
        self._cluster = cluster
        self.requirements = requirements
        self._gate = gate
        self._control: Head | None = None
        self._leased: list[int] = []  # every open chain that has promised a heartbeat
        self._unmoved = Counter[Head]()
        self._view = View()

    def look(self) -> View:
        with self._database.read() as connection:
            if (head := read_head(connection, CONTROL_CHAIN)) == self._control:
                return self._view
            boots, model = control.registrations(connection), self.requirements.model
            entries = {name: entry for name, entry in roster.read_roster(connection).items() if entry.model == model}
            present = {
                chain: replace(member, tenant=member.tenant and control.known_name(connection, member.tenant))
                for chain, member in roster.members_of(boots, self._cluster).items()
                if member.model == model
            }
        refused = {chain: member for chain, member in present.items() if self._refuses(chain, member)}
        self._leased = [boot.chain for boot in boots if boot.detail.cluster and not boot.end]
        members = {chain: member for chain, member in present.items() if chain not in refused}
        processors = {b.chain: Processor(b.detail.processor, b.detail.instruction_set) for b in boots if not b.end}
        self._view = View(entries, members, refused, processors)
        self._control = head
        return self._view

    def fence_the_silent(self, rounds: int) -> None:
        """Fences the chains that have stopped growing. Fencing a live process by mistake costs only its restart.

        `rounds` is how many more of the gateway's rounds have passed in which this process could write to the log.
        """
        with self._database.read() as connection:
            heads = [read_head(connection, chain) for chain in self._leased]
        self._unmoved = Counter({head: self._unmoved[head] + rounds for head in heads})
        for head in (head for head, count in self._unmoved.items() if count > LEASE_ROUNDS):
            with self._database.read() as connection:
                dead_chain = DeadChain.of(connection, head)
            with control.change(self._database, "watchdog") as change:
                if any(boot.chain == head.chain and not boot.end for boot in control.registrations(change.connection)):
                    dead_chain.fence(change)
                    log.warning(
                        "Boot %d fell silent. Its pages and unfinished requests are logged as lost.", head.chain
                    )

    def _refuses(self, chain: int, member: Member) -> bool:
        if chain in self._view.refused:
            return True
        try:
            self.requirements.check(self._gate, member)
        except LaunchRefused as error:
            log.error("The worker %s is refused, and gets no requests. %s", member.name, error)
            with control.change(self._database, "server") as change:
                change.record(WorkerRefused(chain, member.name, str(error)))
            return True
        return False
