"""Serving the dashboard. It reads nothing from Kafka until somebody opens it."""

from __future__ import annotations

import asyncio
import re
import time
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec
from aiohttp import web
from aiokafka.errors import KafkaError

from ...client.caller import Caller
from ...schemas.errors import Refusal
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.settings.policy import Policy
from ...schemas.stored.control import Cluster
from ...transport.tasks import end
from ..access import Access
from ..responses import json_response
from .routes import route_rows
from .search import Search, filter_of
from .tenants import tenant_rows
from .watch import Watch
from .window import STEPS_S

_FILES = {
    "/": ("index.html", "text/html"),
    "/dashboard/app.js": ("app.js", "text/javascript"),
    "/dashboard/views.js": ("views.js", "text/javascript"),
    "/dashboard/elements.js": ("elements.js", "text/javascript"),
    "/dashboard/stories.js": ("stories.js", "text/javascript"),
    "/dashboard/style.css": ("style.css", "text/css"),
    "/dashboard/icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}
_SPANS = {str(span_s): span_s for span_s in STEPS_S}
# Requests have the loop to themselves for this long after each small run of records.
_REST_S = 0.005
_MAX_SEARCHES = 4
_PLAIN_NAME = re.compile(r"[\w.:/-]+", re.ASCII)  # No pattern, and safe in a shell's quotes.
_NOT_FOR_TEXT = re.compile("embed|image|dall-e|whisper|tts|audio|moderation|realtime")
_NO_ADMIN_KEY = (
    "The dashboard shows every tenant, so it needs an admin key, and none is set. Set "
    "gateway.admin_key_env to the name of a variable that holds one, or gateway.admin_key_file to "
    "a file that does. Then restart the gateway."
)
# With no heartbeat and no answer for this long, Kafka is down. Workers count as alive for longer.
_SILENT_S = 3
_UNREADABLE = (
    "The gateway cannot read the audit and dead-letters topics. Check that Kafka is up, and that "
    "the gateway may read them."
)


class Dashboard:
    def __init__(self, settings: Settings, caller: Caller, access: Access) -> None:
        self._settings, self._caller, self._access = settings, caller, access
        self._watches: dict[int, Watch] = {}
        self._resting = asyncio.Lock()
        self._searches = asyncio.Semaphore(_MAX_SEARCHES)

    def reconfigure(self, settings: Settings, access: Access) -> None:
        self._settings, self._access = settings, access

    async def close(self) -> None:
        await end(*(watch.task for watch in self._watches.values()))

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Serve one of the page's files, or its data. Raises Refusal."""
        if file := _FILES.get(request.path):
            self._access.check_page(request)
            name, kind = file
            return web.Response(text=_read(name), content_type=kind, headers=_HEADERS)
        if self._access.lacks_admin_key:
            error = {"message": _NO_ADMIN_KEY, "code": "unauthorized"}
            return json_response({"error": error, "can_sign_in": False}, status=401, **_HEADERS)
        self._access.check_admin(request)
        if request.path == "/dashboard/state":
            response = json_response(await self._state(request.query.get("span_s", "300")))
        elif request.path == "/dashboard/look-up":
            response = json_response(await self._look_up(request))
        else:
            raise Refusal("not_found", "The dashboard is at /")
        response.headers.update(_HEADERS)
        return response

    async def _state(self, span: str) -> dict[str, Any]:
        if span not in _SPANS:
            raise Refusal("invalid_request", f"span_s must be one of {', '.join(_SPANS)}")
        watch = self._watch(_SPANS[span])
        caller, settings = self._caller, self._settings
        cluster, policy = caller.control.cluster, caller.planner.policy
        if not watch.kafka_answered.is_set() and time.time() > cluster.heard_at + _SILENT_S:
            await _wait(watch.kafka_answered, 2)
        await _wait(watch.loaded, 1)  # A short history is worth the wait; a long one fills in.
        now, heard_at = time.time(), max(cluster.heard_at, watch.kafka_answered_at)
        is_down = caller.kafka_is_down or now > heard_at + _SILENT_S
        if watch.failed and not is_down:
            raise Refusal("unavailable", _UNREADABLE)
        window, workers = watch.window, cluster.workers(now)
        state = window.summary(now)
        calls, throttled = window.unaudited.beyond_the_audit(workers)
        state["totals"]["calls"] += calls
        state["totals"]["throttled"] += throttled
        state["dead_letters"] = [
            each | {"redriven_at": cluster.redriven_at(each["number"], each["at"])}
            for each in state["dead_letters"]
        ]
        return state | {
            "now": now,
            "loading": not watch.loaded.is_set(),
            "behind_s": watch.behind_s(now),
            "priced": bool(settings.prices),
            "needs_keys": self._access.needs_keys,
            "model": _some_model(policy, cluster),
            "routes": route_rows(policy.routes, settings, cluster, window.last_minute(now), now),
            "tenants": tenant_rows(
                window.tenants,
                names=policy.tenants,
                rules=settings.tenants,
                cluster=cluster,
                now=now,
            ),
            "tenant_count": len(policy.tenants),
            "pipelines": [
                {"name": name} | msgspec.structs.asdict(report)
                for name, report in sorted(cluster.pipelines(now).items())
            ],
            "cluster": {
                "workers": sum(bool(each.partitions) for each in workers),
                "flights": sum(each.flights for each in workers),
                "waiters": sum(each.waiters for each in workers),
                "serving": caller.has_workers(),
                "unserved": cluster.unserved(watch.request_ends, now),
                "kafka_is_down": is_down,
                "kafka_heard_at": heard_at,
            },
        }

    def _watch(self, span_s: int) -> Watch:
        """Everyone who looks at one span shares its reading."""
        watch = self._watches.get(span_s)
        if watch is None:
            watch = self._watches[span_s] = Watch(self._caller.connection, span_s, self._pace)
            watch.task.add_done_callback(lambda _: self._watches.pop(span_s))
        watch.looked_at = time.monotonic()
        return watch

    async def _look_up(self, request: web.BaseRequest) -> dict[str, Any]:
        wanted = filter_of(request.query)
        if self._searches.locked():
            raise Refusal("unavailable", "Too many look-ups are running", retry_after_s=5)
        async with self._searches:
            try:
                return await Search(self._caller, wanted, self._pace).run()
            except (SetupError, KafkaError):
                raise Refusal("unavailable", _UNREADABLE) from None

    async def _pace(self) -> None:
        """Readers rest in turn, so that many of them take no more of the loop than one."""
        async with self._resting:
            await asyncio.sleep(_REST_S)


async def _wait(event: asyncio.Event, longest_s: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), longest_s)


def _some_model(policy: Policy, cluster: Cluster) -> str:
    """For a line to try. Empty if no route names or lists one that writes text."""
    named = (model for route in policy.routes.values() for model in route.models)
    listed = (model for name in policy.routes for model in cluster.catalogues.get(name, ()))
    usable = (each for each in (*named, *listed) if _PLAIN_NAME.fullmatch(each))
    return next((each for each in usable if not _NOT_FOR_TEXT.search(each)), "")


@cache
def _read(name: str) -> str:
    return (files(str(__package__)) / "static" / name).read_text("utf-8")
