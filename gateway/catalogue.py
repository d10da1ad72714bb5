"""What a tenant may ask about itself: its models and its balance."""

from __future__ import annotations

import time
from contextlib import suppress

from ..client.caller import Caller
from ..schemas.bodies.fingerprint import Json
from ..schemas.dialects.base import Dialect
from ..schemas.errors import Refusal
from ..schemas.settings.models import Settings
from ..schemas.stored.account_names import budget_account


def models(caller: Caller, tenant: str, dialect: Dialect) -> dict[str, Json]:
    """Each model and alias that the tenant could call in this dialect, with its entry."""
    planner, catalogues = caller.planner, caller.control.cluster.catalogues
    found: dict[str, Json] = {}
    for name, route in planner.policy.routes.items():
        named: dict[str, Json] = {
            model: {} for model in route.models if not set(model) & set("*?[")
        }
        known: dict[str, Json] = named | catalogues.get(name, {})
        aliases = {
            alias: known.get(model, {})
            for alias, model in planner.policy.aliases.items()
            if model in known or name not in catalogues
        }
        for model, entry in (known | aliases).items():
            # The same choice as a request gets, so that only what would be served is listed.
            with suppress(Refusal):
                if planner.lane(tenant, dialect.name, model, priority=0).route == name:
                    found[model] = entry
    return found


def balance(caller: Caller, settings: Settings, tenant: str) -> Json:
    """What the tenant has spent in this budget period, and what it has left."""
    rules = settings.all_tenants[tenant]
    account = budget_account(tenant, rules.budget_period, time.time())
    spent = round(caller.control.cluster.totals.get(account, 0), 9)
    budget = rules.budget_usd
    left = None if budget is None else round(budget - spent, 9)
    return {
        "tenant": tenant,
        "period": rules.budget_period,
        "balance": {
            "budget_usd": budget,
            "spent_usd": spent,
            "balance_usd": left,
            "available_balance_usd": left and max(0, left),
            "low_balance": budget is not None and spent >= 0.9 * budget,
        },
    }
