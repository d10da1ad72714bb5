"""What a route's provider says of itself: the models that it has, and the money that is left."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import cast

import structlog

from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects.refusals import number
from ...schemas.dialects.values import obj, objs
from ...schemas.planning.plan import Plan
from ...schemas.settings.routes import Balance
from ...schemas.stored.control import Catalogue
from ..call import Result
from .client import Provider

log = structlog.get_logger()

_CATALOGUE_S = 300
# A model that was just pulled or released is found at its first request after this long.
_RECHECK_S = 10
_MAX_PAGES = 20
# A model that is never listed may be deployed at any time, so a call is tried again after this.
_REFUSED_S = 60
_MAX_NAMES = 1000  # Callers choose the names, so those that are remembered must not pile up.


class Watch:
    """Polls one route's catalogue and balance, and publishes the catalogue when it changes."""

    def __init__(self, provider: Provider, publish: Callable[[Catalogue], None]) -> None:
        self.provider, self._publish = provider, publish
        self._route = provider.route
        self._models: dict[str, Json] = {}
        self._names: set[str] = set()
        # For unlisted models, by name and endpoint: until when a call's refusal stands.
        self._refused_until: dict[tuple[str, str], float] = {}
        self._listed_at = -math.inf
        self._listing: asyncio.Task[None] | None = None
        self._polling: list[asyncio.Task[None]] = []
        self._loop = asyncio.get_running_loop()
        self.spent = False

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        return self._polling + ([self._listing] if self._listing else [])

    def start(self) -> list[asyncio.Task[None]]:
        """Begin to poll. Returns the tasks that take the first readings."""
        firsts = [self.refresh()]
        self._polling = [asyncio.create_task(self._keep_listing())]
        if balance := self._route.balance:
            firsts.append(asyncio.create_task(self._read_balance(balance)))
            self._polling += firsts[-1], asyncio.create_task(self._keep_balance(balance))
        return firsts

    def stop(self) -> None:
        for task in self.tasks:
            task.cancel()
        self._polling, self._listing = [], None

    def lacks(self, plan: Plan) -> bool:
        """Whether the provider does not list the model, and has just refused a call for it."""
        if not self._refused_until:
            return False
        until = self._refused_until.get((plan.lane.model, plan.target.path), -math.inf)
        return self._loop.time() < until and self._is_unlisted(plan.lane.model)

    def note_not_found(self, plan: Plan, *, model: str, result: Result) -> None:
        """Learn from a call that got HTTP 404."""
        # The 404 may be for something else that the request names, such as a file.
        body = result.answer.body
        about_model = b"model_not_found" in body or model.encode(errors="replace") in body
        if about_model and not plan.stateful and self._is_unlisted(model):
            if len(self._refused_until) >= _MAX_NAMES:
                del self._refused_until[next(iter(self._refused_until))]
            self._refused_until[model, plan.target.path] = self._loop.time() + _REFUSED_S

    def _is_unlisted(self, model: str) -> bool:
        if not self._names or not self._route.check_models or model in self._route.models:
            return False
        # Ollama lists `name:latest` for `name`, and OpenRouter takes `name:variant` for `name`.
        return model.removeprefix("models/").partition(":")[0].lower() not in self._names

    @property
    def stale(self) -> bool:
        return self._loop.time() - self._listed_at > _RECHECK_S

    def refresh(self) -> asyncio.Task[None]:
        """Read the catalogue again, or join the reading that is under way."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.create_task(self._list())
        return self._listing

    async def _keep_listing(self) -> None:
        while True:
            await asyncio.sleep(_CATALOGUE_S if self._models else 3 * _RECHECK_S)
            await self.refresh()

    async def _list(self) -> None:
        if not self.provider.dialect.kind(self._route.kind).lists_models:
            return
        provider, page = self.provider, ""
        models: dict[str, Json] = {}
        try:
            for _ in range(_MAX_PAGES):
                data = await provider.get(provider.dialect.catalogue_address(self._route, page))
                found, page = provider.dialect.catalogue_page(data)
                models |= found
                if not page:
                    break
        except (OSError, LookupError) as error:
            log.debug("no model catalogue", route=provider.name, error=str(error))
            self._names = set()
            return
        finally:
            self._listed_at = self._loop.time()
        # A server with one model loaded, such as llama.cpp or TEI, answers to any name.
        complete = len(models) > 1 and not page
        self._names = {name.partition(":")[0].lower() for name in models} if complete else set()
        if models != self._models:
            self._models = models
            self._publish(Catalogue(route=provider.name, models=models))

    async def _keep_balance(self, balance: Balance) -> None:
        while True:
            await asyncio.sleep(balance.interval_s)
            await self._read_balance(balance)

    async def _read_balance(self, balance: Balance) -> None:
        try:
            amount = amount_in(await self.provider.get(balance.url), balance.field)
        except OSError:
            amount = None
        if amount is None:
            log.warning("the provider's balance is unknown", route=self.provider.name)
        self.spent = amount is not None and amount <= 0


def amount_in(data: object, field: str) -> float | None:
    """The number, or the text of one, at a dotted path such as `accounts.0.balance`."""
    for name in field.split("."):
        if isinstance(data, list):
            data = {str(index): item for index, item in enumerate(objs(cast(object, data)))}
        data = obj(data).get(name)
    text = str(data)
    amount = number(text.removeprefix("-"))
    return amount and (-amount if text.startswith("-") else amount)
