"""Prices for the quotes that commands give before they spend."""

from __future__ import annotations

import time

from ..dispatch.money.list_prices import list_price
from ..schemas.planning.plan import Plan
from ..schemas.settings.models import Settings
from ..schemas.settings.prices import Price, price_finder


class Pricing:
    def __init__(self, settings: Settings) -> None:
        self._routes = settings.routes
        self._written = price_finder(settings.prices)

    def of(self, plan: Plan) -> Price | None:
        """The price in `[prices]`, or else the list price."""
        if price := self._written(plan.lane.model):
            return price
        route = self._routes.get(plan.lane.route)  # The workers' settings may have others.
        return route and list_price(route.base_url, plan.lane.model, time.time())
