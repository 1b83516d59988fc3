"""Tenants' usage, computed from the audit log. A request counts once it has ended, on the UTC day that it began."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Connection, and_, func, literal_column, or_, select

from tenure.engine.audit.control import registrations
from tenure.engine.audit.errors import BadQuestion
from tenure.engine.audit.questions import outcomes, own_requests, requests, require_tenant
from tenure.engine.audit.times.clock import EPOCH, iso
from tenure.engine.audit.times.period import Period
from tenure.gateway.tenancy.prices import FREE, Prices, as_money, price_list

_DAY = literal_column("86400000", BigInteger)
# What usage can be grouped by, each with the name of its column and its value.
_GROUPS: dict[str, tuple[str, ColumnElement[Any]]] = {
    "day": ("day", requests.c.started.op("/")(_DAY).self_group().op("*")(_DAY)),
    "model": ("model", requests.c.model),
    "key": ("key_id", requests.c.key_id),
    "user": ("user_digest", requests.c.user_digest),
}


class Usage(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # the prompt tokens that came from the prefix cache
    completion_tokens: int = 0
    cost: int = 0  # see prices.py

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def plus(self, other: "Usage") -> "Usage":
        return Usage(*map(int.__add__, self, other))

    def at(self, prices: Prices) -> "Usage":
        return self._replace(cost=prices.cost(self.prompt_tokens, self.cached_tokens, self.completion_tokens))

    def shown(self, *, with_cost: bool = False) -> dict[str, float]:
        counts = {name: count for name, count in self._asdict().items() if name != "cost"}
        return counts | {"total_tokens": self.tokens} | ({"cost": as_money(self.cost)} if with_cost else {})


CHARGES = outcomes.c.charged_prompt_tokens, outcomes.c.cached_tokens, func.coalesce(outcomes.c.generated_tokens, 0)
# A request does not count if the server refused or failed it before it had sent any output. One that a crash cut off
# does count. Older releases logged no `generated_tokens` for those and counted only some, and their bills must stand.
COUNTED = or_(
    outcomes.c.outcome.not_in(["rejected", "failed", "lost"]),
    and_(outcomes.c.outcome == "lost", outcomes.c.generated_tokens.is_not(None)),
    outcomes.c.charged_prompt_tokens > 0,
    CHARGES[2] > 0,
)
ENDED = requests.join(outcomes, outcomes.c.request == requests.c.request)


def month_of(moment: int) -> tuple[int, int]:
    """Returns the start of the UTC month that contains `moment`, and the start of the next, in milliseconds."""
    day = EPOCH + timedelta(milliseconds=moment)
    start = datetime(day.year, day.month, 1, tzinfo=UTC)
    return int(start.timestamp()) * 1000, int((start + timedelta(days=32)).replace(day=1).timestamp()) * 1000


def totals(
    connection: Connection,
    period: Period,
    tenant: str | None = None,
    by: Sequence[str] = ("day",),
    user_digests: Sequence[str] | None = None,
) -> list[tuple[tuple[Any, ...], Usage]]:
    """Returns the usage of each group, which is a tenant's name and then a value for each of `by`."""
    groups = requests.c.tenant, *(_GROUPS[name][1] for name in by)
    prices = price_list(registrations(connection))
    priced_by = (requests.c.chain, requests.c.model.label("priced_model")) if prices else ()
    query = select(*groups, *priced_by, func.count(), *map(func.sum, CHARGES)).select_from(ENDED).where(COUNTED)
    if tenant is not None:
        require_tenant(connection, tenant)
        query = query.where(requests.c.request.in_(own_requests(connection, tenant, period)))
    if tenant is None and period.since is not None:
        query = query.where(requests.c.started >= period.since)
    if tenant is None and period.until is not None:
        query = query.where(requests.c.started < period.until)
    if user_digests is not None:
        query = query.where(requests.c.user_digest.in_(user_digests))
    found, keys = defaultdict[tuple[Any, ...], Usage](Usage), len(groups) + len(priced_by)
    for row in connection.execute(query.group_by(*groups, *priced_by)):
        group, boot_and_model = row[: len(groups)], row[len(groups) : keys]
        found[group] = found[group].plus(Usage(*map(int, row[keys:])).at(prices.get(boot_and_model, FREE)))
    return sorted(found.items(), key=lambda item: ["" if value is None else value for value in item[0]])


def usage_report(
    connection: Connection,
    period: Period,
    tenant: str | None = None,
    by: str = "day",
    user_digests: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Returns usage for billing. The canary tenants are left out unless `tenant` names one."""
    names = [name for name in dict.fromkeys(by.lower().replace(",", " ").split()) if name != "tenant"]  # always there
    if unknown := [name for name in names if name not in _GROUPS]:
        raise BadQuestion(f"Usage cannot be given by {unknown[0][:50]!r}. Use any of {', '.join(_GROUPS)}.", "by")
    columns, rows, total = ["tenant", *(_GROUPS[name][0] for name in names)], [], Usage()
    found = totals(connection, period, tenant, names, user_digests)
    # One tenant's report must not show that a model which it cannot see has prices.
    with_cost = bool(price_list(registrations(connection))) if tenant is None else any(usage.cost for _, usage in found)
    for group, usage in found:
        if tenant is not None or not group[0].startswith("_canary"):
            row, total = dict(zip(columns, group, strict=True)), total.plus(usage)
            rows.append(
                row | ({"day": iso(row["day"])[:10]} if "day" in row else {}) | usage.shown(with_cost=with_cost)
            )
    sums = total.shown(with_cost=with_cost)
    return {**period.shown(), **sums, "columns": [*columns, *sums], "rows": rows}
