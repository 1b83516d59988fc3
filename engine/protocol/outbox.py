"""Write-ahead between processes (A3).

No message leaves a process until everything that the process has logged is durable, and each message comes with that
durable head. So a token reaches a gateway only when every chain that it depends on is on disk. The receiver logs the
head as an AfterFact, from which replay puts the chains in order.
"""

from collections import defaultdict
from collections.abc import Callable

from tenure.engine.audit.records.facts import AfterFact, DurableJournal
from tenure.engine.kv.transfer import PageFrame
from tenure.engine.protocol.channel import Channel
from tenure.engine.protocol.messages import Message

_MOST_PAGE_BYTES = 64 << 20

_Queues = defaultdict[Channel, list[Message]]


class Outbox:
    def __init__(self, journal: DurableJournal) -> None:
        self.journal = journal
        self.on_send: Callable[[], None] = lambda: None
        self._queued = _Queues(list)
        self._sealed, self._sealed_at = _Queues(list), 0  # sealed messages wait until that seq is durable
        self._page_bytes = 0
        self._noted: dict[int, int] = {}  # for each other chain, the highest seq that an AfterFact here has named

    @property
    def full(self) -> bool:
        return self._page_bytes > _MOST_PAGE_BYTES

    def send(self, channel: Channel, message: Message) -> None:
        if channel.is_local:  # both ends write one chain, and the delivery gate waits for that chain
            channel.send((message,))
            return
        self._queued[channel].append(message)
        self._page_bytes += len(message.payload) if isinstance(message, PageFrame) else 0
        self.on_send()

    def note(self, after: AfterFact | None) -> None:
        if after and after.through > self._noted.get(after.other, 0):
            self._noted[after.other] = after.through
            self.journal.append(after)

    def flush(self) -> int | None:
        """Sends the messages that may leave. Returns the seq that the others wait for, or None if none is left.

        This runs between asyncio tasks, so a message also waits for what its task logged just after sending it.
        """
        while self._sealed or self._queued:
            if not self._sealed:
                self._sealed, self._queued, self._sealed_at = self._queued, self._sealed, self.journal.last_seq
            if self.journal.head.seq < self._sealed_at:
                return self._sealed_at
            leaving, self._sealed = self._sealed, _Queues(list)
            for channel, messages in leaving.items():
                self._page_bytes -= sum(len(m.payload) for m in messages if isinstance(m, PageFrame))
                channel.send([self.journal.head, *messages])
        return None
