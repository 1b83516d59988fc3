"""The gateway's end of the protocol: it follows each sequence through its attempts, and gives them to workers.

Both workers hear of a sequence from here and never from each other, so the decode worker has its own account to check
a transfer against (G3). Losing a worker is treated like preemption: a new attempt starts elsewhere from the output so
far. That gives the same bits (G8), so the client sees only a pause.
"""

from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial

from tenure.engine.api import (
    ROLES,
    Adapter,
    Event,
    Failure,
    Holder,
    Output,
    Overloaded,
    Preempted,
    Progress,
    Rechecked,
    Rejected,
    State,
    Submission,
    Task,
    TenantPolicy,
    WorkerStatus,
    roles_of,
)
from tenure.engine.audit.records.facts import AfterFact
from tenure.engine.guards.admission import Admission, Assignment
from tenure.engine.protocol import messages
from tenure.engine.protocol.channel import Channel
from tenure.engine.protocol.messages import Message, Policies, Report
from tenure.engine.protocol.outbox import Outbox
from tenure.engine.scheduling.backlog import Backlog, Queued
from tenure.engine.scheduling.lifecycle import Lifecycle
from tenure.engine.scheduling.rechecks import Recheck, RecheckQueue, watched
from tenure.engine.scheduling.routing import Peer, Router

_PATIENCE_SECONDS = 90  # how long a sequence may wait for a reachable worker before it fails
_MOST_LOSSES = 5  # a sequence fails once it has lost this many workers in a row, since it may be what kills them
_LEAST_PARTS = 4  # one tenant's inputs to an embedding model take at most one of these parts of `max_requests`

_Key = tuple[int, int]  # a request, and one of its sequences


@dataclass(eq=False, slots=True)
class _Sequence:
    assignment: Assignment  # its present attempt
    notify: Callable[[Event], None]
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    generated: list[int] = field(default_factory=list)
    decode: Peer | None = None  # a request that ends at prefill has none
    prefill: Peer | None = None  # set until the attempt's first token arrives
    heard: AfterFact | None = (
        None  # how far the chain of the worker that gives its output was durable at its latest report
    )
    losses: int = 0
    recheck: Recheck | None = None


