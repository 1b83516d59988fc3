"""Follows which adapter each page of a pool of adapters holds, and which of those pages each step used."""

from tenure.engine.audit.records.facts import PageFact
from tenure.engine.audit.replay import judge
from tenure.engine.audit.replay.state import AdapterPage, Pool, Response, Writer


def write(fact: PageFact, pool: Pool) -> None:
    """The holder is only the first that wanted the adapter. It may have ended, and the page holds nothing of its."""
    if fact.digest is None or fact.position is None or fact.page_count != 1:
        raise ValueError("a write does not say which part of which adapter it is")
    parts = fact.position + fact.slot_count
    pool.adapter_pages[fact.page] = AdapterPage(fact.source_digest, fact.digest, fact.position, parts)


def read(fact: PageFact, pool: Pool, response: Response, reader: Writer) -> None:
    """What a request asked for is known from its gateway. If that is forgotten or may be lost, its worker says."""
    is_gateway_heard = response.prompts and not response.damaged
    asked = response.adapter or (None if is_gateway_heard else fact.digest)
    first = fact.position or 0
    reader.adapted.add(pool.decodes)
    earlier_step, reader.writing_from = reader.writing_from, fact.source or 0
    if asked and not fact.page_count:
        judge.judge_without_adapter(response, reader)
    for part, page in enumerate(range(fact.page, fact.page + fact.page_count), first):
        is_known = page not in pool.content  # damage gives every page a content, which nobody knows
        use = judge.AdapterUse(fact.worker, pool.adapter_pages.get(page), part, first + fact.slot_count, is_known)
        judge.judge_adapter_use(response, reader, asked, use)
    reader.writing_from = earlier_step
