"""The routes' providers and their watches, through changes of settings."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from ..schemas.settings.models import Settings
from ..schemas.stored.control import VIA, Catalogue
from .provider.client import Provider
from .provider.http import Http
from .provider.owners import IdOwners
from .provider.watch import Watch


class Providers:
    """A `Provider` has one address and one key for life, so an attempt never mixes two routes'."""

    def __init__(self, *, http: Http, worker: str, publish: Callable[[Catalogue], None]) -> None:
        self._http, self._publish = http, publish
        # So that a gateway can tell when its own worker is calling it.
        self._via = f"1.1 {VIA}{worker}"
        self._watching = False
        self.by_route: dict[str, Provider] = {}
        self.watches: dict[str, Watch] = {}

    def make(self, settings: Settings, owners: IdOwners | None) -> dict[str, Provider]:
        """Reads the keys, and changes nothing. Raises SetupError."""
        return {
            name: Provider(name=name, route=route, http=self._http, via=self._via, owners=owners)
            for name, route in settings.routes.items()
        }

    def use(self, providers: dict[str, Provider]) -> None:
        """Those that are left out stay, unwatched, for the attempts that are still running."""
        for name in self.by_route.keys() - providers.keys():
            self.watches[name].stop()
        for name, provider in providers.items():
            former, watch = self.by_route.get(name), self.watches.get(name)
            is_same = former and former.route.identity == provider.route.identity
            if former and is_same:
                provider.succeed(former)
            if former and watch and watch.tasks and former.route == provider.route:
                watch.provider = provider
                continue
            if watch:
                watch.stop()
            self.watches[name] = Watch(provider, self._publish)
            if self._watching:
                self.watches[name].start()
        self.by_route |= providers

    def watch(self) -> list[asyncio.Task[None]]:
        """Begin to poll. Returns the tasks that take the first readings."""
        self._watching = True
        return [task for watch in self.watches.values() for task in watch.start()]


def with_retired(settings: Settings, former: Settings) -> Settings:
    """The settings with the tenants and routes that they drop, whose running calls must be settled.

    No new call is planned for those, and no pool or fallback leads to them.
    """
    alone = {"pool": None, "fallback": list[object]()}
    routes = {
        name: route.model_copy(update=alone)
        for name, route in former.routes.items()
        if name not in settings.routes
    }
    tenants = former.all_tenants | settings.all_tenants
    return settings.model_copy(update={"routes": settings.routes | routes, "tenants": tenants})
