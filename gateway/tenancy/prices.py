"""Turns tokens into cost. Each boot logs its prices, so a later change of price leaves past costs as they were.

Costs are whole numbers of 10⁻¹² of the operator's currency, so that sums are exact in any order.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tenure.engine.audit.control import Registration

_UNITS = 10**12
_TOKENS = 10**6  # a price is given for this many


def as_cost(money: float) -> int:
    return round(money * _UNITS)


def as_money(cost: int) -> float:
    return cost / _UNITS


class Prices(NamedTuple):
    """The cost of one token of each kind."""

    input: int = 0
    cached_input: int = 0
    output: int = 0

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Prices":
        plain, cached, output = (settings.get(f"{kind}_price") for kind in cls._fields)
        return cls(*(as_cost((price or 0) / _TOKENS) for price in (plain, plain if cached is None else cached, output)))

    def cost(self, prompt_tokens: int, cached_tokens: int, output_tokens: int) -> int:
        fresh_tokens = prompt_tokens - cached_tokens
        return fresh_tokens * self.input + cached_tokens * self.cached_input + output_tokens * self.output

    def most(self, prompt_tokens: int, output_tokens: int) -> int:
        """The most that so many tokens can cost, whatever the prefix cache holds."""
        return prompt_tokens * max(self.input, self.cached_input) + output_tokens * self.output


FREE = Prices()


def price_list(boots: Iterable[Registration]) -> dict[tuple[int, str], Prices]:
    """By chain and model. It leaves out the models that were free."""
    logged = ((boot.chain, *model) for boot in boots if boot.serves for model in boot.models.items())
    listed = {(chain, name): Prices.of(detail.settings) for chain, name, detail in logged}
    return {key: prices for key, prices in listed.items() if prices != FREE}
