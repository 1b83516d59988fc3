"""A gateway's description of a cluster's workers. It takes the place of a single server's loaded model and pools."""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tenure.engine.api import Task, roles_of
from tenure.engine.assembly import Guards, wanted_window
from tenure.engine.audit import control
from tenure.engine.audit.records.actions import Member
from tenure.engine.audit.writing import Database, LogWriter
from tenure.engine.cluster import roster
from tenure.engine.cluster.gateway_side import NetworkTransport
from tenure.engine.cluster.membership import Membership, Requirements
from tenure.engine.cluster.trust import Trust
from tenure.engine.guards.launch import LaunchRefused
from tenure.ops.loading.build import build_id
from tenure.ops.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Remote:
    database: Database
    trust: Trust
    traits: dict[str, Any]
    members: list[Member]  # the running workers that have those traits
    kernels: str  # each build of the kernels that those workers have
    agreed_window: int | None  # the context window of another gateway that is already serving, if there is one
    owned: bool  # the workers are this gateway's alone, and stop with it
    model: str | None = None  # its label
    adaptable: dict[str, Any] | None = None  # as the workers logged it

    @classmethod
    def found(
        cls, settings: Settings, database: Database, trust: Trust, digests: str, model: str | None = None
    ) -> "Remote":
        """Takes the required traits from a gateway that is already serving, or else from the majority of workers."""
        with database.read() as connection:
            boots, entries = control.registrations(connection), roster.read_roster(connection)
            refused = roster.ever_refused(connection)
        members = [m for m in roster.members_of(boots, trust.cluster).values() if not entries[m.name].drained]
        wanted = model, settings.model, build_id()
        members = [m for m in members if (m.model, m.traits["model"], m.traits["build"]) == wanted]
        if not members:
            raise LaunchRefused("No worker has this gateway's model and build. Install the same version on every host.")
        peers = [b.detail for b in boots if b.serves and not b.end and b.detail.cluster == trust.cluster]
        setups = (peer.models.get(model or "") if model or peer.models else peer for peer in peers)
        gateways = [setup for setup in setups if setup]
        votes = Counter(member.traits["fingerprint"] for member in members)
        traits = (gateways and gateways[-1].traits) or max(members, key=lambda m: votes[m.traits["fingerprint"]]).traits
        if any(peer.digests != digests for peer in peers):
            log.warning("Another gateway has other secrets, so `audit find --user` will miss its requests. Share them.")
        members = [member for member in members if member.traits == traits]
        sound = {member.pool for member in members if member.name not in refused}
        # A worker that was refused before must not shrink the window now, so leave it out if its kind has another.
        members = [m for m in members if m.name not in refused or m.pool not in sound]
        window = gateways[-1].window if gateways else None
        workers = [boot.detail for boot in boots if boot.detail.worker in members]
        kernels = ", ".join(sorted({worker.kernels for worker in workers}))
        adaptable = next((worker.adaptable for worker in workers), None)
        return cls(database, trust, traits, members, kernels, window, settings.ray == "local", model, adaptable)

    @property
    def fingerprint(self) -> str:
        return str(self.traits["fingerprint"])

    @property
    def weights(self) -> str:
        return str(self.traits["weights"])

    @property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(self.traits["end_tokens"])

    @property
    def task(self) -> Task:
        task: Task = self.traits["task"]
        return task

    @property
    def dimensions(self) -> int:
        return int(self.traits["dimensions"])

    @property
    def is_normalized(self) -> bool:
        return bool(self.traits["is_normalized"])

    def window(self, configured: int | None, guards: Guards) -> int:
        """Chooses a context window that fits the smallest pool.

        If another gateway is already serving, pools smaller than its window are ignored, because their workers are
        refused when they join.
        """
        pools = {}
        for pool in roles_of(self.task):
            sizes = [member.longest_sequence for member in self.members if member.pool == pool]
            if not sizes:
                raise LaunchRefused(
                    f"No {pool} worker has the same fingerprint as the others. See `tenure workers list`."
                )
            pools[pool] = min((size for size in sizes if size >= (self.agreed_window or 0)), default=max(sizes))
        positions = self.members[0].positions
        wanted = wanted_window(configured, self.task, positions) or self.agreed_window
        return guards.launch().choose_window(wanted, positions, pools)

    def transport(self, window: int, guards: Guards, max_requests: int, writer: LogWriter) -> NetworkTransport:
        requirements = Requirements(window, self.traits, self.model)
        membership = Membership(self.database, self.trust.cluster, requirements, guards.launch())
        return NetworkTransport(membership, self.trust, guards, max_requests, writer, owns_workers=self.owned)
