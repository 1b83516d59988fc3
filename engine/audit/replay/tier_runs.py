"""A tier's pages, kept as runs. A tier can be far larger than a pool, and replay's state is stored every second."""

from bisect import bisect_right
from operator import attrgetter

from tenure.engine.audit.replay.state import Pool, TierRun

_FIRST_PAGE = attrgetter("page")


def page_of(pool: Pool, page: int) -> TierRun | None:
    """A run of that page alone, unless it is free."""
    index = bisect_right(pool.runs, page, key=_FIRST_PAGE) - 1
    if index < 0 or page >= pool.runs[index].stop:
        return None
    return _part(pool, pool.runs[index], page, page + 1)


def clear(pool: Pool, first: int, stop: int) -> None:
    low = max(0, bisect_right(pool.runs, first, key=_FIRST_PAGE) - 1)
    high = bisect_right(pool.runs, stop - 1, key=_FIRST_PAGE)
    pool.runs[low:high] = [
        _part(pool, run, start, end)
        for run in pool.runs[low:high]
        for start, end in ((run.page, min(run.stop, first)), (max(run.page, stop), run.stop))
        if start < end
    ]


def put(pool: Pool, run: TierRun) -> None:
    """It joins the run before it if it goes on from that."""
    clear(pool, run.page, run.stop)
    index = bisect_right(pool.runs, run.page, key=_FIRST_PAGE)
    before = pool.runs[index - 1] if index else None
    if before and before.stop == run.page and _part(pool, before, run.page, run.stop) == run:
        pool.runs[index - 1] = before._replace(stop=run.stop)
    else:
        pool.runs.insert(index, run)


def _part(pool: Pool, run: TierRun, first: int, stop: int) -> TierRun:
    shift = (first - run.page) * pool.page_size
    content = tuple((start, end, writer, base + shift) for start, end, writer, base in run.content)
    return TierRun(first, stop, run.allocation, content, run.allocated_to)
