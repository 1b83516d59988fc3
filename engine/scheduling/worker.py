"""A worker's end of the protocol. It serves any number of dispatchers with one scheduler, and does no I/O."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from tenure.engine.api import Adapter, Failure, Holder, Output, Preempted, Rejected, WorkerStatus
from tenure.engine.execution.step import AdapterRead, Step, StepResult
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.admission import Assignment
from tenure.engine.kv.transfer import Frame, Halted, Seal, Waiting
from tenure.engine.protocol import messages
from tenure.engine.protocol.channel import Channel
from tenure.engine.protocol.messages import Address, Message, Order, Report, Withdraw
from tenure.engine.protocol.outbox import Outbox
from tenure.engine.scheduling.adapter_cache import AdapterCache
from tenure.engine.scheduling.adapter_loading import ReadAdapter
from tenure.engine.scheduling.resources import WorkerResources


class Scheduler(Protocol):
    def receive(self, message: Order | Frame, /) -> None: ...

    def prepare(self) -> None:
        """Does any work for new sequences that another worker is waiting for, without planning a step."""

    def look_past(self, running: Step, /) -> bool:
        """Returns whether `plan` may be called before the running step is applied."""

    def plan(self) -> Step: ...

    def apply(self, step: Step, result: StepResult) -> None: ...


class _Attempt(NamedTuple):
    dispatcher: Channel
    transfer: int
    tokens: int


class Worker:
    others_tokens = 0  # for PeerStatus: a dispatcher in the same process is the only one, so no other adds load

    def __init__(
        self,
        resources: WorkerResources,
        make_scheduler: Callable[["Worker"], Scheduler],
        make_adapters: Callable[["Worker"], AdapterCache | None],
        outbox: Outbox,
        connect: Callable[[Address], Channel],
    ) -> None:
        self.resources = resources
        self.inbox = deque[Order | Frame | AdapterRead]()
        self.attempts: dict[Holder, _Attempt] = {}
        self.draining = False
        self.on_post: Callable[[], None] = lambda: None
        # A transport replaces this if an assignment needs slow work first, such as compiling its grammar.
        self.when_ready: Callable[[Assignment, Callable[[], None]], None] = lambda assignment, go_on: go_on()
        # A transport replaces this too, with something that reads the adapter and then posts what came of it.
        self.read_adapter: ReadAdapter = lambda adapter, generation: self.post(AdapterRead(generation))
        self._outbox = outbox
        self._connect = connect
        self._dispatchers: list[Channel] = []
        self._destinations: dict[Address, Channel] = {}
        self._transfers: dict[int, Channel] = {}  # a transfer keeps one channel, so it cannot resume after lost frames
        self.scheduler = make_scheduler(self)
        self._adapters = make_adapters(self)

    @property
    def summary(self) -> WorkerStatus:
        return self.resources.status()

    @property
    def usable_tokens(self) -> int:
        return self.resources.pools.usable_tokens

    @property
    def adapter_room(self) -> int:
        pool = self.resources.pools.adapters
        return len(pool.pages) if pool else 0

    def accept(self, channel: Channel) -> None:
        channel.on_message, channel.on_close = partial(self._greet, channel), partial(self._forget, channel)

    def post(self, message: Order | Frame | AdapterRead) -> None:
        """Queues a message for the scheduler. A running step cannot be stopped, so even an abort waits for its end."""
        self.inbox.append(message)
        self.on_post()

    def plan(self) -> Step:
        self.read_inbox()
        step = self.scheduler.plan()
        if self._adapters:
            step.loads = self._adapters.take_writes()
        return step

    def plan_ahead(self, running: Step) -> Step:
        """The step to follow one that is running, if it can be known yet. All earlier steps must have been applied."""
        return self.plan() if self.scheduler.look_past(running) else Step()

    def apply(self, step: Step, result: StepResult) -> None:
        self.resources.pools.executed(result.facts)
        self.scheduler.apply(step, result)
        if self._adapters and step.loads:
            self._adapters.written(result.facts.loaded)
        if self.inbox:
            self.read_inbox()
            self.scheduler.prepare()

    def tick(self) -> None:
        self._send_status(*self._dispatchers)
        if not self._outbox.journal.full:  # a full log stalls senders too, and that must not count as a timeout
            self.post(messages.Tick())

    def report(self, report: Report) -> None:
        """Passes the scheduler's report on to the attempt's dispatcher."""
        if not (attempt := self.attempts.get(report.holder)):
            return
        if isinstance(report, Output):
            if report.finish:
                self._finish(report.holder)
            if not attempt.dispatcher.is_local:
                report.evidence = 0  # the seq is of this worker's chain, and the outbox already waits for it
        elif isinstance(report, messages.Recomputed):
            self._finish(report.holder)
        self._outbox.send(attempt.dispatcher, report)
        if isinstance(report, (Failure, Preempted)) and report.holder in self.attempts:
            self._withdraw(attempt.dispatcher, Withdraw(report.holder, attempt.transfer))

    def send_frame(self, frame: Frame) -> None:
        """Sends one of the prefill scheduler's frames to the transfer's decode worker."""
        is_last = isinstance(frame, Seal | Halted)
        channel = self._transfers.pop(frame.transfer, None) if is_last else self._transfers.get(frame.transfer)
        if channel and (channel.is_local or not isinstance(frame, Halted)):  # see `_withdraw`
            self._outbox.send(channel, frame)
        if isinstance(frame, Seal):
            self._finish(frame.manifest.holder)

    def _finish(self, holder: Holder) -> None:
        self.attempts.pop(holder, None)
        if self._adapters:
            self._adapters.release(holder)

    def read_inbox(self) -> None:
        while self.inbox:
            message = self.inbox.popleft()
            if isinstance(message, Assignment) and message.request.adapter:
                self._hold_back(message, message.request.adapter)
                continue
            if not isinstance(message, AdapterRead):
                self.scheduler.receive(message)
            if self._adapters:
                self._adapters.receive(message)
                for held in self._adapters.held_back() if isinstance(message, messages.Tick) else ():
                    self.send_frame(Waiting(held.transfer))  # or its decode worker would take this one for dead
        if self._adapters:
            self._adapters.serve()

    def _hold_back(self, assignment: Assignment, adapter: Adapter) -> None:
        """The scheduler hears of the sequence once its adapter is loaded. None is loaded for one that G2 refuses."""
        admission = self.resources.admission
        try:
            admission.confirm(assignment, self.resources.pools.longest_sequence)
            admission.check_adapter(adapter, assignment.request.tenant, self.adapter_room)
        except GuardTripped as error:
            self.report(error.failure(assignment.holder))
        except Rejected as error:
            self.report(Failure(assignment.holder, error.code, str(error), "G2"))
        else:
            if self._adapters:
                self._adapters.acquire(assignment, adapter)

    def _greet(self, channel: Channel, hello: Message) -> None:
        if not isinstance(hello, messages.Hello) or hello.worker != self.resources.number:
            channel.close()
        elif hello.from_dispatcher:
            channel.on_message = partial(self._obey, channel)
            self._dispatchers.append(channel)
            self._send_status(channel)
        else:
            channel.on_message = partial(self._take_frame, channel)

    def _obey(self, dispatcher: Channel, message: Message) -> None:
        match message:
            case Assignment():
                self._take(dispatcher, message, None)
            case messages.Prefill(assignment, destination):
                self._take(dispatcher, assignment, destination)
            case Withdraw():
                self._withdraw(dispatcher, message)
            case messages.Purge() | messages.ForgetAdapters() | messages.Policies():
                self.post(message)
            case messages.Drain():
                self.drain()

    def drain(self) -> None:
        if not self.draining:
            self.draining = True
            self._send_status(*self._dispatchers)

    def _take(self, dispatcher: Channel, assignment: Assignment, destination: Address | None) -> None:
        holder = assignment.holder
        if self.resources.tenant not in (None, assignment.request.tenant):
            detail = f"it was routed to {self.resources.name}, which is another tenant's"
            self._outbox.send(dispatcher, Failure(holder, "isolation_guard", detail, "G6"))
        elif self.draining:
            self._send_status(dispatcher)
            self._outbox.send(dispatcher, Preempted(holder))
        else:
            self._outbox.note(dispatcher.after)
            self.attempts[holder] = _Attempt(dispatcher, assignment.transfer, assignment.tokens)
            if destination:
                self._transfers[assignment.transfer] = self._channel_to(destination)
            self.when_ready(assignment, lambda: self.post(assignment) if holder in self.attempts else None)

    def _take_frame(self, sender: Channel, message: Message) -> None:
        if isinstance(message, Frame) and self.resources.role == "decode":
            self._outbox.note(sender.after)
            self.post(message)

    def _withdraw(self, dispatcher: Channel, withdrawal: Withdraw) -> None:
        """Ends an attempt. Its transfer's pages are scrubbed only once the sender can write no more (G5).

        A sender in this process confirms that with Halted. A sender in another process may be dead, so it is fenced off
        at once: from now on, its frames for this transfer are dropped unread.
        """
        self.attempts.pop(withdrawal.holder, None)
        self.post(withdrawal)
        if self.resources.role == "decode" and not dispatcher.is_local:
            self.post(Halted(withdrawal.transfer))

    def _forget(self, channel: Channel) -> None:
        self._dispatchers = [dispatcher for dispatcher in self._dispatchers if dispatcher is not channel]
        for holder, attempt in list(self.attempts.items()):
            if attempt.dispatcher is channel:
                self._withdraw(channel, Withdraw(holder, attempt.transfer))

    def _channel_to(self, destination: Address) -> Channel:
        def on_close() -> None:
            del self._destinations[destination]
            for dispatcher in self._dispatchers:
                self._outbox.send(dispatcher, messages.Disconnected(destination.worker))

        if destination not in self._destinations:
            self._destinations[destination] = channel = self._connect(destination)
            channel.on_close = on_close
            channel.send([messages.Hello(destination.worker, from_dispatcher=False)])
        return self._destinations[destination]

    def _send_status(self, *dispatchers: Channel) -> None:
        """The status does not wait in the outbox, so that it gets through while the log cannot be written."""
        if not (remote := [dispatcher for dispatcher in dispatchers if not dispatcher.is_local]):
            return
        journal = self._outbox.journal
        summary = self.summary._replace(log_lag=journal.lag_seconds)
        for dispatcher in remote:
            others = sum(attempt.tokens for attempt in self.attempts.values() if attempt.dispatcher is not dispatcher)
            status = messages.Status(summary, self.usable_tokens, others, self.draining, self.adapter_room)
            dispatcher.send([journal.head, status])
