"""Runs a worker as a Ray actor, which Ray restarts whenever its process ends."""

import dataclasses
import gc
import logging
import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing

import ray
import uvloop

from tenure.engine.audit.errors import cause_of
from tenure.engine.audit.writing import Database
from tenure.engine.guards.launch import LaunchGate
from tenure.gateway.chat.grammar import STACK_BYTES
from tenure.ops import host
from tenure.ops.cluster.quiet_ray import REAL_HOME
from tenure.ops.cluster.worker import WorkerSpec, for_this_host, work
from tenure.ops.loading.offload import opened_tiers
from tenure.ops.process import ports
from tenure.ops.telemetry import export, logs

log = logging.getLogger(__name__)


class WorkerActor:
    def __init__(self, spec: WorkerSpec, variables: Mapping[str, str]) -> None:
        os.environ |= {"HOME": os.environ.get(REAL_HOME) or os.environ.get("HOME", "/"), **variables}
        self._problem: str | None = None
        self._restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._started = threading.Event()
        threading.stack_size(STACK_BYTES)
        threading.Thread(target=self._run, args=[spec], name="worker", daemon=True).start()

    def problem(self) -> str | None:
        """Waits for the worker to start. Returns None once it is serving, or else the reason why it cannot start."""
        self._started.wait()
        return self._problem

    def _run(self, spec: WorkerSpec) -> None:
        gc.disable()  # makes loading faster. host.settle() turns it on again.
        from tenure.ops.loading.models import load  # imports torch, which a gateway never needs

        with ExitStack() as stack:
            stack.enter_context(logs.server_log(spec.settings))
            try:
                meter = stack.enter_context(export.from_environment()).meter
                if not self._restarted:  # on the first start, report an unreachable database instead of waiting
                    with closing(Database(spec.database_url)) as database, database.read():
                        pass
                spec = dataclasses.replace(spec, settings=for_this_host(spec.settings))
                loaded = load(spec.settings, [spec.entry.pool], spec.gpu_share)
                if loaded.runtime.task == "generate":  # no other model sends its pages anywhere
                    LaunchGate().check_cluster_pages(loaded.runtime.groups)
                opened = opened_tiers(spec.settings, [loaded.runtime], parts=spec.offload_parts)
                tiers = stack.enter_context(opened) if spec.entry.pool == "prefill" else []
                listener = ports.listen(ray.util.get_node_ip_address(), 0, "address for Ray's node")
            except Exception as error:
                log.exception("The worker %s cannot start.", spec.entry.name)
                self._problem = cause_of(error)
                self._started.set()
                return
            host.settle()
            try:
                uvloop.run(work(spec, loaded, listener, meter, self._started.set, tiers=tiers))
                return
            except BaseException:
                log.exception("The worker %s cannot go on.", spec.entry.name)
        os._exit(1)
