"""Finding a model's entry in `[prices]`."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase

from .settings import Price


def price_of(prices: Mapping[str, Price], model: str) -> Price | None:
    """The entry under its own name, or else under the first pattern that matches."""
    matching = (price for name, price in prices.items() if fnmatchcase(model, name))
    return prices.get(model) or next(matching, None)
