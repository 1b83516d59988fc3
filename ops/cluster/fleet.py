"""Keeps a Ray actor running for each worker of one model in one cell. Several gateways may do this at once."""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.api import ROLES
from tenure.engine.audit import control
from tenure.engine.audit.writing import Database
from tenure.engine.cluster import roster
from tenure.engine.cluster.roster import RosterEntry
from tenure.ops.cluster.actor import WorkerActor
from tenure.ops.cluster.placement import gpu_share, unplaceable
from tenure.ops.cluster.worker import WorkerSpec
from tenure.ops.settings import BadSettings, Settings

log = logging.getLogger(__name__)

_RETRY_SECONDS = 30
_STRAGGLER_SECONDS = 120


class Fleet:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        secret: bytes,
        cluster: str,
        owner: str,
        model: str | None,
        *,
        adapters_key: bytes,
    ) -> None:
        self._settings = settings
        self._model = model
        self._database = database
        self._secret = secret
        self._adapters_key = adapters_key
        self._cluster = cluster
        self._owner = owner
        self._starting: dict[str, Any] = {}  # by worker name, the pending result of its actor's `problem` call
        self._failed: dict[str, tuple[float, str]] = {}
        self._removed: set[str] = set()

    def start(self) -> None:
        """Waits for every worker to register.

        Once there is a prefill worker and a decode worker that all tenants may use, it stops waiting for workers that
        have failed or are slow to start.
        """
        began = reported = time.monotonic()
        homeless = self._check_placement()
        while missing := self.reconcile():
            with self._database.read() as connection:
                members = roster.members_of(control.registrations(connection), self._cluster).values()
            problems = {name: problem for name, (_, problem) in self._failed.items()} | homeless
            shared = {member.pool for member in members if not member.tenant and member.model == self._model}
            enough, hopeless = len(shared) > 1, problems.keys() >= set(missing)
            if enough and (hopeless or time.monotonic() - began > _STRAGGLER_SECONDS):
                return
            if hopeless:
                raise BadSettings(f"The worker {missing[0]} cannot start. {problems[missing[0]]}")
            if time.monotonic() - reported > 30:
                reported = time.monotonic()
                log.warning("Waiting for %s. Ray has free: %s", ", ".join(missing), ray.available_resources())
            time.sleep(0.3)

    @contextmanager
    def tended(self) -> Iterator[None]:
        stop = threading.Event()

        def tend() -> None:
            while not stop.wait(1):
                with suppress(SQLAlchemyError, RayError):  # retry later, since running workers do not need Ray's head
                    self.reconcile()

        thread = threading.Thread(target=tend, name="fleet", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(5)

    def reconcile(self) -> list[str]:
        """Starts missing workers and removes drained ones. Returns the names of wanted workers not yet registered."""
        with self._database.read() as connection:
            entries = roster.read_roster(connection).values()
            present = {m.name for m in roster.members_of(control.registrations(connection), self._cluster).values()}
        wanted = [entry for entry in entries if not entry.drained]
        absent = [entry for entry in entries if self._is_own(entry) and entry.name not in present]
        for entry in absent:
            if not entry.drained:
                self._bring_up(entry, wanted)
            elif entry.name not in self._removed:
                self._remove(entry.name)
                self._removed.add(entry.name)
        return [entry.name for entry in absent if not entry.drained]

    def _is_own(self, entry: RosterEntry) -> bool:
        return (entry.cell, entry.model) == (self._settings.cell, self._model)

    def _check_placement(self) -> dict[str, str]:
        """A gateway that only joins a running cluster goes on without such workers, since a node may be down."""
        with self._database.read() as connection:
            wanted = [entry for entry in roster.read_roster(connection).values() if not entry.drained]
            running = roster.members_of(control.registrations(connection), self._cluster)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        own = [entry for entry in wanted if self._is_own(entry)]
        problems = unplaceable({entry.name: self._needs(entry, len(wanted)) for entry in own}, nodes)
        for name, problem in problems.items():
            if not running or self._settings.prefill_workers or self._settings.decode_workers:
                raise BadSettings(f"The worker {name} cannot be placed. {problem}")
            log.error("The worker %s cannot be placed. %s", name, problem)
        return problems

    def _bring_up(self, entry: RosterEntry, wanted: Sequence[RosterEntry]) -> None:
        name = entry.name
        if name in self._failed and time.monotonic() - self._failed[name][0] < _RETRY_SECONDS:
            return
        if name not in self._starting:
            self._starting[name] = self._actor(entry, wanted).problem.remote()
        try:
            problem = ray.get(self._starting[name], timeout=0)
        except GetTimeoutError:
            return
        except RayError:  # Ray is restarting the actor
            problem = None
        del self._starting[name]
        self._failed.pop(name, None)
        if problem:
            log.error("The worker %s cannot start. %s", name, problem)
            self._failed[name] = time.monotonic(), problem
            self._remove(name)

    def _needs(self, entry: RosterEntry, workers: int) -> dict[str, float]:
        """One actor holds all that its ranks need, so Ray places them together, on one node."""
        settings, resources, ranks = self._settings, ray.cluster_resources(), self._settings.ranks_of(entry.pool)
        smallest = min(node["Resources"].get("CPU") or float("inf") for node in ray.nodes() if node["Alive"])
        threads = settings.threads or max(1, int(min(smallest, resources.get("CPU", 0) / workers / 2) / ranks))
        needs: dict[str, float] = {"CPU": threads * ranks}
        takes_any = settings.device == settings.kernels == "auto" and not settings.instruction_set
        if settings.device == "cuda" or (takes_any and resources.get("GPU")):
            may_share = not settings.shares_cluster and max(map(settings.ranks_of, ROLES)) == 1
            needs["GPU"] = ranks * gpu_share(workers, resources.get("GPU", 0), local=may_share)
        return needs | {label: 0.001 for label in [f"tenure-{entry.pool}"] if label in resources}

    def _actor(self, entry: RosterEntry, wanted: Sequence[RosterEntry]) -> Any:
        settings, needs = self._settings, self._needs(entry, len(wanted))
        cpus, gpus = int(needs.pop("CPU")), needs.pop("GPU", 0)
        own = {"threads": cpus // settings.ranks_of(entry.pool)}
        own |= {f"{entry.pool}_pool_tokens": entry.pool_tokens} if entry.pool_tokens else {}
        url = self._database.url.render_as_string(hide_password=False)
        spec = WorkerSpec(
            settings=settings.model_copy(update=own),
            database_url=url,
            entry=entry,
            secret=self._secret,
            owner=self._owner,
            adapters_key=self._adapters_key,
            gpu_share=min(gpus or 1, 1),
            offload_parts=1 if settings.shares_cluster else sum(one.pool == "prefill" for one in wanted),
        )
        options = ray.remote(WorkerActor).options(
            name=entry.name,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            num_cpus=cpus,
            num_gpus=gpus,
            resources=needs,
            scheduling_strategy="SPREAD",
        )
        return options.remote(spec, {name: value for name, value in os.environ.items() if name.startswith("OTEL_")})

    def _remove(self, name: str) -> None:
        with suppress(ValueError):  # no actor has that name
            ray.kill(ray.get_actor(name))
