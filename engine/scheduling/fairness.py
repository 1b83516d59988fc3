"""How a worker divides its time among tenants: by tokens served relative to weight, not by order of arrival."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Collection, Mapping

from tenure.engine.api import Holder, TenantPolicy

_DEFAULT_POLICY = TenantPolicy()


class Fairness:
    """Start-time fair queueing: the waiting tenant that has been served least goes first.

    Finding that tenant is logarithmic in the number of waiting tenants, however many requests they have queued.
    """

    def __init__(self) -> None:
        self.policies: Mapping[str, TenantPolicy] = {}
        self._served: dict[str, float] = {}  # the tokens served to each tenant, divided by its weight
        self._now = 0.0  # virtual time. A new tenant starts here, so that no tenant saves up credit by being idle.
        self._owed: dict[str, float] = {}  # the fraction of a row that each tenant carries over to the next step
        self._queues: dict[str, OrderedDict[Holder, None]] = {}  # one for each tenant in `_turns` or `_passed_over`
        # A heap of (served, arrival, tenant). A stale `served` is corrected when its entry reaches the top.
        self._turns: list[tuple[float, int, str]] = []
        self._passed_over: list[tuple[float, int, str]] = []
        self._arrivals = itertools.count()

    def policy(self, tenant: str) -> TenantPolicy:
        return self.policies.get(tenant, _DEFAULT_POLICY)

    def enqueue(self, tenant: str, holder: Holder, *, first: bool = False) -> None:
        if tenant not in self._queues:
            self._queues[tenant] = OrderedDict()
            heapq.heappush(self._turns, (self._served.get(tenant, 0), next(self._arrivals), tenant))
        self._queues[tenant][holder] = None
        self._queues[tenant].move_to_end(holder, last=not first)

    def dequeue(self, tenant: str, holder: Holder) -> None:
        del self._queues[tenant][holder]

    def queued(self, tenant: str) -> Collection[Holder]:
        return self._queues[tenant].keys()

    def begin_step(self) -> None:
        """Requeues the tenants that were passed over. If no tenant is waiting, past usage is forgotten."""
        while self._passed_over:
            heapq.heappush(self._turns, self._passed_over.pop())
        if (tenant := self.whose_turn()) is None:
            self._served.clear()
        else:
            self._now = max(self._now, self._served.get(tenant, 0))

    def whose_turn(self) -> str | None:
        while self._turns:
            served, arrival, tenant = self._turns[0]
            if not self._queues[tenant]:
                del self._queues[heapq.heappop(self._turns)[2]]
            elif served != (current := self._served.get(tenant, 0)):
                heapq.heapreplace(self._turns, (current, arrival, tenant))
            else:
                return tenant
        return None

    def pass_over(self) -> None:
        """Skips the tenant whose turn it is for the rest of this step."""
        self._passed_over.append(heapq.heappop(self._turns))

    def served(self, tenant: str) -> float:
        return self._served.get(tenant, 0)

    def charge(self, tenant: str, tokens: float) -> None:
        served, weight = self._served.get(tenant, 0), self.policies.get(tenant, _DEFAULT_POLICY).weight
        self._served[tenant] = (served if served > self._now else self._now) + tokens / weight

    def divide(self, wanted: Mapping[str, int], least: int, most: int) -> Mapping[str, int]:
        """Returns each tenant's rows in one step, in proportion to its weight unless it wants fewer.

        The step is just large enough to satisfy the tenant that wants least for its weight, but is held to about
        `least` to `most` rows. A smaller step would be no quicker, and a larger one would keep a new request waiting.
        """
        weights = {tenant: self.policies.get(tenant, _DEFAULT_POLICY).weight for tenant in wanted}
        appetites = {tenant: rows / weights[tenant] for tenant, rows in wanted.items()}
        if (total := sum(wanted.values())) <= least or (total <= most and len(set(appetites.values())) == 1):
            self._owed = {}
            return wanted
        modest_first = sorted(wanted, key=appetites.__getitem__)

        def level_at(rows: float) -> float:
            """The rows per unit of weight at which the step has `rows` rows in all."""
            weight = sum(weights.values())
            for tenant in modest_first[:-1]:
                if appetites[tenant] > rows / weight:
                    break
                rows, weight = rows - wanted[tenant], weight - weights[tenant]
            return rows / weight

        level = min(max(appetites[modest_first[0]], level_at(least)), level_at(most))
        level = max(level, 1 / max(weights.values()))  # however many tenants there are, at least one gets a row
        due = {t: level * weights[t] + self._owed.get(t, 0) + 1e-6 for t in wanted if appetites[t] > level}
        self._owed = {tenant: rows % 1 for tenant, rows in due.items() if rows < wanted[tenant]}
        return {**wanted, **{tenant: min(wanted[tenant], int(rows)) for tenant, rows in due.items()}}
