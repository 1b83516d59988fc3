"""How a worker shares itself out: by weighted tokens, not by arrival."""

from collections.abc import Iterable, Mapping

from tenure.engine.api import Share

_EVEN = Share()


class Fairness:
    def __init__(self) -> None:
        self.shares: Mapping[str, Share] = {}
        self._served: dict[str, float] = {}  # tokens over weight
        self._now = 0.0  # where a newcomer starts, so that nobody saves up credit by staying away
        self._owed: dict[str, float] = {}  # fractions of a row

    def weight(self, tenant: str) -> float:
        return self.shares.get(tenant, _EVEN).weight

    def in_turn(self, waiting: Iterable[str]) -> list[str]:
        """Start-time fair queueing: the least served comes first. What was taken while nobody waited is free."""
        order = sorted(waiting, key=lambda tenant: self._served.get(tenant, 0))
        if order:
            self._now = max(self._now, self._served.get(order[0], 0))
        else:
            self._served.clear()
        return order

    def charge(self, tenant: str, tokens: float) -> None:
        self._served[tenant] = max(self._served.get(tenant, 0), self._now) + tokens / self.weight(tenant)

    def divide(self, wanted: Mapping[str, int], least: int) -> dict[str, int]:
        """Each tenant's rows in one step.

        The most modest, for its weight, gets all that it wants, and the others get rows in proportion.
        Then the step is filled up to `least` rows, since a smaller one would be no quicker.
        """
        weights = {tenant: self.weight(tenant) for tenant in wanted}
        level, rows, weight = 0.0, least, sum(weights.values())
        for tenant in sorted(wanted, key=lambda tenant: wanted[tenant] / weights[tenant]):
            enough = wanted[tenant] / weights[tenant]
            if level and rows / weight < enough:
                level = max(level, rows / weight)
                break
            level, rows, weight = enough, rows - wanted[tenant], weight - weights[tenant]

        due = {t: min(wanted[t], level * weights[t] + self._owed.get(t, 0) + 1e-9) for t in wanted}
        self._owed = {tenant: rows % 1 for tenant, rows in due.items()}
        return {tenant: int(rows) for tenant, rows in due.items()}
