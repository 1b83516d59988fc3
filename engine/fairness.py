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

    def divide(self, wanted: Mapping[str, int], least: int, most: int) -> dict[str, int]:
        """Each tenant's rows in one step, in proportion to its weight unless it wants fewer.

        The step is as large as gives the most modest tenant all that it wants, but it is held to about
        `least` to `most` rows: a smaller one would be no quicker, and a larger would keep a newcomer waiting.
        """
        if not wanted:
            return {}
        weights = {tenant: self.weight(tenant) for tenant in wanted}
        modest_first = sorted(wanted, key=lambda tenant: wanted[tenant] / weights[tenant])

        def level_at(rows: float) -> float:
            """Rows for each unit of weight."""
            weight = sum(weights.values())
            for tenant in modest_first[:-1]:
                if wanted[tenant] / weights[tenant] <= rows / weight:
                    rows, weight = rows - wanted[tenant], weight - weights[tenant]
            return rows / weight

        level = min(max(wanted[modest_first[0]] / weights[modest_first[0]], level_at(least)), level_at(most))
        level = max(level, 1 / max(weights.values()))  # however many tenants there are, somebody moves
        due = {t: min(wanted[t], level * weights[t] + self._owed.get(t, 0) + 1e-6) for t in wanted}
        self._owed = {tenant: rows % 1 for tenant, rows in due.items()}
        return {tenant: int(rows) for tenant, rows in due.items()}
