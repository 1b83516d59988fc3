"""Enforces tenants' limits. A request reserves the most that it may use, and is charged at its end for what it used.

Per-minute limits count the last 60 seconds, so a burst across a minute's boundary cannot double a rate. They use the
monotonic clock, so setting the system clock does not affect them. Only monthly quotas follow the calendar.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tenure.engine.audit.times.clock import iso, monotonic_ms, now_ms
from tenure.gateway.errors import ApiError, too_many
from tenure.gateway.tenancy.limits import TenantLimits
from tenure.gateway.tenancy.prices import FREE, Prices, as_cost, as_money
from tenure.gateway.tenancy.usage import Usage, month_of

MINUTE = 60_000
_UNADMITTED_A_MINUTE = 1200  # invalid or abandoned requests are free, so only this many are logged individually

_NOUNS = {
    "rpm": "requests a minute",
    "tpm": "tokens a minute",
    "max_concurrent": "requests at once",
    "kv_tokens": "KV tokens held at once",
    "monthly_tokens": "tokens a month",
}
_HEADERS = {
    "rpm": "requests",
    "tpm": "tokens",
    "max_concurrent": "concurrent",
    "kv_tokens": "kv-tokens",
    "monthly_tokens": "monthly-tokens",
    "monthly_budget": "monthly-budget",
}


class LastMinute:
    def __init__(self) -> None:
        self._entries = deque[tuple[int, int]]()
        self._total = 0

    def add(self, time: int, amount: int) -> None:
        self.total(time)
        self._entries.append((time, amount))
        self._total += amount

    def take_back(self, time: int, amount: int) -> None:
        """Removes an entry unless it has aged out. Searches from the newest, since a refusal soon follows the `add`."""
        for back, entry in enumerate(reversed(self._entries), 1):
            if entry == (time, amount):
                del self._entries[-back]
                self._total -= amount
            if entry == (time, amount) or entry[0] < time:
                return

    def total(self, now: int) -> int:
        while self._entries and self._entries[0][0] <= now - MINUTE:
            self._total -= self._entries.popleft()[1]
        return self._total

    def seconds_to_empty(self, now: int) -> int:
        return math.ceil((self._entries[-1][0] + MINUTE - now) / 1000) if self.total(now) else 0

    def seconds_until(self, now: int, at_most: int) -> float:
        left = self.total(now)
        for time, amount in self._entries if left > at_most else ():
            if (left := left - amount) <= max(at_most, 0):
                return (time + MINUTE - now) / 1000
        return 0


@dataclass
class MeterAccount:
    starts: LastMinute = field(default_factory=LastMinute)
    spent: LastMinute = field(default_factory=LastMinute)
    unadmitted: LastMinute = field(default_factory=LastMinute)
    statements: LastMinute = field(default_factory=LastMinute)
    months: defaultdict[int, Usage] = field(default_factory=lambda: defaultdict(Usage))
    running: int = 0
    reserved: int = 0
    kv_tokens: int = 0
    reserved_cost: int = 0

    def hold(self, requests: int, tokens: int, kv_tokens: int, cost: int = 0) -> None:
        self.running += requests
        self.reserved += tokens
        self.kv_tokens += kv_tokens
        self.reserved_cost += cost

    def charge(self, started: int, ended: int, usage: Usage) -> None:
        """`started` is a wall-clock time, which picks the month. `ended` is a monotonic time, for the rate limit."""
        month = month_of(started)[0]
        self.months[month] = self.months[month].plus(usage)
        self.spent.add(ended, usage.tokens)


@dataclass
class Meter:
    limits_of: Callable[[str], TenantLimits]
    clock: Callable[[], int] = now_ms
    monotonic: Callable[[], int] = monotonic_ms
    accounts: defaultdict[str, MeterAccount] = field(default_factory=lambda: defaultdict(MeterAccount))

    def this_month(self, tenant: str) -> Usage:
        return self.accounts[tenant].months[month_of(self.clock())[0]]

    def remaining(self, tenant: str) -> dict[str, float]:
        """Returns what is left of each limit that is set, after subtracting what running requests have reserved."""
        limits, account, now = self.limits_of(tenant), self.accounts[tenant], self.monotonic()
        used: dict[str, Callable[[], int]] = {
            "rpm": lambda: account.starts.total(now),
            "tpm": lambda: account.spent.total(now) + account.reserved,
            "max_concurrent": lambda: account.running,
            "kv_tokens": lambda: account.kv_tokens,
            "monthly_tokens": lambda: self.this_month(tenant).tokens + account.reserved,
        }
        left = {name: max(0, limit - use()) for name, use in used.items() if (limit := getattr(limits, name))}
        if limits.monthly_budget:
            unspent = as_cost(limits.monthly_budget) - self.this_month(tenant).cost
            left["monthly_budget"] = as_money(max(0, unspent - account.reserved_cost))
        return left

    def headers(self, tenant: str) -> dict[str, str]:
        limits, account, headers = self.limits_of(tenant), self.accounts[tenant], {}
        for name, left in self.remaining(tenant).items():
            headers[f"x-ratelimit-limit-{_HEADERS[name]}"] = str(getattr(limits, name))
            headers[f"x-ratelimit-remaining-{_HEADERS[name]}"] = str(left)
            if last_minute := {"rpm": account.starts, "tpm": account.spent}.get(name):
                headers[f"x-ratelimit-reset-{_HEADERS[name]}"] = f"{last_minute.seconds_to_empty(self.monotonic())}s"
        return headers

    def require(self, tenant: str, **wanted: int) -> None:
        limits, remaining = self.limits_of(tenant), self.remaining(tenant)
        short = [name for name, amount in wanted.items() if amount > remaining.get(name, amount)]
        for name in short:
            if wanted[name] > (limit := getattr(limits, name)):
                raise ApiError(
                    400,
                    "exceeds_tenant_limit",
                    f"This request needs up to {wanted[name]} tokens, for prompt and output, and your limit is "
                    f"{limit} {_NOUNS[name]}. Shorten the prompt, or lower or leave out the maximum output.",
                )
        if short:
            refusals = (self._refusal(tenant, name, wanted[name], remaining[name]) for name in short)
            raise max(refusals, key=lambda refusal: int(refusal.headers["retry-after"]))

    def require_budget(self, tenant: str, cost: int) -> None:
        """A request that costs nothing is served even when the budget is spent."""
        if not (cost and (budget := self.limits_of(tenant).monthly_budget)):
            return
        unspent = as_cost(budget) - self.this_month(tenant).cost
        if cost > (left := unspent - self.accounts[tenant].reserved_cost):
            problem = (
                f"This request may cost up to {as_money(cost):g}, "
                f"and {as_money(max(0, left)):g} of your monthly budget of {budget} is left."
            )
            raise self._out_of_quota(problem) if cost > unspent else too_many(problem, 1)

    def _out_of_quota(self, problem: str) -> ApiError:
        renewal = month_of(now := self.clock())[1]
        headers = {"retry-after": str(math.ceil((renewal - now) / 1000)), "x-should-retry": "false"}
        return ApiError(429, "insufficient_quota", f"{problem} It renews on {iso(renewal)[:10]}.", headers=headers)

    def _refusal(self, tenant: str, name: str, wanted: int, left: float) -> ApiError:
        limit, account = getattr(self.limits_of(tenant), name), self.accounts[tenant]
        need = f" This request needs up to {wanted}, and {left} are left." if wanted > 1 else ""
        problem, seconds = f"You have reached your limit of {limit} {_NOUNS[name]}.{need}", 1.0
        if name == "monthly_tokens" and self.this_month(tenant).tokens + wanted > limit:
            return self._out_of_quota(problem)
        if last_minute := {"rpm": account.starts, "tpm": account.spent}.get(name):
            # The wait ignores reservations, because running requests may use less than they reserved.
            seconds = last_minute.seconds_until(self.monotonic(), limit - wanted)
        return too_many(problem, seconds)


class Lease:
    """One request's claim on its tenant's limits."""

    def __init__(self, meter: Meter, tenant: str, started: int) -> None:
        self.tokens = 0
        self._meter = meter
        self._tenant = tenant
        self._account = meter.accounts[tenant]
        self._started = started
        self._entered: int | None = None  # the monotonic time at which `enter` succeeded
        self._kv_tokens = self._cost = 0
        self.prices = FREE

    def enter(self) -> None:
        """Checks the limits that do not depend on the request's body, and counts the request as running."""
        self._meter.require(self._tenant, rpm=1, max_concurrent=1, monthly_tokens=1)
        self._entered = self._meter.monotonic()
        self._account.starts.add(self._entered, 1)
        self._account.hold(1, 0, 0)

    def reserve(
        self, prompts: Sequence[int], choices: int, outputs: Sequence[int], prices: Prices, *, in_turn: bool = False
    ) -> None:
        """Takes token counts for each prompt. A prompt is charged once, but each choice holds a copy of its KV.

        The inputs of an embedding model run `in_turn`, and keep no KV afterwards, so only the longest counts as held.
        """
        prompt, output, self.prices = sum(prompts), choices * sum(outputs), prices
        self._take(prompt + output, max(prompts) if in_turn else choices * prompt + output, prices.most(prompt, output))

    def extend(self) -> bool:
        """Tries to reserve one more token. Requests without max_tokens reserve as they go, so they block no others."""
        try:
            self._take(1, 1, self.prices.output)
        except ApiError:
            return False
        return True

    def note_unadmitted(self) -> float:
        """Counts an unadmitted request. Returns 0 if it may be logged, or else the seconds until one may be."""
        lately, now = self._account.unadmitted, self._meter.monotonic()
        if lately.total(now) < _UNADMITTED_A_MINUTE:
            lately.add(now, 1)
            return 0
        return lately.seconds_until(now, _UNADMITTED_A_MINUTE - 1)

    def settle(self, usage: Usage | None) -> None:
        """Releases the reservation and charges `usage`. Pass None for a refused request, which costs nothing."""
        account = self._account
        account.hold(-(self._entered is not None), -self.tokens, -self._kv_tokens, -self._cost)
        if usage:
            account.charge(self._started, self._meter.monotonic(), usage)
        elif self._entered is not None:
            account.starts.take_back(self._entered, 1)

    def _take(self, tokens: int, kv_tokens: int, cost: int) -> None:
        if self._meter.limits_of(self._tenant).on_tokens:
            self._meter.require(self._tenant, tpm=tokens, monthly_tokens=tokens, kv_tokens=kv_tokens)
            self._meter.require_budget(self._tenant, cost)
        self.tokens += tokens
        self._kv_tokens += kv_tokens
        self._cost += cost
        self._account.hold(0, tokens, kv_tokens, cost)
