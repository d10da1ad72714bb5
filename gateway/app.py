"""The gateway: which path goes where, and what a refusal looks like."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterable
from typing import Self

import structlog
from aiohttp import web

from ..client.caller import Caller, new_id
from ..client.repeats import Repeats
from ..schemas.dialects import DIALECTS, resolve
from ..schemas.errors import Fault, Refusal, fault
from ..schemas.events import wire
from ..schemas.settings.models import Settings
from ..schemas.stored.audit import AuditRecord, Outcome
from ..transport.connection import Connection
from . import catalogue
from .access import Access, Identity
from .bodies import Budget, Hold
from .calls import JOBS, Calls, Incoming
from .dashboard import Dashboard
from .responses import json_response, respond
from .webhooks import Webhooks

log = structlog.get_logger()

_MODELS = re.compile(r"/(v1|v1beta)/models(?:/(.+))?")
_AZURE = re.compile(r"/openai(?:/v1|/deployments/([^/]+))?(/.+)")
_WEBHOOKS = "/webhooks/"
_BALANCE = "/api/client/balance"
_ALSO_SERVED = f"/v1/models, /model, {JOBS}{{id}}, {_WEBHOOKS}{{name}}, {_BALANCE}"
# Python and its libraries, Kafka's buffers, and the one body that is being parsed.
_PROGRAM_MB = 160
_INTERNAL = fault("internal", "The gateway failed. Its log has the reason.")


class Gateway:
    def __init__(
        self,
        settings: Settings,
        connection: Connection,
        observe: Callable[[AuditRecord], None],
        new_caller: Callable[[Connection, Iterable[str], str, Repeats], Caller] = Caller,
    ) -> None:
        self._settings = settings
        self.access = Access(settings)
        memory_mb = settings.gateway.memory_mb
        memory = max(memory_mb - _PROGRAM_MB, min(memory_mb, _PROGRAM_MB // 2)) << 20
        self.budget = Budget(memory * 7 // 8, settings.gateway.body_timeout_s)
        self._repeats = Repeats(memory // 8, observe)
        name = f"gateway-{secrets.token_hex(6)}"
        self.caller = new_caller(connection, settings.all_tenants, name, self._repeats)
        self.caller.spools = self.budget.spools
        self._calls = Calls(settings, self.caller)
        self._webhooks = Webhooks(settings, self.caller)
        self._dashboard = Dashboard(settings, self.caller, self.access)

    async def __aenter__(self) -> Self:
        await self.caller.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._dashboard.close()
        await self.caller.__aexit__()

    def ready(self) -> bool:
        return self.caller.has_workers() and not self.caller.kafka_is_down

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        incoming = Incoming(request, new_id(), Hold(self.budget))
        try:
            return await self._route(incoming)
        except Refusal as refusal:
            return self._refuse(incoming, refusal.fault)
        except Exception:
            log.exception("a request failed in the gateway", request=incoming.id)
            if request.writer.output_size:
                raise  # Part of a response is out, so all that is left is to cut the connection.
            return self._refuse(incoming, _INTERNAL)
        finally:
            incoming.hold.release()

    def _refuse(self, incoming: Incoming, why: Fault) -> web.Response:
        if identity := incoming.identity:
            how = identity.key_name, "", incoming.trace, incoming.dialect.name
            outcome = Outcome(self.caller.name, incoming.id, why.status, -1, *how)
            self._repeats.refused(identity.tenant, outcome, why, incoming.plan)
        return respond(wire.failure(why), incoming.dialect, incoming.id)

    async def _route(self, incoming: Incoming) -> web.StreamResponse:
        request = incoming.request
        path, deployment = request.path, None
        # These two have their own ways of knowing who is calling.
        if path.startswith(_WEBHOOKS):
            _allow(request, "POST")
            return await self._webhooks.receive(incoming, path.removeprefix(_WEBHOOKS))
        if path == "/" or path.startswith("/dashboard/"):
            _allow(request, "GET")
            return await self._dashboard.handle(request)
        if _is_gemini(request):
            incoming.dialect = DIALECTS["gemini"]
        identity = incoming.identity = self.access.identify(request)
        if via := request.headers.get("via"):
            self._check_loop(via)
        if path.startswith("/openai/") and (azure := _AZURE.fullmatch(path)):
            deployment, path = azure[1], f"/v1{azure[2]}"

        if path == "/model":
            _allow(request, "POST")
            return await self._calls.question(incoming, identity)
        if path.startswith(JOBS):
            _allow(request, "GET", "DELETE")
            return await self._calls.job(incoming, identity, path.removeprefix(JOBS))
        if path == _BALANCE:
            _allow(request, "GET")
            return json_response(catalogue.balance(self.caller, self._settings, identity.tenant))
        if request.method == "GET" and (listing := _MODELS.fullmatch(path)):
            return self._models(incoming, identity, listing[2])
        try:
            resolve(path)
        except Refusal as unknown:
            hint = "" if path.startswith("/v1") else ". An OpenAI SDK's base URL ends in /v1"
            raise Refusal("not_found", f"{unknown}, {_ALSO_SERVED}{hint}") from None
        _allow(request, "POST")
        return await self._calls.api(incoming, identity, path, deployment)

    def _models(self, incoming: Incoming, identity: Identity, name: str | None) -> web.Response:
        dialect = incoming.dialect
        models = catalogue.models(self.caller, identity.tenant, dialect)
        if name is None:
            return json_response(dialect.listing(models))
        if name not in models:
            raise Refusal("model_not_found", "No such model is listed for this tenant")
        return json_response(dialect.model(name, models[name]))

    def _check_loop(self, via: str) -> None:
        if any(f"carpool-{name}" in via for name in self.caller.control.cluster.reports):
            why = "A route's base_url points at Carpool itself. Point it at the provider."
            raise Refusal("invalid_request", why)


def _is_gemini(request: web.BaseRequest) -> bool:
    path = request.path
    if ":" in path and "/models/" in path and request.method == "POST":
        return True
    # Both dialects list their models at /v1/models, but each sends its key in its own way.
    keyed = "x-goog-api-key" in request.headers or (request.query_string and "key" in request.query)
    return path.startswith("/v1beta") or bool(keyed)


def _allow(request: web.BaseRequest, *methods: str) -> None:
    if request.method not in methods:
        raise Refusal("method_not_allowed", f"This path takes {' or '.join(methods)}")
