"""The dispatcher's side of rechecks: it has a prefill worker compute a finished sequence again, and compares.

Output is a function of the request alone (G8), so any difference is a fault, and perhaps one that the log cannot show.
A recheck uses the ids of the sequence that it checks, and has attempts of its own. Its content is never stored.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from tenure.engine.api import Failure, Holder, Preempted, Rechecked, Sample
from tenure.engine.guards.admission import Admitted, Assignment
from tenure.engine.protocol.messages import Message, Recomputed, Report, Score, Withdraw, score_of
from tenure.engine.scheduling.routing import Peer, Processor, Router

_LONGEST_WAIT_SECONDS = 300  # a recheck that no worker has taken by then is skipped, and its content is forgotten
OTHER_PROCESSOR_SECONDS = 10  # how long a recheck waits for a busy worker with another kind of processor
_MOST_WAITING_TOKENS = 4_000_000
_MOST_ATTEMPTS = 3


@dataclass(eq=False, slots=True)
class Recheck:
    """What is remembered of a watched sequence."""

    request: Admitted
    report: Callable[[Rechecked], None]
    served: list[Score] = field(default_factory=list)  # the prompt's scores, if they were asked for, then the output
    output_tokens: int = 0
    workers: set[Peer] = field(default_factory=set)  # the prefill workers that computed it
    processors: set[Processor] = field(default_factory=set)  # of those, and of its decode workers
    attempt: int = 0  # the one that is running, or is to run next
    since: int = 0

    def note(self, sample: Sample) -> None:
        self.served += map(score_of, (*sample.prompt, sample))
        self.output_tokens += 1

    def likeness(self, peer: Peer) -> int:
        """How much the worker's processor has in common with those that computed the sequence, from 0 to 2."""
        has_same_name = any(peer.processor.name == used.name for used in self.processors)
        return has_same_name + any(peer.processor.instruction_set == used.instruction_set for used in self.processors)

    @property
    def tokens(self) -> int:
        return len(self.request.prompt) + self.output_tokens

    @property
    def holder(self) -> Holder:
        return Holder(self.request.request, self.request.sequence, self.attempt, is_recheck=True)


def watched(request: Admitted) -> Admitted:
    """Also asks for each token's log-probability, which shows a fault that is too small to change the token."""
    return replace(
        request, is_watched=True, sampling=replace(request.sampling, logprobs=request.sampling.logprobs or 0)
    )


class RecheckQueue:
    """Tenants take turns, so none can keep another's responses from being checked. A worker gets one at a time."""

    def __init__(self, router: Router, send: Callable[[Peer, Message], None]) -> None:
        self._router = router
        self._send = send
        self._waiting = OrderedDict[str, deque[Recheck]]()
        self._waiting_tokens = 0
        self._running: dict[Peer, Recheck] = {}
        self._now = 0

    def __len__(self) -> int:
        return len(self._running) + sum(map(len, self._waiting.values()))

    def add(self, recheck: Recheck) -> None:
        recheck.since = self._now
        self._waiting.setdefault(recheck.request.tenant, deque()).append(recheck)
        self._waiting_tokens += recheck.tokens
        while self._waiting_tokens > _MOST_WAITING_TOKENS:
            _skip(self._take(max(self._waiting, key=lambda tenant: len(self._waiting[tenant]))))
        self._start()

    def receive(self, peer: Peer, report: Report) -> None:
        if not (recheck := self._running.get(peer)) or recheck.holder != report.holder:
            return
        del self._running[peer]
        match report:
            case Recomputed():
                recheck.report(_compared(recheck, report.scores, peer))
            case Preempted():
                self._retry(recheck)
            case Failure():
                recheck.report(Rechecked(recheck.request.sequence, "skipped", failure=report))
        self._start()

    def lose(self, peer: Peer) -> None:
        if recheck := self._running.pop(peer, None):
            self._retry(recheck)

    def tick(self) -> None:
        self._now += 1
        for tenant in list(self._waiting):
            while tenant in self._waiting and self._now - self._waiting[tenant][0].since > _LONGEST_WAIT_SECONDS:
                _skip(self._take(tenant))
        self._start()

    def forget(self, tenants: Collection[str] | None) -> None:
        """Drops the rechecks of `tenants`, or all of them if `tenants` is None."""
        for tenant in [tenant for tenant in self._waiting if tenants is None or tenant in tenants]:
            while tenant in self._waiting:
                _skip(self._take(tenant))
        for peer, recheck in list(self._running.items()):
            if tenants is None or recheck.request.tenant in tenants:
                self._send(peer, Withdraw(recheck.holder, transfer=0))
                _skip(self._running.pop(peer))

    def _start(self) -> None:
        for tenant in list(self._waiting):
            if tenant in self._waiting and (peer := self._worker_for(self._waiting[tenant][0])):
                recheck = self._running[peer] = self._take(tenant)
                self._send(peer, _assignment(recheck))

    def _worker_for(self, recheck: Recheck) -> Peer | None:
        """Prefers another kind of processor, and then a worker that has not computed the sequence.

        The wait for another kind is short, or a cluster's one odd worker would have to do all of its rechecks.
        Content never leaves a tenant's own workers.
        """
        owners = {peer.tenant for peer in recheck.workers}
        peers = [peer for peer in self._router.open_to(recheck.request.tenant, "prefill") if peer.tenant in owners]
        others = [peer for peer in peers if peer not in recheck.workers] or peers
        idle = [peer for peer in others if peer not in self._running]
        if idle and self._now - recheck.since < OTHER_PROCESSOR_SECONDS:
            least = min(map(recheck.likeness, others))
            idle = [peer for peer in idle if recheck.likeness(peer) == least]
        return min(idle, key=lambda peer: (recheck.likeness(peer), peer.load), default=None)

    def _take(self, tenant: str) -> Recheck:
        queue = self._waiting.pop(tenant)
        recheck = queue.popleft()
        if queue:
            self._waiting[tenant] = queue
        self._waiting_tokens -= recheck.tokens
        return recheck

    def _retry(self, recheck: Recheck) -> None:
        recheck.attempt += 1
        if recheck.attempt < _MOST_ATTEMPTS:
            self.add(recheck)
        else:
            _skip(recheck)


def _assignment(recheck: Recheck) -> Assignment:
    """The last token is left out, since nothing was computed from it."""
    output = tuple(token for token, _, _ in recheck.served[-recheck.output_tokens : -1])
    return Assignment(recheck.request, recheck.attempt, transfer=0, generated=output, is_recheck=True)


def _skip(recheck: Recheck) -> None:
    recheck.report(Rechecked(recheck.request.sequence, "skipped"))


def _compared(recheck: Recheck, computed: Collection[Score], peer: Peer) -> Rechecked:
    """Only a value that differs is a fault. A recheck that ends early, as when its grammar gives up, proves nothing."""
    sequence, worker = recheck.request.sequence, peer.status.summary.name if peer.status else None
    for index, (served, again) in enumerate(zip(recheck.served, computed, strict=False)):
        if repr(served) != repr(again):  # as text, because NaN is not equal to itself
            return Rechecked(sequence, "differed", worker, max(0, index + recheck.output_tokens - len(recheck.served)))
    return Rechecked(sequence, "matched" if len(computed) == len(recheck.served) else "skipped", worker)
