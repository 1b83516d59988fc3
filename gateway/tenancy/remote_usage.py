"""Adds to the meter what tenants used elsewhere: before this server started, and at other gateways on this database."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, exists, select
from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.audit.control import registrations
from tenure.engine.audit.questions import outcomes, requests
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.times.period import Period
from tenure.engine.audit.writing import Database, read_head
from tenure.gateway.tenancy.meter import MINUTE, Meter, MeterAccount
from tenure.gateway.tenancy.prices import FREE, Prices, price_list
from tenure.gateway.tenancy.usage import CHARGES, COUNTED, ENDED, Usage, month_of, totals
from tenure.gateway.threads import on_own_thread

_POLL_SECONDS = 0.25
_LONGEST_REQUEST = 60 * MINUTE  # after a restart, a longer request counts towards the month but not the rates

_BEGUN = select(
    *requests.c["request", "chain", "model", "tenant", "started", "reserved_tokens", "prompt_tokens", "sequences"]
)
_Rows = list[Any]


class RemoteUsage:
    def __init__(self, database: Database, meter: Meter, own_chain: int) -> None:
        self._database = database
        self._meter = meter
        self._control: Head | None = None
        self._done = {own_chain}  # chains that need no polling: this gateway's own, and ended ones read to the end
        self._last_read: dict[int, int] = {}  # for each chain, the sequence number of the last record read
        self._ends: dict[int, int] = {}
        # Each request keeps the account that it began on, because its tenant's name may pass to a new tenant.
        # The number is the time at which it was added to the account's `starts`.
        self._running: dict[int, tuple[Any, MeterAccount, int]] = {}
        self._prices: dict[tuple[int, str], Prices] = {}

    def restore(self) -> None:
        """Rebuilds the meter from the log, so that a restart does not reset any tenant's rate limits or quota."""
        accounts, now = self._meter.accounts, self._meter.clock()
        shift = self._meter.monotonic() - now
        lately = select(requests.c.tenant, requests.c.started, outcomes.c.time, *CHARGES).select_from(ENDED)
        lately = lately.where(requests.c.started > now - _LONGEST_REQUEST, outcomes.c.time > now - MINUTE, COUNTED)
        with self._database.read() as connection:
            days = totals(connection, Period(month_of(now)[0]))
            ended = connection.execute(lately.order_by(outcomes.c.time)).all()
            self._find_chains(connection)
            self._last_read = {chain: read_head(connection, chain).seq for chain in self._last_read}
            unfinished = _BEGUN.where(requests.c.chain.in_(self._last_read.keys() - self._ends.keys()))
            has_outcome = exists().where(outcomes.c.request == requests.c.request)
            running = connection.execute(unfinished.where(~has_outcome)).all()

        for (tenant, day), usage in days:
            months, month = accounts[tenant].months, month_of(day)[0]
            months[month] = months[month].plus(usage)
        # If the clock has been set back, a logged time may be in the future. Such a time is treated as now.
        for tenant, _, time, *charges in ended:
            accounts[tenant].spent.add(min(time, now) + shift, Usage(1, *charges).tokens)
        for started, tenant in sorted((row.started, row.tenant) for row in ended):
            accounts[tenant].starts.add(min(started, now) + shift, 1)
        self._apply(list(running), [])

    async def run(self) -> None:
        while not self._database.file:  # a SQLite database has only one gateway, so there is nothing to poll
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(SQLAlchemyError):  # the log writer already reports database errors
                self._apply(*await on_own_thread(self._read_new))

    def _find_chains(self, connection: Connection) -> None:
        if (head := read_head(connection, CONTROL_CHAIN)) != self._control:
            self._prices = price_list(boots := registrations(connection))
            for boot in boots:
                if boot.serves and boot.chain not in self._done:
                    self._last_read.setdefault(boot.chain, 0)
                    self._ends |= {boot.chain: boot.end.seq} if boot.end else {}
            self._control = head

    def _read_new(self) -> tuple[_Rows, _Rows]:
        for chain in [chain for chain, seq in self._last_read.items() if seq == self._ends.get(chain)]:
            del self._last_read[chain], self._ends[chain]
            self._done.add(chain)
        begun: _Rows = []
        ended: _Rows = []
        with self._database.read() as connection:
            self._find_chains(connection)
            heads = {chain: read_head(connection, chain).seq for chain in self._last_read}
            for chain, seq in self._last_read.items():
                if heads[chain] > seq:
                    begun += connection.execute(_BEGUN.where(requests.c.chain == chain, requests.c.seq > seq))
                    results = select(outcomes.c.request, COUNTED, *CHARGES)
                    ended += connection.execute(results.where(outcomes.c.chain == chain, outcomes.c.seq > seq))
        self._last_read = heads
        return begun, ended

    def _apply(self, begun: _Rows, ended: _Rows) -> None:
        """Timestamps usage with this gateway's own clock for the rate limits, since another gateway's may be wrong."""
        accounts, now = self._meter.accounts, self._meter.monotonic()
        for request in begun:
            account = accounts[request.tenant]
            self._running[request.request] = request, account, now
            account.starts.add(now, 1)
            account.hold(1, request.reserved_tokens, _kv_tokens(request), self._most_cost(request))
        for key, counted, *charges in ended:
            if key in self._running:
                over, account, entered = self._running.pop(key)
                account.hold(-1, -over.reserved_tokens, -_kv_tokens(over), -self._most_cost(over))
                if counted:
                    account.charge(over.started, now, Usage(1, *charges).at(self._prices_of(over)))
                else:
                    account.starts.take_back(entered, 1)

    def _prices_of(self, request: Any) -> Prices:
        return self._prices.get((request.chain, request.model), FREE)

    def _most_cost(self, request: Any) -> int:
        prompt = min(request.prompt_tokens or 0, request.reserved_tokens)  # a refused request reserved nothing
        return self._prices_of(request).most(prompt, request.reserved_tokens - prompt)


def _kv_tokens(request: Any) -> int:
    """The tokens that a request reserves count each prompt once, but each choice holds its own copy of the KV."""
    copies = sum(json.loads(request.sequences)) - request.prompt_tokens if request.sequences else 0
    return int(request.reserved_tokens + copies)
