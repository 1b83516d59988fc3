"""Reads a chain link by link, checks each, and feeds it to provenance."""

from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter

from sqlalchemy import Connection, select

from tenure.engine.audit.chain import FORMAT_VERSION, Head, extend
from tenure.engine.audit.facts import Record
from tenure.engine.audit.replay.provenance import Findings, Provenance
from tenure.engine.audit.replay.state import ChainState
from tenure.engine.audit.store import Link, read_links, read_records
from tenure.engine.audit.tables import requests

_BATCH_RECORDS = 20_000
_MOST_PROBLEMS = 100


class Follower:
    def __init__(self, head: Head, state: ChainState, problems: list[str], doubted_after: int | None) -> None:
        self.head = head
        self.state = state
        self.problems = problems
        self._doubted_after = doubted_after

    def advance(self, connection: Connection, through: int) -> Findings | None:
        """One batch of the links up to record `through`. None if there are no more."""
        links = read_links(connection, self.head.chain, self.head.seq, through, _BATCH_RECORDS)
        if not links:
            return None
        records = read_records(connection, self.head.chain, self.head.seq, links[-1].last_seq)
        tenants = select(requests.c.tenant)
        provenance = Provenance(self.state, lambda key: connection.scalar(tenants.where(requests.c.request == key)))

        taken = 0
        for link in links:
            self._note_doubt(provenance)
            first, taken = taken, bisect_right(records, link.last_seq, lo=taken, key=itemgetter(0))
            self._follow(provenance, link, records[first:taken])
            self.head = Head(self.head.chain, link.last_seq, link.hash)
        self._note_doubt(provenance)
        self.state.prune()
        return provenance.take_findings()

    def _note_doubt(self, provenance: Provenance) -> None:
        if not provenance.doubted and self._doubted_after is not None and self.head.seq >= self._doubted_after:
            provenance.doubted = True
            provenance.doubt_running()

    def _follow(self, provenance: Provenance, link: Link, records: Sequence[Record]) -> None:
        if not (problem := _fault(self.head, link, records)):
            try:
                provenance.apply(records)
                return
            except (LookupError, TypeError, ValueError):
                problem = f"records {link.first_seq} to {link.last_seq} do not follow from those before"
        provenance.skip(records)
        if len(self.problems) < _MOST_PROBLEMS:
            self.problems = [*self.problems, f"Chain {self.head.chain}: {problem}."]


def _fault(head: Head, link: Link, records: Sequence[Record]) -> str | None:
    """Why `records` are not what `link` added to `head`, if they are not."""
    if link.first_seq != head.seq + 1:
        return f"the links of records {head.seq + 1} to {link.first_seq - 1} are missing"
    if link.version != FORMAT_VERSION:
        return f"records {link.first_seq} to {link.last_seq} have the unknown format {link.version!r}"
    try:
        if records and extend(head, records) == (head.chain, link.last_seq, link.hash):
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
