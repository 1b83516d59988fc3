"""One tenant's tree of entries."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, bindparam, func, select

from tenure.engine.audit.errors import DamagedTree
from tenure.engine.audit.tree.tables import LEAST_STORED, entries, subtrees
from tenure.verify.entries import AdapterEntry, Entry, Frontier, Subtree, joined

AnyEntry = Entry | AdapterEntry

_READ_AT_ONCE = 1024
_OWN = entries.c.tenant == bindparam("tenant")
_SIZE = select(func.coalesce(func.max(entries.c.number) + 1, 0)).where(_OWN)
_ENTRIES = (
    select(entries)
    .where(_OWN, entries.c.number >= bindparam("first"), entries.c.number < bindparam("stop"))
    .order_by(entries.c.number)
)
_SUBTREE = select(*(subtrees.c[name] for name in Subtree.__struct_fields__)).where(
    *(subtrees.c[name] == bindparam(name) for name in ("tenant", "size", "first"))
)


class EntryTree:
    """It remembers what it has read, so it serves one transaction."""

    def __init__(self, connection: Connection, tenant: int) -> None:
        self._connection = connection
        self._tenant = tenant
        self._block: tuple[int, list[AnyEntry]] = -1, []  # the entries last read, and the number of their first

    def frontier(self) -> Frontier:
        """Of all the entries so far, whether or not a leaf has them yet."""
        frontier, size = Frontier(), self._connection.execute(_SIZE, {"tenant": self._tenant}).scalar_one()
        frontier.subtrees = [self._subtree(*each) for each in full_subtrees(size)]
        return frontier

    def pieces(self, period: range, sizes: Sequence[int]) -> Iterator[AnyEntry | Subtree]:
        """The first `sizes[-1]` entries, as an excerpt has them. A piece ends at each of `sizes`, which ascend."""
        for first, size in full_subtrees(sizes[-1]):
            yield from self._pieces(first, size, period, sizes)

    def _pieces(self, first: int, size: int, period: range, ends: Sequence[int]) -> Iterator[AnyEntry | Subtree]:
        whole = self._subtree(first, size)
        is_outside = whole.latest < period.start or whole.earliest >= period.stop
        if is_outside and ends[bisect.bisect_right(ends, first)] >= first + size:
            yield whole
        elif size <= _READ_AT_ONCE and whole.earliest in period and whole.latest in period:
            yield from self._entries(first, size)
        else:
            yield from self._pieces(first, size // 2, period, ends)
            yield from self._pieces(first + size // 2, size // 2, period, ends)

    def _subtree(self, first: int, size: int) -> Subtree:
        if size == 1:
            return self._entries(first, 1)[0].subtree
        if size < LEAST_STORED:
            return joined(self._subtree(first, size // 2), self._subtree(first + size // 2, size // 2))
        if not (
            row := self._connection.execute(_SUBTREE, {"tenant": self._tenant, "size": size, "first": first}).first()
        ):
            raise DamagedTree(f"the hash of {size} entries from {first} on is missing")
        return Subtree(*row)

    def _entries(self, first: int, count: int) -> list[AnyEntry]:
        start, block = self._block
        if not start <= first <= start + len(block) - count:
            start = first - first % LEAST_STORED
            wanted = {"tenant": self._tenant, "first": start, "stop": start + max(count, LEAST_STORED)}
            rows = self._connection.execute(_ENTRIES, wanted).all()
            if len(rows) < first - start + count or rows[-1].number != start + len(rows) - 1:
                raise DamagedTree(f"an entry near number {first} is missing")
            self._block = start, (block := list(map(entry_of, rows)))
        return block[first - start : first - start + count]


def entry_of(row: Row[Any]) -> AnyEntry:
    """`row` has all the columns of `entries`."""
    _, number, _, *fields, adapter = tuple[Any, ...](row)
    try:
        if adapter is None:
            return msgspec.convert(dict(zip(Entry.__struct_fields__, fields, strict=True)), Entry, strict=False)
        return msgspec.convert({"version": row.version, "adapter": adapter, "started": row.started}, AdapterEntry)
    except msgspec.ValidationError as error:
        raise DamagedTree(f"an entry with the number {number} cannot be read") from error


def row_of(entry: AnyEntry, *, tenant: int, number: int, request: int | None) -> tuple[object, ...]:
    fields = (getattr(entry, name, None) for name in (*Entry.__struct_fields__, "adapter"))
    return tenant, number, request, *(int(each) if isinstance(each, bool) else each for each in fields)


def full_subtrees(size: int) -> Iterator[tuple[int, int]]:
    """The first leaf and the size of each, for a tree of `size` leaves."""
    first = 0
    while first < size:
        largest = 1 << (size - first).bit_length() - 1
        yield first, largest
        first += largest