class Dispatcher:
    """This is the `Engine` that the gateway sees. A transport gives it channels to workers, and a tick each second."""

    def __init__(
        self,
        admission: Admission,
        router: Router,
        outbox: Outbox,
        mint_id: Callable[[], int],
        max_requests: int,
        task: Task,
    ) -> None:
        self.window = admission.window
        self.router = router
        self.rechecks = RecheckQueue(router, self._send)
        self._admission = admission
        self._outbox = outbox
        self._mint_id = mint_id
        self._max_requests = max_requests
        self._task = task
        self._backlog = Backlog()
        self._policies = Policies({})
        self._sequences: dict[_Key, _Sequence] = {}
        self._by_tenant: dict[str, dict[_Key, _Sequence]] = {}  # the same, for each tenant that has any
        self._unplaced: dict[_Sequence, int] = {}  # sequences with no worker yet, and the seconds that each has waited

    def __len__(self) -> int:
        return len(self._sequences)

    def demand(self) -> dict[str, float]:
        """The weight of each tenant that has a sequence here."""
        policies, default = self._policies.by_tenant, TenantPolicy()
        return {tenant: policies.get(tenant, default).weight for tenant in self._by_tenant}

    def submit(
        self,
        submissions: Sequence[Submission],
        notify: Callable[[Event], None],
        on_recheck: Callable[[Rechecked], None] | None = None,
    ) -> bool:
        admitted = self._admission.admit_all(submissions)
        for adapter, tenant in {(sequence.adapter, sequence.tenant) for sequence in admitted if sequence.adapter}:
            self._admission.check_adapter(adapter, tenant, self.router.adapter_room(tenant))
        queued = [Queued(sequence, notify, on_recheck) for sequence in admitted]
        if self._task != "generate":
            self._add_to_backlog(queued)
            return True
        if is_due := any(sequence.max_tokens or sequence.sampling.score_prompt for sequence in admitted):
            self._enqueue(queued)
        return is_due

    def cancel(self, request: int, sequence: int) -> None:
        if found := self._sequences.get((request, sequence)):
            self._withdraw(found)
            self._end(found, State.CANCELLED)
        else:
            self._backlog.remove(request, sequence)

    def interrupt(self, code: str, detail: str, tenants: frozenset[str] | None = None) -> None:
        for tenant in [tenant for tenant in self._by_tenant if tenants is None or tenant in tenants]:
            while queued := self._backlog.take(tenant):
                queued.notify(Failure(Holder(queued.admitted.request, queued.admitted.sequence, 0), code, detail))
            for sequence in list(self._by_tenant[tenant].values()):
                self._fail(sequence, Failure(sequence.assignment.holder, code, detail))
        self.rechecks.forget(tenants)

    def set_policies(self, policies: Mapping[str, TenantPolicy]) -> None:
        self._policies = Policies(policies)
        self._tell(self.router.reachable(), self._policies)

    def purge(self) -> None:
        self._tell(self.router.reachable(), messages.Purge())

    def forget_adapters(self, adapters: Collection[Adapter]) -> None:
        self._tell(self.router.reachable(), messages.ForgetAdapters(tuple(adapters)))

    def obstacle(self) -> str | None:
        for pool in roles_of(self._task):
            sizes = [peer.status.usable_tokens for peer in self.router.open_to(None, pool) if peer.status]
            if not sizes:
                return f"no {pool} worker can be reached"
            if max(sizes) < self.window:
                return f"the {pool} pool has {max(sizes)} usable tokens, and the window is {self.window}"
        return None

    def workers(self) -> list[WorkerStatus]:
        summaries = (peer.status.summary for peer in self.router.peers.values() if peer.status and not peer.refused)
        return sorted(summaries, key=lambda summary: (ROLES.index(summary.pool), summary.name))

    def attach(self, peer: Peer, channel: Channel) -> None:
        """Connects a worker through `channel`. It is given sequences only once it has answered with its status."""
        if peer.channel:
            channel.head = peer.channel.head  # so that no checkpoint signs an older head than the last one did
        channel.on_message, channel.on_close = partial(self.receive, peer), partial(self._lose, peer)
        peer.channel = channel
        channel.send([messages.Hello(peer.address.worker, from_dispatcher=True)])

    def receive(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Report):
            request, number, attempt, is_recheck = message.holder
            sequence = self._sequences.get((request, number))
            # A report about an attempt that has ended is dropped.
            if is_recheck:
                self.rechecks.receive(peer, message)
            elif sequence and sequence.assignment.attempt == attempt and peer in (sequence.decode, sequence.prefill):
                self._follow(sequence, peer, message)
        elif isinstance(message, messages.Status):
            is_new, peer.status = peer.status is None, message
            if is_new:
                self._tell([peer], self._policies)
                for sequence in list(self._unplaced):
                    self._place(sequence)
        elif isinstance(message, messages.Disconnected):
            self.router.avoid(prefill=peer.address.worker, decode=message.worker)
            decode = self.router.peers.get(message.worker)
            self._move(lambda sequence: sequence.prefill is peer and sequence.decode is decode)

    def tick(self) -> None:
        self.router.tick()
        self.rechecks.tick()
        for sequence, seconds in list(self._unplaced.items()):
            self._unplaced[sequence] = seconds + 1
            if seconds < _PATIENCE_SECONDS:
                self._place(sequence)
            else:
                self._give_up(sequence, f"no worker could be reached for {_PATIENCE_SECONDS} s")

    def _enqueue(self, sequences: Sequence[Queued]) -> None:
        """Every worker's queue holds only sequences that are counted here, so this limit bounds all of those queues."""
        if len(sequences) > self._max_requests:
            raise Rejected("too_many_choices", f"This server runs at most {self._max_requests} sequences at once.")
        tenant = sequences[0].admitted.tenant
        if not self._has_room(tenant, len(sequences), len(self._sequences), self._by_tenant):
            raise self._overloaded()
        for queued in sequences:
            self._start(queued)

    def _add_to_backlog(self, inputs: Sequence[Queued]) -> None:
        """A request that waits there counts once against the limit, however many inputs it has."""
        first = inputs[0].admitted
        if not self._has_room(first.tenant, 1, len(self._backlog), self._backlog.by_tenant):
            raise self._overloaded()
        self._backlog.add(first.tenant, first.request, inputs)
        self._start_from_backlog(first.tenant)

    def _start_from_backlog(self, tenant: str) -> None:
        """A tenant with a backlog always has an input running, whose end starts the next."""
        most = self._max_requests / max(_LEAST_PARTS, len(self._by_tenant))
        while len(self._by_tenant.get(tenant, ())) < most and (queued := self._backlog.take(tenant)):
            self._start(queued)

    def _start(self, queued: Queued) -> None:
        admitted = watched(queued.admitted) if queued.on_recheck else queued.admitted
        key = admitted.request, admitted.sequence
        sequence = _Sequence(Assignment(admitted, 0, self._mint_id()), queued.notify)
        sequence.recheck = Recheck(admitted, queued.on_recheck) if queued.on_recheck else None
        self._sequences[key] = self._by_tenant.setdefault(admitted.tenant, {})[key] = sequence
        self._begin_attempt(sequence)

    def _has_room(self, tenant: str, more: int, total: int, by_tenant: Mapping[str, Sized]) -> bool:
        """Whether the tenant may add `more` to the `total`. No tenant is refused because of another tenant's backlog.

        A tenant that stays within an even part of the limit is admitted past the limit, up to twice the limit in all.
        """
        if total + more <= self._max_requests:
            return True
        even_part = self._max_requests / (len(by_tenant) + (tenant not in by_tenant))
        return len(by_tenant.get(tenant, ())) + more <= even_part and total + more <= 2 * self._max_requests

    def _overloaded(self) -> Overloaded:
        return Overloaded(f"The server already has its limit of {self._max_requests} requests.")

    def _follow(self, sequence: _Sequence, peer: Peer, report: Report) -> None:
        if peer is (sequence.decode or sequence.prefill) and peer.channel and peer.channel.head:
            sequence.heard = peer.channel.after
        match report:
            case Output():
                if sequence.prefill:  # this is the attempt's first token
                    self._outbox.note(sequence.heard)
                    sequence.prefill.tokens -= sequence.assignment.tokens
                    sequence.prefill, sequence.losses = None, 0
                sequence.generated.append(report.sample.token)
                if sequence.recheck:
                    sequence.recheck.note(report.sample)
                sequence.notify(report)
                if report.finish:
                    self._outbox.note(sequence.heard if sequence.recheck else None)  # the recheck comes after this
                    self._leave_workers(sequence)
                    self._end(sequence, State.FINISHED)
            case Progress():
                if sequence.lifecycle.allows(report.state):
                    sequence.lifecycle.move(report.state)
                    sequence.notify(report)
            case messages.Reserved():
                self._outbox.note(sequence.heard)
                if not self._start_prefill(sequence, peer):
                    self._retry(sequence)  # it must not hold decode pages while it waits for a prefill worker
            case Preempted():
                self._retry(sequence)
            case Failure():
                self._fail(sequence, report)

    def _begin_attempt(self, sequence: _Sequence) -> None:
        sequence.notify(Progress(sequence.assignment.holder, State.QUEUED))
        self._unplaced[sequence] = 0
        if sequence.losses < 2:  # after repeated losses, wait for the next tick, to learn which workers have died
            self._place(sequence)

    def _place(self, sequence: _Sequence) -> None:
        request = sequence.assignment.request
        if request.ends_at_prefill:
            if self._start_prefill(sequence, None):
                del self._unplaced[sequence]
        elif decode := self.router.choose_decode(request):
            del self._unplaced[sequence]
            sequence.decode = decode
            if sequence.recheck:
                sequence.recheck.processors.add(decode.processor)
            decode.tokens += sequence.assignment.tokens
            self._send(decode, sequence.assignment)

    def _start_prefill(self, sequence: _Sequence, decode: Peer | None) -> bool:
        if prefill := self.router.choose_prefill(sequence.assignment.request, decode):
            sequence.prefill = prefill
            if sequence.recheck:
                sequence.recheck.workers.add(prefill)
                sequence.recheck.processors.add(prefill.processor)
            prefill.tokens += sequence.assignment.tokens
            self._send(
                prefill, messages.Prefill(sequence.assignment, decode.address) if decode else sequence.assignment
            )
        return prefill is not None

    def _retry(self, sequence: _Sequence) -> None:
        self._withdraw(sequence)
        sequence.lifecycle.move(State.QUEUED)
        last = sequence.assignment
        sequence.assignment = Assignment(last.request, last.attempt + 1, self._mint_id(), tuple(sequence.generated))
        self._begin_attempt(sequence)

    def _lose(self, peer: Peer) -> None:
        peer.status = None
        self.rechecks.lose(peer)
        self._move(lambda sequence: peer in (sequence.decode, sequence.prefill))

    def _move(self, is_stranded: Callable[[_Sequence], bool]) -> None:
        for sequence in list(filter(is_stranded, self._sequences.values())):
            sequence.losses += 1
            if sequence.losses < _MOST_LOSSES:
                self._retry(sequence)
            else:
                self._give_up(sequence, f"it lost {_MOST_LOSSES} workers in a row")

    def _give_up(self, sequence: _Sequence, detail: str) -> None:
        self._fail(sequence, Failure(sequence.assignment.holder, "worker_unavailable", detail))

    def _fail(self, sequence: _Sequence, failure: Failure) -> None:
        self._withdraw(sequence)
        self._end(sequence, State.FAILED)
        sequence.notify(failure)

    def _withdraw(self, sequence: _Sequence) -> None:
        self._outbox.note(sequence.heard)
        for peer in self._leave_workers(sequence):
            self._send(peer, messages.Withdraw(sequence.assignment.holder, sequence.assignment.transfer))

    def _leave_workers(self, sequence: _Sequence) -> list[Peer]:
        peers = [peer for peer in (sequence.decode, sequence.prefill) if peer]
        for peer in peers:
            peer.tokens -= sequence.assignment.tokens
        sequence.decode = sequence.prefill = sequence.heard = None
        self._unplaced.pop(sequence, None)
        return peers

    def _end(self, sequence: _Sequence, state: State) -> None:
        sequence.lifecycle.move(state)
        key, tenant = sequence.assignment.holder[:2], sequence.assignment.request.tenant
        del self._sequences[key], self._by_tenant[tenant][key]
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]
        if sequence.recheck and sequence.generated and state is not State.FAILED:
            self.rechecks.add(sequence.recheck)
        if tenant in self._backlog.by_tenant:
            self._start_from_backlog(tenant)

    def _send(self, peer: Peer, message: Message) -> None:
        if peer.channel:
            self._outbox.send(peer.channel, message)

    def _tell(self, peers: Sequence[Peer], message: Policies | messages.Purge | messages.ForgetAdapters) -> None:
        """These messages depend on nothing that this process logs, so they do not wait in the outbox."""
        for channel in filter(None, (peer.channel for peer in peers)):
            channel.send([message])
