"""A channel carries messages in order, or else closes. The rest of the protocol relies on nothing more."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tenure.engine.audit.records.facts import AfterFact, Head
from tenure.engine.protocol.messages import Message, Ping

SILENCE_SECONDS = 10


class Channel(ABC):
    """One end of a channel. Its owner sets `on_message` and `on_close`."""

    is_local: bool  # both ends are in one process, so they write one chain of the log

    def __init__(self) -> None:
        self.closed = False
        self.head: Head | None = None  # how far the other end's chain was durable when it sent its latest message
        self.on_message: Callable[[Message], None] = lambda message: None
        self.on_close: Callable[[], None] = lambda: None

    @property
    def after(self) -> AfterFact | None:
        """The fact to log to show that whatever this process does next comes after the latest message received."""
        return AfterFact(self.head.chain, self.head.seq) if self.head else None

    @abstractmethod
    def send(self, messages: Sequence[Message]) -> None: ...

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.on_close()


class LocalChannel(Channel):
    """A channel within one process. Sending calls the other end's `on_message` directly."""

    is_local = True

    def __init__(self, accept: Callable[[Channel], None] | None, other: "LocalChannel | None" = None) -> None:
        """`accept` is given the other end."""
        super().__init__()
        self._other = other or LocalChannel(None, self)
        if accept:
            accept(self._other)

    def send(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self._other.on_message(message)


class NetworkChannel(Channel):
    """Numbers its messages. It drops a repeated one, and closes if one is missing or the other end is silent.

    It does no I/O itself. A cluster runs it over TLS, and the simulator over a network that has all of those faults.
    """

    is_local = False

    def __init__(self, transmit: Callable[[int, Sequence[Message]], None], hang_up: Callable[[], None]) -> None:
        """`transmit` is given some messages, and the number of the first."""
        super().__init__()
        self._transmit = transmit
        self._hang_up = hang_up
        self._sent = self._received = 0
        self._silent_seconds = 0

    def send(self, messages: Sequence[Message]) -> None:
        if not self.closed:
            first, self._sent = self._sent, self._sent + len(messages)
            self._transmit(first, messages)

    def receive(self, number: int, message: Message) -> None:
        if number > self._received:
            self.close()
        if self.closed or number < self._received:
            return
        self._received, self._silent_seconds = number + 1, 0
        if isinstance(message, Head):
            self.head = message
        elif not isinstance(message, Ping):
            self.on_message(message)

    def tick(self, *, listening: bool = True) -> None:
        """Call this once a second. Time in which this process was paused or not listening does not count as silence."""
        self.send([Ping()])
        self._silent_seconds += listening
        if self._silent_seconds >= SILENCE_SECONDS:
            self.close()

    def close(self) -> None:
        if not self.closed:
            self._hang_up()
        super().close()
