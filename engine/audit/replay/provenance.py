"""Follows who wrote each slot, through writes, transfers, shares, scrubs and reuse."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter

from tenure.engine.audit.records.facts import (
    MAX_RUN_PAGES,
    DeliveryFact,
    Fact,
    Kind,
    Note,
    OutcomeFact,
    PageFact,
    Record,
    RequestFact,
    WorkerFact,
)
from tenure.engine.audit.records.notes import CanaryMismatched, ChainFenced, RecheckDiffered, WorkerStopped
from tenure.engine.audit.replay import judge
from tenure.engine.audit.replay.state import (
    NOBODY_KNOWS,
    Pool,
    ReplayState,
    Response,
    Verdict,
    Writer,
    clip,
    overwrite,
    union,
)

Findings = list[tuple[int, Response]]

_REMEMBERED = 200  # about how many writers `ReplayState.lately_tainted` keeps
_SEQ_BITS = 40
_FACT = itemgetter(2)  # of a record
_EVENT = itemgetter(slice(6))  # of a page fact: its kind, worker, holder and step
# Looking up a member of an enum for each of millions of records is slow.
_SCRUB, _LEAVING = Kind.SCRUB.value, {Kind.RELEASE.value, Kind.UNSHARE.value, Kind.LOST.value}


class Provenance:
    def __init__(self, state: ReplayState, tenant_of: Callable[[int], str | None]) -> None:
        self.state = state
        self.doubted = False  # the links verify, but a checkpoint contradicts them
        self._tenant_of = tenant_of
        self._final: Findings = []
        self._keys = {
            state.writers[key].holder: key for response in state.responses.values() for key in response.writers
        }
        self._by_holder: dict[int, Callable[[PageFact, Pool, Response, int], None]] = {
            Kind.ALLOCATE: self._allocate,
            Kind.WRITE: self._write,
            Kind.READ: self._read,
            Kind.SHARE: self._share,
            Kind.COPY: self._copy,
            Kind.SEND: self._send,
            Kind.RECEIVE: self._receive,
            Kind.OPEN: self._open,
            Kind.CUT: self._cut,
            Kind.DISCARD: self._discard,
        }

    def apply(self, chain: int, records: Sequence[Record]) -> None:
        """Replays verified records. A record that makes no sense raises LookupError or ValueError."""
        origin, index = chain << _SEQ_BITS, 0
        # One event on pages that are not neighbours takes several records in a row, which are replayed together.
        for _, alike in groupby(map(_FACT, records), _EVENT):
            facts = list(alike)
            if type(facts[0]) is PageFact:
                self._event(origin + records[index][0], facts)
            else:
                for seq, _, fact in records[index : index + len(facts)]:
                    self._other(chain, origin + seq, fact)
            index += len(facts)

    def _other(self, chain: int, seq: int, fact: Fact) -> None:
        if type(fact) is RequestFact:
            self._begin(fact)
        elif type(fact) is OutcomeFact:
            if response := self.state.responses.get(fact.request):
                response.ended = True
                self._finish_if_done(fact.request, response)
        elif type(fact) is DeliveryFact:
            self._deliver(seq, fact)
        elif type(fact) is WorkerFact:
            decodes = fact.pool == "decode"
            self.state.pools[fact.worker] = Pool(chain, fact.pages, fact.page_size, fact.tenant, decodes)
        elif type(fact) is Note and fact.kind in (ChainFenced.kind, WorkerStopped.kind):
            self._close(chain)
        elif type(fact) is Note and fact.kind in (RecheckDiffered.kind, CanaryMismatched.kind) and fact.request:
            (response := self._response(fact.request)).differed = True
            self._finish_if_done(fact.request, response)

    def skip(self, records: Iterable[Record]) -> None:
        """Skips records that failed verification. Every page and running request is then in an unknown state."""
        records, self.state.damaged = list(records), True
        for _, _, fact in records:
            if type(fact) is RequestFact:
                self._begin(fact)
        self.doubt_running()
        for _, _, fact in records:
            if type(fact) is OutcomeFact and (response := self.state.responses.get(fact.request)):
                self._finish(fact.request, response)
        self.state.in_flight.clear()
        for pool in self.state.pools.values():
            pool.content = dict.fromkeys(range(pool.pages), ((0, pool.page_size, NOBODY_KNOWS, 0),))
            pool.before_open.clear()

    def doubt_running(self) -> None:
        for response in self.state.responses.values():
            judge.doubt(response)

    def take_findings(self) -> Findings:
        """The responses that have become final, and the running ones that can no longer be clean."""
        findings, self._final = self._final, []
        findings += [item for item in self.state.responses.items() if item[1].verdict is not Verdict.PENDING]
        return [(request, response) for request, response in findings if request > 0]

    def _close(self, chain: int) -> None:
        """Drops the chain's pools and every hold on them, since its workers will take no more steps."""
        pools = self.state.pools = {worker: pool for worker, pool in self.state.pools.items() if pool.chain != chain}
        for request, response in list(self.state.responses.items()):
            response.holding = {(worker, key) for worker, key in response.holding if worker in pools}
            self._finish_if_done(request, response)

    def _begin(self, fact: RequestFact) -> None:
        prompts = [fact.prompt_tokens or 0]
        with suppress(TypeError, ValueError):  # most requests have no list, and a damaged list may hold anything
            prompts = list(map(int, json.loads(fact.sequences))) if fact.sequences else prompts
        response = self.state.responses.setdefault(fact.request, Response(fact.tenant, prompts))
        if self.doubted:
            judge.doubt(response)

    def _response(self, request: int) -> Response:
        """Reopens a response that has ended. A correct engine never touches one, but replay must show if it did.

        A recheck is followed like a response that has ended, so that its slots have a writer. It gets no verdict.
        """
        if response := self.state.responses.get(request):
            return response
        response = self.state.responses[request] = Response(self._tenant_of(abs(request)), [], ended=True)
        if response.tenant is None or self.doubted or self.state.damaged:
            judge.doubt(response)
        return response

    def _deliver(self, seq: int, fact: DeliveryFact) -> None:
        response = self._response(fact.request)
        if fact.producer == fact.request:
            response.delivering.add((fact.sequence, fact.attempt))
        else:
            writers = self.state.writers
            lately = (key for key in self.state.lately_tainted if writers[key].holder == fact[1:])
            if not (key := self._keys.get(fact[1:]) or next(lately, None)):
                writers[key := seq] = Writer(*fact[1:], self._tenant_of(fact.producer))
                if len(self.state.lately_tainted) > _REMEMBERED:  # what the producer had read may have been forgotten
                    judge.doubt(response)
            response.producers.append(key)
            judge.judge_delivery(response, fact.request, writers[key])
        self._finish_if_done(fact.request, response)

    def _finish_if_done(self, request: int, response: Response) -> None:
        if response.ended and not response.holding:
            self._finish(request, response)

    def _finish(self, request: int, response: Response) -> None:
        for key in response.producers:  # a producer may have read more since its first token went astray
            judge.judge_delivery(response, request, self.state.writers[key])
        judge.judge_end(response, self.state.writers)
        # A response that `_response` reopened has no prompts, so it is not counted a second time.
        self.state.clean += response.verdict is Verdict.CLEAN and bool(response.prompts)
        self._final.append((request, self.state.responses.pop(request)))
        for key in response.writers:
            writer = self.state.writers[key]
            del self._keys[writer.holder]
            writer.shares = {}
            if writer.taints:
                self.state.lately_tainted = [*self.state.lately_tainted[-_REMEMBERED:], key]
        for transfer in response.transfers:
            self.state.in_flight.pop(transfer, None)

    def _event(self, seq: int, runs: list[PageFact]) -> None:
        """The runs have the same kind, worker, holder and step."""
        fact = runs[0]
        kind, pool = fact.kind, self.state.pools[fact.worker]
        owner = fact.request if fact.attempt >= 0 else -fact.request
        pool.step = fact.step
        for run in runs:
            if run.page_count > MAX_RUN_PAGES:
                raise ValueError("a run is longer than any that is written")
        if handle := self._by_holder.get(kind):
            response = self.state.responses.get(owner) or self._response(owner)
            if pool.tenant != response.tenant:
                pool.tenant = None
            response.dedicated = pool.tenant is not None and response.dedicated is not False
            key = self._keys.get(fact[2:5]) or self._new_writer(seq, fact, response)
            if self.state.writers[key].read_short:
                self._end_step(fact, response, key)
            for run in runs:
                handle(run, pool, response, key)
            if response.ended:
                self._finish_if_done(owner, response)
        elif kind == _SCRUB:
            for run in runs:
                for page in range(run.page, run.page + run.page_count):
                    pool.content.pop(page, None)
                    pool.before_open.pop(page, None)
                    pool.unscrubbed.pop(page, None)
        elif kind in _LEAVING:  # these events change no slot
            if key := self._keys.get(fact[2:5], 0):
                response = self.state.responses[owner]
                if self.state.writers[key].read_short and kind != Kind.LOST:  # a crash can cut a step's records short
                    self._end_step(fact, response, key)
                response.holding.discard((fact.worker, key))
                if response.ended:
                    self._finish_if_done(owner, response)
        elif kind != Kind.QUARANTINE:
            raise ValueError(f"no page event has kind {kind}")

    def _end_step(self, fact: PageFact, response: Response, key: int) -> None:
        """Ends the writer's latest step, unless `fact` is one more read of that step or is from another worker."""
        writer = self.state.writers[key]
        if fact.worker == writer.read_in[0] and (fact.kind, fact.step) != (Kind.READ, writer.read_in[1]):
            judge.judge_step_end(response, writer)

    def _new_writer(self, key: int, fact: PageFact, response: Response) -> int:
        writer = self.state.writers[key] = Writer(fact.request, fact.sequence, fact.attempt, response.tenant)
        earlier_keys = response.writers
        if fact.attempt < 0:  # the log does not say here where the prompt ends, so all of its slots inherit
            checked = self.state.responses.get(fact.request)
            earlier_keys = [*self.state.lately_tainted, *(checked.writers if checked else ())]
        for earlier in map(self.state.writers.__getitem__, earlier_keys):
            if earlier.holder[:2] == writer.holder[:2] and earlier.attempt >= 0:
                judge.inherit(writer, earlier, judge.prompt_length(response, writer.sequence))
        response.writers.append(key)
        self._keys[fact[2:5]] = key
        return key

    def _allocate(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        """Allocation changes no slot. That is why a log of allocations alone shows nothing."""
        response.holding.add((fact.worker, key))
        allocation = fact.request, fact.sequence, fact.attempt, fact.generation
        for page in range(fact.page, fact.page + fact.page_count):
            pool.unscrubbed[page] = allocation
            if not pool.decodes:  # only a prefill pool shares pages
                pool.allocated_to[page] = key

    def _write(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        writer, content, size = self.state.writers[key], pool.content, pool.page_size
        if writer.step != (fact.worker, fact.step):
            writer.step, writer.writing_from = (fact.worker, fact.step), fact.position or 0
            if pool.decodes:
                judge.judge_decode_write(response, writer, writer.writing_from)
        writer.writing_to = (fact.position or 0) + fact.slot_count
        for page, start, end, base in _pages(fact, size):
            old = content.get(page)
            if not old or end - start == size:
                content[page] = ((start, end, key, base),)
            elif old == ((0, start, key, base),):
                content[page] = ((0, end, key, base),)
            else:
                content[page] = overwrite(old, start, end, ((start, end, key, base),))

    def _open(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        """An OPEN counts as written in full until a CUT shortens it. It reads no new slots but those it writes."""
        writer = self.state.writers[key]
        pool.before_open[fact.page] = pool.content.get(fact.page, ())
        judge.judge_open(response, writer, fact.worker, fact.position or 0)
        self._write(fact, pool, response, key)
        writer.read_in, writer.reach = writer.step, writer.writing_to

    def _cut(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        writer = self.state.writers[key]
        writer.reach = (fact.position or 0) + fact.slot_count
        if (before := pool.before_open.pop(fact.page, None)) is not None:
            pool.content[fact.page] = before
            self._write(fact, pool, response, key)
            writer.step = (-1, -1)  # these slots were written by steps before the CUT's

    def _discard(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        """The slots keep their writer, because a rejected draft is still that tenant's data."""
        writer, position = self.state.writers[key], fact.position or 0
        writer.discarded = union(writer.discarded, [(position, position + fact.slot_count)])

    def _read(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        writers, position = self.state.writers, fact.position or 0
        if fact.first_slot + fact.slot_count > fact.page_count * pool.page_size:
            raise ValueError("a read has more slots than its pages")
        for page, start, end, base in _pages(fact, pool.page_size):
            content = pool.content.get(page, ())
            if not content or content[0] != (start, end, key, base) or writers[key].discarded:
                read = judge.Read(fact.worker, clip(content, start, end), range(start, end), base)
                judge.judge_read(response, writers[key], writers, read)
        judge.judge_span(response, writers[key], (fact.worker, fact.step), position, position + fact.slot_count)

    def _share(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        """Equal digests vouch only for slots written by the holder that was allocated the page, not for overwrites."""
        response.holding.add((fact.worker, key))
        if fact.digest is not None and fact.digest == fact.source_digest:
            shares = self.state.writers[key].shares
            for page, _, end, base in _pages(fact, pool.page_size):
                for _, _, writer, _ in pool.content.get(page, ()):
                    if pool.allocated_to.get(page, writer) == writer:
                        shares[writer] = max(shares.get(writer, 0), base + end)

    def _copy(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        for page, start, end, _ in _pages(fact, pool.page_size):
            copied = clip(pool.content.get((fact.source or 0) + page - fact.page, ()), start, end)
            pool.content[page] = overwrite(pool.content.get(page, ()), start, end, copied)

    def _send(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        response.transfers.add(fact.transfer or 0)
        frames = self.state.in_flight.setdefault(fact.transfer or 0, {})
        for page, start, end, base in _pages(fact, pool.page_size):
            content = pool.content.get(page, ())
            frames[base] = content if content and content[-1][1] <= end else clip(content, start, end)

    def _receive(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        """The slots keep their writer and their positions, wherever they land."""
        frames, shift = self.state.in_flight.get(fact.transfer or 0, {}), (fact.source or 0) - (fact.position or 0)
        for page, start, end, base in _pages(fact, pool.page_size):
            sent, old = frames.get(base + shift, ((start, end, NOBODY_KNOWS, 0),)), pool.content.get(page)
            if sent and sent[-1][1] > end:
                sent = clip(sent, start, end)
            pool.content[page] = overwrite(old, start, end, sent) if old else sent


def _pages(fact: PageFact, size: int) -> list[tuple[int, int, int, int]]:
    """Each page of a run, its first and end slots, and the position of its slot 0."""
    start, end, base = fact.first_slot, fact.first_slot + fact.slot_count, (fact.position or 0) - fact.first_slot
    if fact.page_count == 1:  # the usual case
        return [(fact.page, start, (size if end > size else end), base)]
    return [
        (fact.page + n, 0 if n else start, min(size, end - n * size), base + n * size) for n in range(fact.page_count)
    ]
