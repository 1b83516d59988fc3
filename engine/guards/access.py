"""G4, checked access: a step touches only slots that its holder owns, and reads only those that it has written.

Owning a page is not enough. In the failure that Tenure is built against, every page was owned. Nor may a step read less
than its cache group's rule demands, or start from a state that stands at another position.

A sequence's first step has all of its pages checked. The pool then notes each of those pages that changes, so later
steps check only the changed pages and the ones that the sequence has advanced through. A step that brings a different
page table is checked in full. So are the pages of a row's adapter, in every step.
"""

from collections.abc import Iterable

from tenure.engine.api import Holder, pages_for
from tenure.engine.guards import GuardTripped
from tenure.engine.kv.pages import CheckedTable, Page, PagePool
from tenure.engine.kv.pools import Pools
from tenure.engine.kv.tables import Access, PageRef, PageTable, StateCopy


class AccessChecker:
    def check(self, pools: Pools, access: Access) -> None:
        for pool in pools.each:
            table = access.tables[pool.index]
            if pool.group.is_state:
                _check_state(pool, table, access)
            else:
                _check_slots(pool, table, access)
        if access.adapter or access.adapter_pages:
            _check_adapter(pools.adapters, access)

    def check_whole(self, access: Access, tokens: int) -> None:
        """Each of an encoder's positions must see all of the prompt's `tokens`, so a part of it is never a step."""
        if (access.start, access.end) != (0, tokens):
            raise GuardTripped(
                "G4", f"a step has positions {access.start} to {access.end - 1} of an encoder's {tokens}"
            )

    def check_copy(self, pools: Pools, tenant: str, copy: StateCopy) -> None:
        pool = pools[copy.group]
        source, target = (_held_page(pool, copy.holder, tenant, ref) for ref in (copy.source, copy.target))
        if source.written != copy.tokens:
            raise GuardTripped("G4", f"a state of {source.written} tokens was to be copied as one of {copy.tokens}")
        if target.written:
            raise GuardTripped("G4", f"a state was to be copied over page {copy.target.page}, which is in use")

    def check_source(self, pool: PagePool, holder: Holder, tenant: str, ref: PageRef) -> None:
        """A page is copied into a frame only while its sender holds it. G3 cannot tell whose bytes a frame has."""
        _held_page(pool, holder, tenant, ref)

    def check_cached(self, pool: PagePool, tenant: str, ref: PageRef, tokens: int) -> None:
        """A page is offloaded only if it is the tenant's, and is written up to the end of its prefix."""
        page = pool.pages[ref.page]
        end = page.written if pool.group.is_state else page.index * pool.group.page_size + page.written
        if (page.generation, page.tenant, end) != (ref.generation, tenant, tokens):
            raise GuardTripped("G4", f"page {ref.page} does not hold what the prefix cache takes it for")


def _check_adapter(pool: PagePool | None, access: Access) -> None:
    adapter, refs = access.adapter, access.adapter_pages
    needed = pages_for(adapter.rank) if adapter else 0
    if not (pool and adapter) or len(refs) != needed:
        raise GuardTripped("G4", f"a step has {len(refs)} pages of an adapter, and its request needs {needed}")
    if adapter.tenant not in (None, access.tenant):
        raise GuardTripped("G4", "a step was to use another tenant's adapter")
    for part, ref in enumerate(refs):
        if not pool.holds(access.holder, ref):
            raise GuardTripped("G4", f"adapter page {ref.page}, generation {ref.generation}, is not this request's")
        page = pool.pages[ref.page]
        if page.adapter != adapter or page.index != part:
            raise GuardTripped("G4", f"adapter page {ref.page} does not hold part {part} of this request's adapter")


def _check_state(pool: PagePool, table: PageTable, access: Access) -> None:
    if table.first or len(table.pages) != 1:
        raise GuardTripped("G4", f"a step has {len(table.pages)} pages for one state")
    page = _held_page(pool, access.holder, access.tenant, ref := table[0])
    if page.sharers:
        raise GuardTripped("G4", f"page {ref.page} is a snapshot, which no step may write")
    if page.written != access.start:
        raise GuardTripped(
            "G4", f"page {ref.page} has a state of {page.written} tokens, and the step needs {access.start}"
        )
    if not (access.start or page.is_zero):
        raise GuardTripped("G4", f"a sequence starts from the state in page {ref.page}, which was not zeroed")


def _check_slots(pool: PagePool, table: PageTable, access: Access) -> None:
    size, start, stop = pool.group.page_size, access.start, table.stop
    if access.end > stop * size:
        raise GuardTripped("G4", f"a step reaches position {access.end - 1} with a table of {stop} pages")
    if table.first and (first := pool.group.first_read(start)) < table.first * size:
        raise GuardTripped(
            "G4", f"a step must read from position {first}, and its table begins at {table.first * size}"
        )
    last = pool.checked.get(access.holder)
    if not (last and last.table is table and last.tenant == access.tenant and last.start <= start):
        _check_pages(pool, table, access, range(table.first, stop))
        pool.checked[access.holder] = CheckedTable(table, access.tenant, start, set())
        return
    for index in range(last.start // size, start // size + 1):
        last.changed.add(index)
    _check_pages(pool, table, access, last.changed)
    last.start = start
    last.changed.clear()


def _check_pages(pool: PagePool, table: PageTable, access: Access, indices: Iterable[int]) -> None:
    size, first, refs = pool.group.page_size, table.first, table.pages
    for index in indices:
        if not 0 <= index - first < len(refs):  # the holder has that page, but the step does not use it
            continue
        page = _held_page(pool, access.holder, access.tenant, ref := refs[index - first])
        if page.index != index:
            raise GuardTripped("G4", f"page {ref.page} is number {page.index} of its table, but is used as {index}")
        # The counts must be equal, because a step may neither skip a slot nor write over one, as in a shared page.
        before = access.start - index * size
        needed = size if before > size else before if before > 0 else 0
        if page.written != needed:
            raise GuardTripped("G4", f"page {ref.page} has {page.written} written slots, and the step needs {needed}")


def _held_page(pool: PagePool, holder: Holder, tenant: str, ref: PageRef) -> Page:
    if not pool.holds(holder, ref):
        raise GuardTripped("G4", f"page {ref.page}, generation {ref.generation}, is not this request's")
    if (page := pool.pages[ref.page]).tenant != tenant:
        raise GuardTripped("G4", f"page {ref.page} was shared across tenants")
    return page
