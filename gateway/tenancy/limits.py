"""Per-tenant limits. A limit that is not set for a tenant comes from the defaults, or is otherwise unlimited."""

import re
from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, Select, column, delete, insert, or_, select, table

from tenure.engine.audit.errors import Mistake
from tenure.gateway.tenancy.readings import require_one_reading, ungrouped

limits = table("limits", column("tenant"), column("name"), column("value"))

DEFAULTS = ""  # the tenant name under which the default limits are stored
_LARGEST = 10**15
_WEIGHTS = 0.001, 1000

Setting = float | Literal["unlimited", "default"]


class BadLimit(Mistake, ValueError):
    pass


class TenantLimits(NamedTuple):
    rpm: int | None = None
    tpm: int | None = None
    max_concurrent: int | None = None
    kv_tokens: int | None = None
    monthly_tokens: int | None = None
    monthly_budget: float | None = None  # in the currency of the models' prices
    weight: float = 1

    @property
    def on_tokens(self) -> bool:
        return bool(self.tpm or self.kv_tokens or self.monthly_tokens or self.monthly_budget)


def parse_setting(name: str, given: object) -> Setting:
    """Accepts numbers as people write them: 60, 10,000, 50k, 1.5M."""
    text = "default" if given is None else str(given).strip().lower()
    if text == "default":
        return "default"
    if text in ("unlimited", "none") and name != "weight":
        return "unlimited"
    try:
        require_one_reading(given)
    except ValueError as error:
        raise BadLimit(f"{name} is {given!r}. {error}.", name) from error
    plain = text.lstrip("$€£") if name == "monthly_budget" else text
    plain = ungrouped(re.sub(r"(?<=\d)_(?=\d{3}(?!\d))", "", plain)) if name != "weight" else plain
    number = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e\+?[0-9]{1,2})?) ?([kmb]?)", plain)
    value = Decimal(number[1]) * 1000 ** " kmb".index(number[2] or " ") if number else Decimal(0)
    if name == "weight":
        is_valid = _WEIGHTS[0] <= float(value) <= _WEIGHTS[1]
        advice = f"Use a number from {_WEIGHTS[0]} to {_WEIGHTS[1]}, or `default`."
    elif name == "monthly_budget":
        is_valid = 0 < value <= _LARGEST
        advice = "Use an amount above 0, such as 12.50 or 5k, or `unlimited` or `default`."
    else:
        is_valid = 1 <= value <= _LARGEST and value == int(value)
        advice = "Use a whole number from 1, such as 600 or 50k, or `unlimited` or `default`."
    if not is_valid:
        raise BadLimit(f"{name} is {given!r}. {advice}", name)
    return int(value) if value == int(value) else float(value)


def store_limits(connection: Connection, tenant: str, settings: Mapping[str, Setting]) -> None:
    connection.execute(delete(limits).where(limits.c.tenant == tenant, limits.c.name.in_(list(settings))))
    for name, value in settings.items():
        if value != "default":
            connection.execute(insert(limits).values((tenant, name, None if value == "unlimited" else value)))


class LimitBook:
    """A snapshot of the limits table. If `names` is given, it holds only the defaults and those tenants' limits."""

    def __init__(self, connection: Connection, names: Select[Any] | None = None) -> None:
        # During a rolling upgrade, a newer version may have stored a kind of limit that this one does not have.
        query = select(limits).where(limits.c.name.in_(TenantLimits._fields))
        if names is not None:
            query = query.where(or_(limits.c.tenant == DEFAULTS, limits.c.tenant.in_(names)))
        self._set = defaultdict[str, dict[str, Any]](dict)
        for tenant, name, value in connection.execute(query):
            self._set[tenant][name] = value if value is None or value % 1 else int(value)

    def of(self, tenant: str) -> TenantLimits:
        return TenantLimits(**self._set[DEFAULTS] | self._set[tenant])

    def as_set(self, tenant: str) -> dict[str, Setting]:
        return {name: "unlimited" if value is None else value for name, value in self._set[tenant].items()}

    def own(self, tenant: str) -> list[str]:
        return sorted(self._set[tenant])
