"""Providers' list prices, from the table that ships in the genai-prices package.

The table is as old as that package's release, and nothing is fetched.
"""

from __future__ import annotations

from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING

from ...schemas.settings.prices import LongRates, Price

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice, Provider

_RATES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
}
# These cost many times as much as text, and a `Usage` does not tell them from it.
_OTHER_OUTPUTS = ("output_audio_mtok", "output_image_mtok")
# Its flex tier has more capacity, at the ordinary price.
_FULL_PRICE_FLEX = ("groq",)


@lru_cache(maxsize=256)
def provider_at(base_url: str) -> Provider | None:
    """The listed provider that has this address."""
    if not base_url.startswith("https://"):
        return None  # A server of one's own, for which the table's memory is not worth taking.
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider(None, None, base_url)
    except LookupError:
        return None


def list_price(base_url: str, model: str, now: float) -> Price | None:
    """None for a model that is not listed, or is not priced by tokens of text."""
    provider = provider_at(base_url)
    return _list_price(base_url, model, int(now // 3600)) if provider else None


@lru_cache(maxsize=1024)
def _list_price(base_url: str, model: str, hour: int) -> Price | None:
    """Listed prices have dates, and some have hours of the day."""
    from genai_prices.data_snapshot import get_snapshot

    provider, at = provider_at(base_url), datetime.fromtimestamp(hour * 3600, UTC)
    assert provider is not None
    listed = provider.find_model(model.lower(), all_providers=get_snapshot().providers)
    if listed is None:
        return None
    usual = listed.get_prices(at)
    rates = _rates(usual, tokens=0)
    if "input" not in rates or any(getattr(usual, name, None) for name in _OTHER_OUTPUTS):
        return None
    factors = {"flex": 1.0} if provider.id in _FULL_PRICE_FLEX else {}
    for tier, field in (
        ("flex", "service_tier"),
        ("priority", "service_tier"),
        ("batch", "processing"),
    ):
        in_tier = _rates(listed.get_prices(at, {field: tier}), tokens=0)["input"]
        if rates["input"] and in_tier not in (0, rates["input"]):
            factors[tier] = in_tier / rates["input"]
    step = next(iter(getattr(usual.input_mtok, "tiers", ())), None)
    long = step and LongRates(over_tokens=step.start, **_rates(usual, tokens=step.start + 1))
    return Price.model_validate(rates | factors | {"long": long})


def _rates(prices: ModelPrice, *, tokens: int) -> dict[str, float]:
    """Those that are listed, for a prompt of this length."""
    rates: dict[str, float] = {}
    for name, listed_as in _RATES.items():
        if (rate := getattr(prices, listed_as)) is not None:
            steps = [each.price for each in getattr(rate, "tiers", ()) if tokens > each.start]
            rates[name] = float(steps[-1] if steps else getattr(rate, "base", rate))
    return rates
