"""The recorder of a pool of states.

A sequence's first step logs a READ of its state and then an OPEN, which says that this step and those after it read
the state and write it again. The recorder checks every executed step against that. As soon as anything else touches
the page, a WRITE says how far the state had come, and the next step is logged like a first one.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tenure.engine.api import Holder
from tenure.engine.audit.records.facts import Journal, Kind
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.kv.recorder import Recorder
from tenure.engine.kv.tables import Access, Holding, PageRef


@dataclass(slots=True)
class _OpenState:
    holder: Holder
    ref: PageRef
    seq: int
    logged: int  # how many tokens the state summed up at its OPEN
    tokens: int  # and how many it does now


class StateRecorder(Recorder):
    def __init__(self, journal: Journal, group: CacheGroup, *, index: int, pool: int) -> None:
        super().__init__(journal, group, index=index, pool=pool)
        self._by_holder: dict[Holder, _OpenState] = {}
        self._by_page: dict[int, _OpenState] = {}

    def evidence(self, holder: Holder) -> int:
        state = self._by_holder.get(holder)
        return state.seq if state else self._journal.last_seq

    def _accesses(self, accesses: Sequence[Access], rejected: Mapping[Holder, int]) -> None:
        """Logs all reads before any write, because every run starts from the state that the step before left."""
        refs = [access.tables[self._index][0] for access in accesses]
        users, departing = Counter(ref.page for ref in refs), []
        for access, ref in zip(accesses, refs, strict=True):
            state, tokens = self._by_holder.get(access.holder), access.end - rejected.get(access.holder, 0)
            if state and state.ref == ref and state.tokens == access.start and users[ref.page] == 1:
                state.tokens = tokens
            else:
                self._close(state)
                self._close(self._by_page.get(ref.page))
                departing.append((access, ref, tokens))
        for access, ref, _ in departing:
            self._log(Kind.READ, access.holder, ref, access.start)
        for access, ref, tokens in departing:
            self._close(self._by_page.get(ref.page))
            seq = self._log(Kind.OPEN, access.holder, ref, tokens)
            self._by_holder[access.holder] = self._by_page[ref.page] = _OpenState(
                access.holder, ref, seq, tokens, tokens
            )

    def _settle(self, refs: Sequence[PageRef]) -> None:
        for ref in refs:
            self._close(self._by_page.get(ref.page))

    _disturb = _settle

    def _let_go(self, holding: Holding) -> None:
        if not holding.goes_on:
            self._close(self._by_holder.get(holding.holder))

    def _close(self, state: _OpenState | None) -> None:
        if state:
            del self._by_holder[state.holder], self._by_page[state.ref.page]
            if state.tokens != state.logged:
                self._log(Kind.WRITE, state.holder, state.ref, state.tokens)

    def _log(self, kind: Kind, holder: Holder, ref: PageRef, tokens: int) -> int:
        return self._journal.append(self._fact(kind, holder, ref, 1, 0, 1, tokens - 1 if tokens else None))
