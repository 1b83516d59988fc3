"""Reads a group's chains link by link, verifies each link, and feeds its records to `Provenance`.

A link waits until the records of other chains that it comes after (see AfterFact) have been replayed. The order depends
neither on clocks nor on when commits became visible.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import Connection, select

from tenure.engine.audit.archive.reader import Archive, LogReader
from tenure.engine.audit.log.store import Link
from tenure.engine.audit.log.tables import stored_requests as requests
from tenure.engine.audit.records.chain import extend
from tenure.engine.audit.records.core_notes import RankDigests
from tenure.engine.audit.records.facts import AfterFact, Head, Note, PageFact, Record
from tenure.engine.audit.records.versions import LINK_VERSION
from tenure.engine.audit.replay.chain_group import ChainGroup
from tenure.engine.audit.replay.provenance import Findings, Provenance
from tenure.engine.audit.replay.state import ReplayState

_BATCH_RECORDS = 20_000
_PAGES_PER_BATCH = 10_000
_MOST_PROBLEMS = 100


class _LoadedLink(NamedTuple):
    link: Link
    records: Sequence[Record]
    fault: str | None
    afters: list[AfterFact]


class Follower:
    def __init__(
        self,
        doubts: Mapping[int, int],
        heads: Sequence[Head] = (),
        state: ReplayState | None = None,
        problems: Sequence[str] = (),
        archive: Archive | None = None,
    ) -> None:
        """`doubts` gives, for a chain that a checkpoint contradicts, the last record that is not in doubt."""
        self.heads = {head.chain: head for head in heads}
        self.state = state or ReplayState()
        self.problems = list(problems)
        self.waits: list[str] = []  # why the last `advance` stopped short of the group's ends, if it did
        self.doubts = doubts
        self._reader = LogReader(archive)
        self._ahead = defaultdict[int, deque[_LoadedLink]](deque)

    def jump(self, heads: Sequence[Head], state: ReplayState, problems: Sequence[str]) -> None:
        """Continues from a later place, which another replay reached with this state and these problems."""
        self.heads, self.state = {head.chain: head for head in heads}, state
        self.problems = [*self.problems, *problems][:_MOST_PROBLEMS]
        self._ahead.clear()

    def advance(self, connection: Connection, group: ChainGroup) -> Findings | None:
        """Replays one more batch of records, up to the group's ends. Returns None if no link is ready."""
        tenants = select(requests.c.tenant)
        provenance = Provenance(self.state, lambda key: connection.scalar(tenants.where(requests.c.request == key)))
        # After each batch the whole state is pruned and stored, so a larger state gets a larger batch.
        batch = _BATCH_RECORDS * (1 + sum(len(pool.content) for pool in self.state.pools.values()) // _PAGES_PER_BATCH)
        before = taken = 0
        self._note_doubt(provenance)
        while True:
            self.waits = []
            for chain in group.ends:
                while taken < batch and (loaded := self._next(connection, chain, group)):
                    self._follow(provenance, chain, loaded)
                    taken += len(loaded.records) or 1
            if taken == before:
                break
            before = taken
        if not taken:
            return None
        self.state.prune()
        return provenance.take_findings()

    def _head(self, chain: int) -> Head:
        return self.heads.get(chain) or Head(chain)

    def _next(self, connection: Connection, chain: int, group: ChainGroup) -> _LoadedLink | None:
        ahead = self._ahead[chain]
        if not ahead and self._head(chain).seq < group.ends[chain]:
            head, count = self._head(chain), max(500, _BATCH_RECORDS // len(group.ends))
            ahead.extend(_verified(head, *self._reader.read(connection, head, group.ends[chain], count)))
        if not ahead:
            return None
        for other, through in ahead[0].afters:
            coming = through <= group.ends.get(other, 0) or (other in group.growing and other not in self.doubts)
            if self._head(other).seq < through and coming:
                self.waits.append(f"Chain {chain} waits for record {through} of chain {other}, which is not there yet.")
                return None
        return ahead.popleft()

    def _follow(self, provenance: Provenance, chain: int, loaded: _LoadedLink) -> None:
        link, records, fault, afters = loaded
        for other, through in afters:
            if self._head(other).seq < through:
                fault = f"record {link.first_seq} comes after record {through} of chain {other}, which is missing"
        try:
            if not fault:
                provenance.apply(chain, records)
        except (LookupError, TypeError, ValueError):
            fault = f"records {link.first_seq} to {link.last_seq} do not follow from those before"
        if fault:
            provenance.skip(map(_without_blobs, records))
            self.problems = [*self.problems, f"Chain {chain}: {fault}."][:_MOST_PROBLEMS]
        self.heads[chain] = Head(chain, link.last_seq, str(link.hash))
        self._note_doubt(provenance)

    def _note_doubt(self, provenance: Provenance) -> None:
        if not provenance.doubted and any(self._head(chain).seq >= seq for chain, seq in self.doubts.items()):
            provenance.doubted = True
            provenance.doubt_running()


def _without_blobs(record: Record) -> Record:
    """SQLite lets someone put a blob or a fraction in any column, and replay's state could not be stored with one."""
    fields = ("\0altered" if type(value) in (bytes, float) else value for value in record.fact)
    return record._replace(fact=type(record.fact)._make(fields))


def _verified(head: Head, links: Sequence[Link], records: Sequence[Record]) -> list[_LoadedLink]:
    loaded, taken = [], 0
    for link in links:
        first, taken = taken, bisect_right(records, link.last_seq, lo=taken, key=itemgetter(0))
        own = records[first:taken]
        others = [record for record in own if type(record[2]) is not PageFact]
        fault = _fault(head, link, own) or _disagreement(others)
        loaded.append(_LoadedLink(link, own, fault, [] if fault else [f for _, _, f in others if type(f) is AfterFact]))
        head = Head(head.chain, link.last_seq, link.hash)
    return loaded


def _fault(head: Head, link: Link, records: Sequence[Record]) -> str | None:
    """Why `records` are not what `link` added to `head`."""
    if link.first_seq != head.seq + 1:
        return f"the links of records {head.seq + 1} to {link.first_seq - 1} are missing"
    if link.version != LINK_VERSION:
        return f"records {link.first_seq} to {link.last_seq} have the unknown format {link.version!r}"
    try:
        if records and extend(head, records) == Head(head.chain, link.last_seq, link.hash):
            return None
    except TypeError:  # a value that no writer could have stored
        pass

    due = link.first_seq
    for record in records:
        if record.seq != due:
            return f"record {due} was removed" if record.seq > due else f"a second record {record.seq} was inserted"
        due += 1
    if due <= link.last_seq:
        return f"record {due} was removed"
    return f"records {link.first_seq} to {link.last_seq} do not match their hash, so one was edited or moved"


def _disagreement(records: Sequence[Record]) -> str | None:
    """A group logs its leader's steps. If another rank did something else, the log does not say what that one read."""
    for seq, _, fact in records:
        if type(fact) is Note and fact.kind == RankDigests.kind:
            try:
                ranks = RankDigests.parse(fact.detail)
            except (TypeError, ValueError):
                return f"record {seq} needs a newer version of Tenure"
            if len(set(ranks.digests)) > 1:
                return f"record {seq} shows that the ranks of a worker did not all do the same"
    return None
