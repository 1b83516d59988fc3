"""The chains that must be replayed together: one server's, or all of a cluster's."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from tenure.engine.audit.log.control import registrations
from tenure.engine.audit.log.store import read_head
from tenure.engine.audit.log.tables import as_integer, links, notes
from tenure.engine.audit.records.actions import ChainOpened
from tenure.engine.audit.records.chain import CONTROL_CHAIN


class ChainGroup(NamedTuple):
    ends: dict[int, int]  # the last seq of each chain, when the group was read
    growing: frozenset[int] = frozenset()  # the chains that are still open, whose records are worth waiting for

    @property
    def lead(self) -> int:
        """The group's lowest chain number, under which its results are stored."""
        return min(self.ends)


def group_of(connection: Connection, chain: int) -> ChainGroup:
    own = notes.c.chain == CONTROL_CHAIN, notes.c.seq == chain, notes.c.kind == ChainOpened.kind
    opened = ChainOpened.read(connection.scalar(select(notes.c.detail).where(*own)) or "")
    cluster = opened and opened.cluster  # the survey reports an unregistered or altered chain
    members = [r for r in registrations(connection) if r.detail.cluster == cluster] if cluster else []
    chains = sorted({chain, *(member.chain for member in members)})
    growing = frozenset(member.chain for member in members if not member.end)
    return ChainGroup({number: _end_of(connection, number) for number in chains}, growing)


def _end_of(connection: Connection, chain: int) -> int:
    if isinstance(end := read_head(connection, chain).seq, int):
        return end
    # The survey reports that the last link was altered. `read_links` takes such a link to end where it begins.
    return connection.scalar(select(func.max(as_integer(links.c.first_seq))).where(links.c.chain == chain)) or 0
