"""The network transport at a gateway: it keeps a connection to each worker that the control chain lists."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.assembly import Guards, build_dispatcher
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.writing import LogWriter
from tenure.engine.cluster.connection import Connection
from tenure.engine.cluster.membership import Membership, View
from tenure.engine.cluster.sender import Sender
from tenure.engine.cluster.trust import Trust
from tenure.engine.protocol.messages import Address, Drain
from tenure.engine.scheduling.routing import Peer

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.5
_ROUNDS_PER_LEASE_CHECK = 10


class NetworkTransport:
    def __init__(
        self,
        membership: Membership,
        trust: Trust,
        guards: Guards,
        max_requests: int,
        writer: LogWriter,
        *,
        owns_workers: bool,
    ) -> None:
        self.view = View()
        self._membership = membership
        self._trust = trust
        self._log = writer
        self._owns_workers = owns_workers
        self._draining_all = False
        self._sender = Sender(writer)
        window, traits = membership.requirements.window, membership.requirements.traits
        self.dispatcher = build_dispatcher(
            window=window,
            vocabulary=traits["vocabulary"],
            page_size=traits["page_size"],
            max_requests=max_requests,
            guards=guards,
            outbox=self._sender.outbox,
            mint_id=writer.mint_id,
            model=membership.requirements.model,
            task=traits["task"],
        )
        self._router = self.dispatcher.router

    def heads(self) -> list[Head]:
        """The heads to sign, which cover all that workers have reported. A lost worker's stays until it is fenced."""
        channels = [peer.channel for peer in self._router.peers.values()]
        return [self._log.head, *(head for channel in channels if channel and (head := channel.head))]

    async def run(self) -> None:
        await asyncio.gather(self._follow_the_roster(), self._sender.run(), self._keep_time())

    async def wind_down(self) -> None:
        """Drains the workers if this gateway owns them. Otherwise they scrub its pages when its channels close."""
        self._draining_all = self._owns_workers
        while self._owns_workers and (self.view.members or self.view.refused):  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.dispatcher.tick()

    async def _follow_the_roster(self) -> None:
        thread = ThreadPoolExecutor(1, thread_name_prefix="membership")

        async def off_loop(work: Callable[[], object]) -> None:
            with suppress(SQLAlchemyError):  # the log's writer reports database failures
                await asyncio.wrap_future(thread.submit(work))

        def look() -> None:
            self.view = self._membership.look()

        async with asyncio.TaskGroup() as tasks:
            for round_ in itertools.count(1):
                await off_loop(look)
                self._update_peers(self.view, tasks)
                if round_ % _ROUNDS_PER_LEASE_CHECK == 0 and self._log.problem is None:
                    await off_loop(lambda: self._membership.fence_the_silent(_ROUNDS_PER_LEASE_CHECK))
                await asyncio.sleep(_ROUND_SECONDS)

    def _update_peers(self, view: View, tasks: asyncio.TaskGroup) -> None:
        earlier, present = self._router.peers, {**view.members, **view.refused}
        self._router.dedicated = {(entry.tenant, entry.pool) for entry in view.entries.values() if not entry.drained}
        self._router.peers = {
            chain: earlier.get(chain)
            or Peer(Address(chain, member.host, member.port), member.pool, member.tenant, view.processors[chain])
            for chain, member in present.items()
        }
        for chain, member in present.items():
            peer, entry = self._router.peers[chain], view.entries.get(member.name)
            peer.refused, peer.draining = chain in view.refused, self._draining_all or not entry or entry.drained
            if chain not in earlier:
                tasks.create_task(self._stay_connected(peer, member.name))
            elif peer.channel and peer.draining:
                peer.channel.send([Drain()])
        for chain, peer in earlier.items():
            if peer.channel and chain not in present:
                peer.channel.close()

    async def _stay_connected(self, peer: Peer, name: str) -> None:
        while peer.address.worker in self._router.peers:
            connection = Connection()
            self.dispatcher.attach(peer, connection.channel)
            await connection.connect(peer.address, self._trust)
            was_connected = not connection.channel.closed
            await connection.listen()
            if was_connected and not (peer.draining or peer.refused):
                log.warning("Lost the worker %s. Its requests go on elsewhere.", name)
            await asyncio.sleep(_ROUND_SECONDS)
