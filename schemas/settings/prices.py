"""`[prices]`: what models cost."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, NamedTuple

from pydantic import Field

from .fields import Count, Positive
from .policy import Section

Dollars = Annotated[float, Field(ge=0)]
_WRITE_1H = 2  # Times the price of input.


class Usage(NamedTuple):
    """What a provider bills one call for."""

    tokens_in: int = 0  # All of them, the next two included.
    tokens_out: int = 0
    cached: int = 0  # Read from the provider's prompt cache.
    written: int = 0  # To that cache.
    written_1h: int = 0  # The part of `written` that is kept for an hour.
    units: int = 1  # How often the price of a call is due: once for each image.
    tier: str = ""  # `flex`, `batch` or `priority`, if it was served so.
    estimated: bool = False  # The provider did not say, so the tokens are a guess.


class Rates(Section):
    input: Dollars = Field(default=0, description="USD per million input tokens.")
    output: Dollars = Field(default=0, description="USD per million output tokens.")
    cached_input: Dollars | None = Field(
        default=None, description="For input read from the prompt cache. Absent: as `input`."
    )
    cache_write: Dollars | None = Field(
        default=None, description="For input written to that cache. Absent: as `input`."
    )
    cache_write_1h: Dollars | None = Field(
        default=None, description="The same, if it is kept for an hour. Absent: twice `input`."
    )

    def of_tokens(self, usage: Usage) -> float:
        def or_input(rate: float | None, times: float = 1) -> float:
            return times * self.input if rate is None else rate

        # A provider's counts need not add up, and no part may come out below nothing.
        cached = min(usage.cached, usage.tokens_in)
        written = min(usage.written, usage.tokens_in - cached)
        written_1h = min(usage.written_1h, written)
        return (
            (usage.tokens_in - cached - written) * self.input
            + cached * or_input(self.cached_input)
            + (written - written_1h) * or_input(self.cache_write)
            + written_1h * or_input(self.cache_write_1h, _WRITE_1H)
            + usage.tokens_out * self.output
        ) / 1e6


class LongRates(Rates):
    over_tokens: Count = Field(description="These rates hold for a call with more input.")


class Price(Rates):
    call: Dollars = Field(default=0, description="USD per answered call, or per image made.")
    flex: Positive = Field(default=0.5, description="The factor on a call served as flex.")
    batch: Positive = Field(default=0.5, description="The factor on a row of a batch.")
    priority: Positive = Field(default=2, description="The factor on a call served as priority.")
    long: LongRates | None = Field(default=None, description="Other rates for long prompts.")

    def factor(self, tier: str) -> float:
        return {"flex": self.flex, "batch": self.batch, "priority": self.priority}.get(tier, 1)

    def cost(self, usage: Usage) -> float:
        is_long = self.long and usage.tokens_in > self.long.over_tokens
        rates = self.long if self.long and is_long else self
        return (self.call * usage.units + rates.of_tokens(usage)) * self.factor(usage.tier)

    def of(self, tokens_in: int, tokens_out: int) -> float:
        """With no discount."""
        return self.cost(Usage(tokens_in=tokens_in, tokens_out=tokens_out))


def price_finder(prices: Mapping[str, Price]) -> Callable[[str], Price | None]:
    """Gives a model's entry: that of its name, or else of the first pattern that matches."""

    @lru_cache(maxsize=1024)
    def price_of(model: str) -> Price | None:
        if not model:  # The call runs none, as when a file is read.
            return Price()
        matching = (price for name, price in prices.items() if fnmatchcase(model, name))
        return prices.get(model) or next(matching, None)

    return price_of
