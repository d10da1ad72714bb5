"""The gateway: it identifies each caller, hands on the request, and answers any refusal."""

from __future__ import annotations

import asyncio
import re
import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import Self

import structlog
from aiohttp import web

from ..client.caller import Caller, new_id
from ..client.repeats import Repeats
from ..schemas.dialects.endpoint import SharedAs
from ..schemas.errors import Fault, Refusal, fault
from ..schemas.events import wire
from ..schemas.settings.environment import SetupError
from ..schemas.settings.models import Settings
from ..schemas.stored.audit import AuditRecord, Outcome
from ..schemas.stored.control import VIA
from ..transport.connection import Connection
from . import catalogue
from .access import Access, Identity
from .bodies import Budget, Hold
from .calls import Calls, Incoming
from .dashboard import Dashboard
from .responses import json_response, respond
from .routing import Match, Resource, Router
from .webhooks import Webhooks

log = structlog.get_logger()

# Python and its libraries, Kafka's buffers, and the one body that is being parsed.
_PROGRAM_MB = 160
# How long a reload waits for the workers to have a new tenant.
_NEW_TENANT_S = 20
# These have their own ways of knowing who is calling.
_SELF_IDENTIFYING = (Resource.WEBHOOK, Resource.DASHBOARD)
_OWN_ID = re.compile(r"[ -~]{1,200}")
_INTERNAL = fault("internal", "The gateway failed. Its log has the reason.")


class Gateway:
    """Use it in `async with`, and give `handle` to a `Server`."""

    def __init__(
        self,
        settings: Settings,
        connection: Connection,
        observe: Callable[[AuditRecord], None],
        new_caller: Callable[[Connection, Iterable[str], str, Repeats], Caller] = Caller,
    ) -> None:
        """`observe` is given the audit record of each request that ends in the gateway."""
        self._settings = settings
        self._router = Router()
        self.access = Access(settings)
        memory_mb = settings.gateway.memory_mb
        memory = max(memory_mb - _PROGRAM_MB, min(memory_mb, _PROGRAM_MB // 2)) << 20
        self.budget = Budget(max_bytes=memory * 7 // 8, timeout_s=settings.gateway.body_timeout_s)
        self._repeats = Repeats(memory // 8, observe)
        name = f"gateway-{secrets.token_hex(6)}"
        self.caller = new_caller(connection, settings.all_tenants, name, self._repeats)
        self.caller.spools = self.budget.spools
        self._calls = Calls(settings, self.caller, self.access)
        self._webhooks = Webhooks(settings, self.caller)
        self._dashboard = Dashboard(settings, self.caller, self.access)

    async def __aenter__(self) -> Self:
        await self.caller.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._dashboard.close()
        await self.caller.__aexit__()

    def prepare_change(self, settings: Settings, access: Access) -> Callable[[], Awaitable[None]]:
        """Check new settings, and return what takes them. Both raise SetupError before any change.

        Requests in progress go on as they began.
        """
        webhooks = Webhooks(settings, self.caller)

        async def change() -> None:
            await self._listen_for(settings)
            self._settings, self.access, self._webhooks = settings, access, webhooks
            self._calls = Calls(settings, self.caller, access)
            self._dashboard.reconfigure(settings, access)

        return change

    async def _listen_for(self, settings: Settings) -> None:
        new = settings.all_tenants.keys() - self._settings.all_tenants.keys()
        deadline = asyncio.get_running_loop().time() + _NEW_TENANT_S
        while True:
            try:
                return await self.caller.listen_for(new)
            except SetupError as error:
                if asyncio.get_running_loop().time() > deadline:
                    raise SetupError(f"{error}. Reload the workers before the gateways.") from None
                await asyncio.sleep(0.05)

    def ready(self) -> bool:
        return self.caller.has_workers() and not self.caller.kafka_is_down

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        incoming = Incoming(request=request, id=_id_of(request), hold=Hold(self.budget))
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
        """The response to a refused request, which goes to audit if its caller is known."""
        if identity := incoming.identity:
            outcome = Outcome(
                caller=self.caller.name,
                id=incoming.id,
                result=why.status,
                key_name=identity.key_name,
                traceparent=incoming.trace,
                rendered=incoming.dialect.name,
            )
            self._repeats.refused(identity.tenant, outcome, why, incoming.plan)
        return respond(wire.failure(why), incoming.dialect, incoming.id)

    async def _route(self, incoming: Incoming) -> web.StreamResponse:
        request = incoming.request
        dialect = self._router.dialect_of(request)
        match = self._router.match(request.method, request.path, dialect.name)
        resource = match.resource
        if resource in _SELF_IDENTIFYING:
            match.check(request.method)
            if resource is Resource.WEBHOOK:
                return await self._webhooks.receive(incoming, name=match.name or "")
            return await self._dashboard.handle(request)

        incoming.dialect = dialect
        identity = incoming.identity = self.access.identify(request)
        if via := request.headers.get("via"):
            self._check_loop(via)
        match.check(request.method)
        if match.target and match.target.endpoint.shared_as is SharedAs.NEVER:
            return await self._calls.pass_on(
                incoming, identity, target=match.target, model=match.name
            )
        if match.target:
            return await self._calls.api(
                incoming, identity, url=match.path, target=match.target, model=match.name
            )
        return await self._serve_own_path(incoming, identity, match)

    async def _serve_own_path(
        self, incoming: Incoming, identity: Identity, match: Match
    ) -> web.StreamResponse:
        if match.resource is Resource.QUESTION:
            return await self._calls.question(incoming, identity)
        if match.resource is Resource.JOB:
            return await self._calls.job(incoming, identity, job=match.name or "")
        if match.resource is Resource.MODELS:
            return self._models(incoming, identity, name=match.name)
        assert match.resource is Resource.BALANCE
        return json_response(catalogue.balance(self.caller, self._settings, identity.tenant))

    def _models(self, incoming: Incoming, identity: Identity, name: str | None) -> web.Response:
        dialect = incoming.dialect
        models = catalogue.models(self.caller, identity.tenant, dialect)
        if name is None:
            return json_response(dialect.listing(models))
        if name not in models:
            raise Refusal("model_not_found", "No such model is listed for this tenant")
        return json_response(dialect.model(name, models[name]))

    def _check_loop(self, via: str) -> None:
        """Raises Refusal if one of this cluster's own workers sent the request."""
        if any(VIA + name in via for name in self.caller.control.cluster.reports):
            why = "A route's base_url points at Carpool itself. Point it at the provider."
            raise Refusal("invalid_request", why)


def _id_of(request: web.BaseRequest) -> str:
    """A caller's own id comes first, so that it can be searched for. It need not be unique."""
    own = request.headers.get("x-request-id")
    return f"{own}@{new_id()}" if own and _OWN_ID.fullmatch(own) else new_id()
