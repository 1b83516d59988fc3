"""Follows who wrote each slot, through writes, transfers, shares, scrubs and reuse."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter

from tenure.engine.audit.records.core_notes import PoolDeclared
from tenure.engine.audit.records.facts import (
    MAX_RUN_PAGES,
    TIERS,
    DeliveryFact,
    Fact,
    Kind,
    Note,
    OutcomeFact,
    PageFact,
    PoolFact,
    Record,
    RequestFact,
    Rule,
    is_recheck,
)
from tenure.engine.audit.records.notes import (
    AdapterRequested,
    CanaryMismatched,
    ChainFenced,
    RecheckDiffered,
    WorkerStopped,
)
from tenure.engine.audit.records.older import FIRST_CACHE_GROUP
from tenure.engine.audit.replay import adapters, judge, tier_runs, transfers
from tenure.engine.audit.replay.state import (
    NOBODY_KNOWS,
    Pool,
    Reading,
    ReplayState,
    Response,
    Verdict,
    Writer,
    clip,
    overwrite,
    union,
)
from tenure.engine.audit.replay.transfers import pages_of

Findings = list[tuple[int, Response]]

_REMEMBERED = 200  # about how many writers `ReplayState.lately_tainted` keeps
_SEQ_BITS = 40
_FACT = itemgetter(2)  # of a record
_EVENT = itemgetter(slice(6))  # of a page fact: its kind, pool, holder and step
# Looking up a member of an enum for each of millions of records is slow.
_STATE, _SCRUB, _LOST = Rule.STATE, Kind.SCRUB.value, Kind.LOST.value
_ADAPTER = Rule.ADAPTER
_WRITING = {Kind.WRITE.value, Kind.OPEN.value}
_WHOLE = Rule.WHOLE
_LEAVING = {Kind.RELEASE.value, Kind.UNSHARE.value, Kind.LOST.value}
_FILLING = {Kind.ALLOCATE.value, Kind.RECEIVE.value}
_UNSEEN = {Kind.QUARANTINE.value, Kind.RELEASE_SOME.value, Kind.UNSHARE_SOME.value}  # they change no slot and no hold


class Provenance:
    def __init__(self, state: ReplayState, tenant_of: Callable[[int], str | None]) -> None:
        self.state = state
        self.doubted = False  # the links verify, but a checkpoint contradicts them
        self._tenant_of = tenant_of
        self._final: Findings = []
        self._keys = {state.writers[key].holder: key for _, response in state.running for key in response.writers}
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
        of_states = {Kind.READ: self._read_state, Kind.WRITE: self._write_state, Kind.OPEN: self._write_state}
        self._by_state_holder = self._by_holder | of_states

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
        elif type(fact) is PoolFact:
            decodes = fact.pool == "decode"
            self.state.pools[fact.worker] = Pool(
                chain, fact.pages, fact.page_size, fact.tenant, decodes, FIRST_CACHE_GROUP, is_tier=fact.pool in TIERS
            )
        elif type(fact) is Note and fact.kind == PoolDeclared.kind:
            declared = PoolDeclared.parse(fact.detail)
            pool = self.state.pools[declared.pool]
            pool.group, pool.rule, pool.window = declared.name, declared.rule, declared.window
        elif type(fact) is Note and fact.kind == AdapterRequested.kind and fact.request:
            if response := self.state.responses.get(fact.request):
                response.adapter = AdapterRequested.of(json.loads(fact.detail)).digest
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
        self.state.offloads.clear()
        for pool in self.state.pools.values():
            pages = range(0 if pool.is_tier else pool.pages)
            pool.runs = [run._replace(content=()) for run in pool.runs]
            pool.content = dict.fromkeys(pages, ((0, pool.page_size, NOBODY_KNOWS, 0),))
            pool.before_open.clear()
            pool.adapter_pages.clear()

    def doubt_running(self) -> None:
        for _, response in self.state.running:
            judge.doubt(response)

    def take_findings(self) -> Findings:
        """The responses that have become final, and the running ones that can no longer be clean."""
        findings, self._final = self._final, []
        return findings + [item for item in self.state.responses.items() if item[1].verdict is not Verdict.PENDING]

    def _close(self, chain: int) -> None:
        """Drops the chain's pools and every hold on them, since its workers will take no more steps."""
        pools = self.state.pools = {number: pool for number, pool in self.state.pools.items() if pool.chain != chain}
        for transfer in [transfer for transfer, one in self.state.offloads.items() if one.pool not in pools]:
            transfers.end_offload(self.state, transfer)
        for request, response in self.state.running:
            response.holding = {(number, key) for number, key in response.holding if number in pools}
            self._finish_if_done(request, response)

    def _begin(self, fact: RequestFact) -> None:
        prompts = [fact.prompt_tokens if isinstance(fact.prompt_tokens, int) else 0]  # a damaged one may be text
        with suppress(TypeError, ValueError):  # most requests have no list, and a damaged list may hold anything
            prompts = list(map(int, json.loads(fact.sequences))) if fact.sequences else prompts
        response = self.state.responses.setdefault(fact.request, Response(fact.tenant, prompts))
        if self.doubted:
            judge.doubt(response)

    def _response(self, request: int, *, is_recheck: bool = False) -> Response:
        """Reopens a response that has ended. A correct engine never touches one, but replay must show if it did.

        A recheck is followed like a response that has ended.
        """
        running = self.state.rechecks if is_recheck else self.state.responses
        if response := running.get(request):
            return response
        response = running[request] = Response(self._tenant_of(request), [], ended=True)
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
        if self.state.rechecks.get(request) is response:
            del self.state.rechecks[request]
        else:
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
        """The runs have the same kind, pool, holder and step."""
        fact = runs[0]
        kind, pool = fact.kind, self.state.pools[fact.worker]
        pool.step = fact.step
        for run in runs:
            if run.page_count > MAX_RUN_PAGES:
                raise ValueError("a run is longer than any that is written")
        if fact.transfer in self.state.offloads or (pool.is_tier and kind in _FILLING):
            for run in runs:
                transfers.offload(self.state, run, pool)
        elif pool.rule is _ADAPTER and kind in (Kind.ALLOCATE, Kind.WRITE, Kind.SHARE, Kind.READ):
            self._adapter_event(seq, runs, pool)
        elif handle := (self._by_state_holder if pool.rule is _STATE else self._by_holder).get(kind):
            response, key = self._holder(seq, fact, pool)
            readings = self.state.writers[key].readings
            if (readings.get(pool.group) or readings.setdefault(pool.group, Reading())).read_short:
                self._end_step(fact, pool, response, key)
            for run in runs:
                handle(run, pool, response, key)
            if response.adapter and kind in _WRITING and pool.decodes not in self.state.writers[key].adapted:
                judge.judge_without_adapter(response, self.state.writers[key])
            if response.ended:
                self._finish_if_done(fact.request, response)
        elif kind == _SCRUB and pool.is_tier:
            for run in runs:
                tier_runs.clear(pool, run.page, run.page + run.page_count)
        elif kind == _SCRUB:
            for run in runs:
                for page in range(run.page, run.page + run.page_count):
                    pool.content.pop(page, None)
                    pool.before_open.pop(page, None)
                    pool.unscrubbed.pop(page, None)
                    pool.adapter_pages.pop(page, None)
        elif kind in _LEAVING:  # these events change no slot
            if key := self._keys.get(fact[2:5], 0):
                response = self._response(fact.request, is_recheck=fact.is_recheck)
                if kind != _LOST:  # a crash can cut a step's records short
                    self._end_step(fact, pool, response, key)
                response.holding.discard((fact.worker, key))
                self._finish_if_done(fact.request, response)
        elif kind not in _UNSEEN:
            raise ValueError(f"no page event has kind {kind}")

    def _holder(self, seq: int, fact: PageFact, pool: Pool) -> tuple[Response, int]:
        """The response that has touched the pool, and the key of its writer."""
        response = self._response(fact.request, is_recheck=fact.is_recheck)
        if pool.tenant != response.tenant:
            pool.tenant = None
        response.dedicated = pool.tenant is not None and response.dedicated is not False
        return response, self._keys.get(fact[2:5]) or self._new_writer(seq, fact, response)

    def _adapter_event(self, seq: int, runs: list[PageFact], pool: Pool) -> None:
        for run in runs:
            if run.kind == Kind.WRITE:
                adapters.write(run, pool)
                continue
            response, key = self._holder(seq, run, pool)
            if run.kind == Kind.ALLOCATE:
                self._allocate(run, pool, response, key)
            elif run.kind == Kind.SHARE:
                response.holding.add((run.worker, key))
            else:
                adapters.read(run, pool, response, self.state.writers[key])
            self._finish_if_done(run.request, response)

    def _end_step(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        """Ends the writer's latest step, unless `fact` is one more read of that step or is from another pool."""
        writer = self.state.writers[key]
        if (reading := writer.readings.get(pool.group)) and reading.read_short:
            number, step = reading.read_in
            if fact.worker == number and (fact.kind, fact.step) != (Kind.READ, step):
                judge.judge_step_end(response, writer, reading)

    def _new_writer(self, key: int, fact: PageFact, response: Response) -> int:
        writer = self.state.writers[key] = Writer(fact.request, fact.sequence, fact.attempt, response.tenant)
        earlier_keys = response.writers if fact.attempt else []  # a request may have thousands of first attempts
        if fact.is_recheck:  # the log does not say here where the prompt ends, so all of its slots inherit
            checked = self.state.responses.get(fact.request)
            earlier_keys = [*self.state.lately_tainted, *(checked.writers if checked else ())]
        for earlier in map(self.state.writers.__getitem__, earlier_keys):
            if earlier.holder[:2] == writer.holder[:2] and not is_recheck(earlier.attempt):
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
            if not pool.decodes:  # a decode pool shares no page
                pool.allocated_to[page] = key

    def _write(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        writer, content, size = self.state.writers[key], pool.content, pool.page_size
        reading = writer.readings[pool.group]
        if reading.step != (fact.worker, fact.step):
            reading.step, writer.writing_from = (fact.worker, fact.step), fact.position or 0
            if pool.decodes:
                judge.judge_decode_write(response, writer, writer.writing_from)
            elif pool.rule is _WHOLE:
                judge.judge_whole_write(response, writer, writer.writing_from)
        reading.writing_to = (fact.position or 0) + fact.slot_count
        for page, start, end, base in pages_of(fact, size):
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
        reading = writer.readings[pool.group]
        pool.before_open[fact.page] = pool.content.get(fact.page, ())
        judge.judge_open(response, writer, reading, fact.worker, fact.position or 0)
        self._write(fact, pool, response, key)
        reading.read_in, reading.reach = reading.step, reading.writing_to

    def _cut(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        reading = self.state.writers[key].readings[pool.group]
        reading.reach = (fact.position or 0) + fact.slot_count
        if (before := pool.before_open.pop(fact.page, None)) is not None:
            pool.content[fact.page] = before
            self._write(fact, pool, response, key)
            reading.step = (-1, -1)  # these slots were written by steps before the CUT's

    def _discard(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        """The slots keep their writer, because a rejected draft is still that tenant's data."""
        writer, position = self.state.writers[key], fact.position or 0
        writer.discarded = union(writer.discarded, [(position, position + fact.slot_count)])

    def _read(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        writers, position = self.state.writers, fact.position or 0
        if fact.first_slot + fact.slot_count > fact.page_count * pool.page_size:
            raise ValueError("a read has more slots than its pages")
        for page, start, end, base in pages_of(fact, pool.page_size):
            content = pool.content.get(page, ())
            if not content or content[0] != (start, end, key, base) or writers[key].discarded:
                read = judge.Read(fact.worker, clip(content, start, end), range(start, end), base)
                judge.judge_read(response, writers[key], writers, read)
        reader, span = writers[key], range(position, position + fact.slot_count)
        step, first = (fact.worker, fact.step), pool.first_read(reader.writing_from)
        judge.judge_span(response, reader, reader.readings[pool.group], step, span, first=first)

    def _read_state(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        """A step reads its state before it writes anything there, so the read says where the step starts."""
        writers = self.state.writers
        writers[key].writing_from = start = 0 if fact.position is None else fact.position + 1
        if pool.decodes:
            judge.judge_decode_write(response, writers[key], start)
        read = judge.Read(fact.worker, pool.content.get(fact.page, ()), range(1), fact.position or 0, is_state=True)
        (judge.judge_read if start else judge.judge_first_state)(response, writers[key], writers, read)
        writers[key].readings[pool.group].read_in = fact.worker, fact.step

    def _write_state(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        """An OPEN follows its step's READ. A WRITE only says how far the steps under an OPEN have come."""
        reading, position = self.state.writers[key].readings[pool.group], fact.position or 0
        if fact.kind == Kind.OPEN and reading.read_in != (fact.worker, fact.step):
            judge.doubt_from(response, self.state.writers[key], 0)
        pool.content[fact.page] = ((0, 1, key, position),)
        reading.reach = position + 1

    def _share(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        """Equal digests vouch only for slots written by the holder that was allocated the page, not for overwrites."""
        response.holding.add((fact.worker, key))
        if fact.digest is not None and fact.digest == fact.source_digest:
            shares = self.state.writers[key].shares
            for page, _, end, base in pages_of(fact, pool.page_size):
                content, allocated_to = transfers.held_in(pool, page, fact.generation)
                for _, _, writer, _ in content:
                    if allocated_to in (None, writer):
                        shares[writer] = max(shares.get(writer, 0), base + end)

    def _copy(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        for page, start, end, _ in pages_of(fact, pool.page_size):
            copied = clip(pool.content.get((fact.source or 0) + page - fact.page, ()), start, end)
            pool.content[page] = overwrite(pool.content.get(page, ()), start, end, copied)

    def _send(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        response.transfers.add(fact.transfer or 0)
        transfers.send(self.state, fact, pool)

    def _receive(self, fact: PageFact, pool: Pool, response: Response, key: int) -> None:
        transfers.receive(self.state, fact, pool, key)
