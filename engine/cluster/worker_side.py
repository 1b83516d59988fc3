"""The network transport at a worker, which has a process and a chain of its own."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from tenure.engine.api import AdapterSource
from tenure.engine.assembly import Guards, Limits, ModelRuntime, WorkerFactory
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.facts import note
from tenure.engine.audit.records.notes import WorkerStopped
from tenure.engine.audit.writing import LogWriter
from tenure.engine.cluster.connection import Connection
from tenure.engine.cluster.grammars import GrammarSource, RequestGrammars
from tenure.engine.cluster.roster import RosterEntry
from tenure.engine.cluster.sender import Sender
from tenure.engine.cluster.trust import Trust
from tenure.engine.execution.adapter_reader import AdapterReader
from tenure.engine.execution.executor import Executor
from tenure.engine.execution.loop import ModelThread, StepLoop, record_failure
from tenure.engine.guards.admission import Assignment
from tenure.engine.offload.closing import close_tiers
from tenure.engine.offload.tier import Tier
from tenure.engine.protocol.channel import Channel
from tenure.engine.protocol.messages import Address, Purge
from tenure.engine.ranks.group import GroupFailed

_LONGEST_STEP_SECONDS = 120


class WorkerServer:
    def __init__(
        self,
        entry: RosterEntry,
        runtime: ModelRuntime,
        limits: Limits,
        guards: Guards,
        writer: LogWriter,
        trust: Trust,
        grammars: RequestGrammars,
        adapters: AdapterSource,
        tiers: Sequence[Tier],
    ) -> None:
        self._log = writer
        self._trust = trust
        self._grammars = grammars
        self._sender = Sender(writer)
        self._tasks = asyncio.TaskGroup()
        self._accepted: set[Connection] = set()
        self._outgoing: set[Connection] = set()  # to decode workers

        digests = Digests.temporary()
        factory = WorkerFactory(
            runtime, limits, guards, self._sender.outbox, digests, self._connect, writer.mint_id, entry.model, tiers
        )
        self.worker = factory.build(entry.pool, entry.name, writer.head.chain, entry.tenant, pseudonym=entry.pseudonym)
        self.worker.when_ready = self._compile_grammar
        if runtime.adapters:
            self.worker.read_adapter = AdapterReader(adapters, runtime.adapters.pack, self.worker.post)
        own = runtime.executors[entry.pool]
        self._group = own.rank_group
        executor = Executor(
            own.memories, own.runner, own.rank_group, frames_leave=True, adapter_memory=own.adapter_memory
        )
        self._loop = StepLoop(self.worker, executor, self._room, plans_ahead=runtime.plans_ahead)
        self._most_frames = max(2, limits.sent_bytes // max(group.page_bytes for group in runtime.groups))

    async def run(self, listener: socket.socket, drain_seconds: float) -> None:
        """Serves until the worker is drained. By then every page is scrubbed, and the log records that."""
        model_thread = ModelThread()
        server = None
        try:
            async with self._tasks as tasks:
                for job in (self._loop.run(model_thread), self._sender.run(), self._keep_time()):
                    tasks.create_task(job)
                server = await Connection.serve(listener, self._trust, self._accept)
                while not self.worker.draining:  # noqa: ASYNC110
                    await asyncio.sleep(0.2)
                await self._finish(drain_seconds)
                self._hang_up(server)
                await self._wind_down()
                raise _Drained
        except* _Drained:
            pass
        except* GroupFailed:
            self._hang_up(server)  # so that its requests start again elsewhere at once
            if self._group:
                await record_failure(self._log, self._group)
            raise
        finally:
            self._hang_up(server)
            model_thread.shutdown(wait=False)  # the model thread may be stuck in a step

    def _hang_up(self, server: asyncio.Server | None) -> None:
        if server:
            server.close()
        for connection in list(self._accepted):
            connection.channel.close()

    def _accept(self, connection: Connection) -> None:
        self.worker.accept(connection.channel)
        self._accepted.add(connection)
        listening = self._tasks.create_task(connection.listen(self._keep_up))
        listening.add_done_callback(lambda _: self._accepted.discard(connection))

    def _connect(self, destination: Address) -> Channel:
        async def keep() -> None:
            await connection.connect(destination, self._trust)
            await connection.listen()
            self._outgoing.discard(connection)

        self._outgoing.add(connection := Connection())
        self._tasks.create_task(keep())
        return connection.channel

    def _compile_grammar(self, assignment: Assignment, go_on: Callable[[], None]) -> None:
        if isinstance(grammar := assignment.request.sampling.grammar, GrammarSource):
            grammar.compiled = self._grammars.compiled(assignment.request, grammar.source)
            grammar.compiled.add_done_callback(lambda _: go_on())
        else:
            go_on()

    async def _keep_up(self) -> None:
        while len(self.worker.inbox) >= self._most_frames:
            await self._loop.next_plan()

    async def _room(self) -> None:
        await self._sender.room()
        for connection in list(self._outgoing):
            await connection.drained()

    async def _keep_time(self) -> None:
        """Pings and heartbeats show only that the event loop is alive, so the model thread is watched from here."""
        step, seconds = None, 0
        while True:
            await asyncio.sleep(1)
            step, seconds = self._loop.executing, seconds + 1 if step and step is self._loop.executing else 0
            if seconds >= _LONGEST_STEP_SECONDS:
                raise TimeoutError(f"A step has run for {seconds} s, so the device is taken to have hung.")
            if self._group:
                self._group.tick()
            self.worker.tick()

    async def _finish(self, seconds: float) -> None:
        """Waits up to `seconds` for running attempts. Any that remain move to other workers when the channels close."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.worker.attempts:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                await self._log.settled()
                await asyncio.sleep(0.2)  # let the last messages leave

    async def _wind_down(self) -> None:
        resources = self.worker.resources
        while self._accepted or not resources.pools.are_empty:
            self.worker.post(Purge())
            await asyncio.sleep(0.01)
        await close_tiers(resources.tiers)
        resources.pools.note_ranks()
        await self._log.durable(self._log.append(note(WorkerStopped(resources.name))))


class _Drained(Exception):
    """Ends the server's tasks."""
