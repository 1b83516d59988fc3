"""G4, checked access: a step touches only slots that its holder owns, and reads only those that it has written.

Owning a page is not enough. In the failure that Tenure is built against, every page was owned.

A sequence's first step has all of its pages checked. The pool then notes each of those pages that changes, so later
steps check only the changed pages and the ones that the sequence has advanced through. A step that brings a different
page table is checked in full.
"""

from collections.abc import Iterable

from tenure.engine.guards import GuardTripped
from tenure.engine.kv.pages import CheckedTable, PagePool
from tenure.engine.kv.tables import Access


class AccessChecker:
    def check(self, pool: PagePool, access: Access) -> None:
        size, holder, table, start = pool.page_size, access.holder, access.table, access.start
        if access.end > len(table) * size:
            raise GuardTripped("G4", f"a step reaches position {access.end - 1} with a table of {len(table)} pages")
        last = pool.checked.get(holder)
        if not (last and last.table is table and last.tenant == access.tenant and last.start <= start):
            _check_pages(pool, access, range(len(table)))
            pool.checked[holder] = CheckedTable(table, access.tenant, start, set())
            return
        for index in range(last.start // size, start // size + 1):
            last.changed.add(index)
        _check_pages(pool, access, last.changed)
        last.start = start
        last.changed.clear()


def _check_pages(pool: PagePool, access: Access, indices: Iterable[int]) -> None:
    size, table = pool.page_size, access.table
    for index in indices:
        if index >= len(table):  # the holder has that page, but the step does not use it
            continue
        if not pool.holds(access.holder, ref := table[index]):
            raise GuardTripped("G4", f"page {ref.page}, generation {ref.generation}, is not this request's")
        page = pool.pages[ref.page]
        if page.tenant != access.tenant:
            raise GuardTripped("G4", f"page {ref.page} was shared across tenants")
        if page.index != index:
            raise GuardTripped("G4", f"page {ref.page} is number {page.index} of its table, but is used as {index}")
        # The counts must be equal, because a step may neither skip a slot nor write over one, as in a shared page.
        before = access.start - index * size
        needed = size if before > size else before if before > 0 else 0
        if page.written != needed:
            raise GuardTripped("G4", f"page {ref.page} has {page.written} written slots, and the step needs {needed}")
