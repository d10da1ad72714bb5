"""What a route's provider says of itself: the models that it has, and the money that is left."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from functools import reduce

import structlog

from ..schemas.control import Catalogue
from ..schemas.dialects.base import obj
from ..schemas.fingerprint import Json
from .provider import Provider
from .signals import number

log = structlog.get_logger()

_CATALOGUE_S = 300
# A model that was just pulled or released is found at its first request after this long.
_RECHECK_S = 10
_MAX_PAGES = 20


class Watch:
    def __init__(self, provider: Provider, publish: Callable[[Catalogue], None]) -> None:
        self._provider, self._publish = provider, publish
        self._route = provider.route
        self._models: dict[str, Json] = {}
        self._names: set[str] = set()
        self._listed_at = 0.0
        self._listing: asyncio.Task[None] | None = None
        self.spent = False

    async def run(self) -> None:
        try:
            await asyncio.gather(self._keep_listing(), self._keep_balance())
        finally:
            if self._listing:
                self._listing.cancel()

    def lacks(self, model: str) -> bool:
        """An unknown catalogue lacks nothing."""
        if not self._names or not self._route.check_models or model in self._route.models:
            return False
        # Ollama lists `name:latest` for `name`, and OpenRouter takes `name:variant` for `name`.
        return model.removeprefix("models/").partition(":")[0].lower() not in self._names

    @property
    def stale(self) -> bool:
        return time.monotonic() - self._listed_at > _RECHECK_S

    def refresh(self) -> asyncio.Task[None]:
        if self._listing is None or self._listing.done():
            self._listing = asyncio.create_task(self._list())
        return self._listing

    async def _keep_listing(self) -> None:
        while True:
            await asyncio.sleep(_CATALOGUE_S if self._models else 3 * _RECHECK_S)
            await self.refresh()

    async def _list(self) -> None:
        if (
            self._route.kind == "azure"
        ):  # Its catalogue names models, while callers name deployments.
            return
        provider, page = self._provider, ""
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
            self._listed_at = time.monotonic()
        # A server with one model loaded, such as llama.cpp or TEI, answers to any name.
        complete = len(models) > 1 and not page
        self._names = {name.partition(":")[0].lower() for name in models} if complete else set()
        if models != self._models:
            self._models = models
            self._publish(Catalogue(route=provider.name, models=models))

    async def _keep_balance(self) -> None:
        while balance := self._route.balance:
            try:
                data: object = await self._provider.get(balance.url)
            except OSError:
                data = None
            found = str(
                reduce(lambda node, name: obj(node).get(name), balance.field.split("."), data)
            )
            amount = number(found.removeprefix("-"))
            if amount is None:
                log.warning("the provider's balance is unknown", route=self._provider.name)
            self.spent = amount is not None and (amount == 0 or found.startswith("-"))
            await asyncio.sleep(balance.interval_s)
