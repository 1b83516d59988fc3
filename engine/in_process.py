"""The in-process transport: both workers are in the gateway's process, and take turns on one model thread."""

import asyncio
from collections.abc import Sequence

from tenure.engine.api import AdapterSource
from tenure.engine.assembly import Guards, Limits, ModelRuntime, build_in_process
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.facts import Head, note
from tenure.engine.audit.records.notes import WorkerStopped
from tenure.engine.audit.writing import LogWriter
from tenure.engine.execution.adapter_reader import AdapterReader
from tenure.engine.execution.loop import ModelThread, StepLoop, record_failure
from tenure.engine.execution.turns import Turns
from tenure.engine.offload.closing import close_tiers
from tenure.engine.offload.tier import Tier
from tenure.engine.ranks.group import GroupFailed
from tenure.engine.scheduling.dispatcher import Dispatcher

_LAST_ANSWERS_SECONDS = 0.5


class InProcessTransport:
    def __init__(
        self,
        runtime: ModelRuntime,
        window: int,
        limits: Limits,
        guards: Guards,
        log: LogWriter,
        turns: Turns,
        model: str | None,
        adapters: AdapterSource,
        tiers: Sequence[Tier],
    ) -> None:
        """A server has one of these for each model. They share nothing but `log`, `turns` and `tiers`."""
        self.dispatcher: Dispatcher
        self._thread = ModelThread(turns, lambda: self.dispatcher.demand())
        self.dispatcher, self._workers = build_in_process(
            runtime, window, limits, guards, log, Digests.temporary(), log.mint_id, model, self._thread.index, tiers
        )
        for worker in self._workers.values():
            if runtime.adapters:
                worker.read_adapter = AdapterReader(adapters, runtime.adapters.pack, worker.post)
        self._loops = [
            StepLoop(worker, runtime.executors[role], log.room, plans_ahead=runtime.plans_ahead)
            for role, worker in self._workers.items()
        ]
        self._log, self._group = log, runtime.executors["prefill"].rank_group

    def heads(self) -> list[Head]:
        return [self._log.head]

    async def run(self) -> None:
        """Runs both workers until the task is cancelled, or until a worker fails."""
        model_thread, group = self._thread, self._group
        try:
            async with asyncio.TaskGroup() as tasks:
                for loop in self._loops:
                    tasks.create_task(loop.run(model_thread))
                while True:
                    await asyncio.sleep(1)
                    if group:
                        group.tick()
                    for worker in self._workers.values():
                        worker.tick()
                    self.dispatcher.tick()
        except* GroupFailed:
            self.dispatcher.interrupt(
                "worker_unavailable", "one of the model's ranks failed, so the server is stopping"
            )
            await asyncio.sleep(_LAST_ANSWERS_SECONDS)
            if group:
                await record_failure(self._log, group)
            raise
        finally:
            model_thread.shutdown(wait=not (group and group.failure))  # after a failure it may be stuck in a step

    async def wind_down(self) -> None:
        """Returns when every page has been scrubbed, and the log says that the workers have stopped."""
        workers = [worker.resources for worker in self._workers.values()]
        while not all(worker.pools.are_empty for worker in workers):
            self.dispatcher.purge()
            await asyncio.sleep(0.01)
        for worker in workers:
            await close_tiers(worker.tiers)
            worker.pools.note_ranks()
        for worker in workers:
            self._log.append(note(WorkerStopped(worker.name)))
