"""Handlers for the provider APIs, jobs and `/model`: plan, send through the caller, respond."""

from __future__ import annotations

import asyncio
import codecs
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast
from urllib.parse import quote

import msgspec
from aiohttp import web

from ..client.caller import NO_WORKER_S, Caller, new_id
from ..client.spool import SpooledReply, in_memory
from ..schemas.dialects.base import Dialect, HttpRequest, Target
from ..schemas.dialects.table import DEFAULT_DIALECT, resolve
from ..schemas.errors import CONFLICT, Refusal
from ..schemas.events import wire
from ..schemas.events.wire import WireReply
from ..schemas.planning import passing, prompts
from ..schemas.planning.plan import Plan
from ..schemas.planning.planner import Planner
from ..schemas.settings.models import Settings
from . import headers
from .access import SIGNATURE, Access, Identity
from .bodies import Hold
from .keep_alive import LONGEST_SILENCE_S
from .responses import json_response, respond, respond_spooled, respond_streaming
from .routing import JOBS

_ASKS_FOR_STREAM = re.compile(rb'"stream"\s*:\s*true')
_MAY_PASS_A_STREAM = re.compile(rb'"stream"\s*:?\s*true|"stream_format"\s*:\s*"sse"|stream=true')
# An input's own plan, request and reply. Its vector is in a spool.
_INPUT_BYTES = 4000
# Workers' reports are added up this often, and not for every request.
_CHECK_WORKERS_S = 0.25


@dataclass(slots=True)
class Incoming:
    """One HTTP request, and what has been learnt of it so far."""

    request: web.BaseRequest
    id: str
    hold: Hold
    dialect: Dialect = DEFAULT_DIALECT
    identity: Identity | None = None
    plan: Plan | None = None

    @property
    def trace(self) -> str:
        given = self.request.headers.get("traceparent")
        return wire.valid_trace(given) if given else ""


class Calls:
    """Its handlers raise Refusal for a request that will not be sent."""

    def __init__(self, settings: Settings, caller: Caller, access: Access) -> None:
        self._caller, self._access = caller, access
        self._max_backlog = settings.gateway.max_backlog
        self._worker_seen_at = self._checked_at = time.time()
        self._shed_lanes: set[str] = set()

    async def api(
        self, incoming: Incoming, identity: Identity, *, url: str, target: Target, model: str | None
    ) -> web.StreamResponse:
        """Serve a request to a dialect's endpoint.

        `model` replaces the body's. It is given when an alias of the path has named one.
        """
        request, planner = incoming.request, self._caller.planner
        body = await incoming.hold.read(request)
        if model is not None:
            body = passing.with_model(body, None, model)
        found = headers.relevant(request, _relevant_names(planner))
        as_array = target.stream and target.dialect.streams_as_array(cast(HttpRequest, request))
        silence_s = LONGEST_SILENCE_S
        if target.stream or _ASKS_FOR_STREAM.search(body):
            found, silence_s = _without_sdk_timeouts(found)
        cached_options = None if as_array else _cached_options(planner, identity, url, found)
        if cached_options:
            plan = planner.plan(cached_options, body)
        else:
            options = headers.options_of(identity, found, planner.policy)
            options |= {"url": url, "rendered": "array" if as_array else None}
            plan = _plan_with_headers(planner, options, body, target.dialect)
        return await self._serve(incoming, plan, silence_s=silence_s, as_array=as_array)

    async def pass_on(
        self, incoming: Incoming, identity: Identity, *, target: Target, model: str | None
    ) -> web.StreamResponse:
        """Serve a request that passes through. `model` is as for `api`."""
        request, planner, dialect = incoming.request, self._caller.planner, target.dialect
        incoming.dialect = dialect
        path, _, query = request.raw_path.partition("?")
        if "%2f" in path.lower():
            raise Refusal("not_found", "A slash in the path must not be escaped")
        not_passed = (SIGNATURE, *dialect.route_parameters, *self._access.key_parameters)
        query = passing.without_parameters(query, not_passed)
        url = f"{target.path}?{query}" if query else target.path

        body = await incoming.hold.read(request)
        found, silence_s = headers.relevant(request, _relevant_names(planner)), LONGEST_SILENCE_S
        if _MAY_PASS_A_STREAM.search(body) or "stream=true" in query:
            found, silence_s = _without_sdk_timeouts(found)
        options = headers.options_of(identity, found, planner.policy)
        options |= {"url": url, "method": request.method, "dialect": dialect.name}
        content_type = request.headers.get("content-type", "application/octet-stream")
        if dialect.carries_bytes(resolve(url, request.method, dialect.name), content_type):
            options["content_type"] = content_type
            body = passing.pack(passing.with_model(body, content_type, model) if model else body)
        elif body and model:
            body = passing.with_model(body, None, model)
        plan = _plan_with_headers(planner, options, body or passing.NO_BODY, dialect)
        return await self._serve(incoming, plan, silence_s=silence_s, as_array=False)

    async def _serve(
        self, incoming: Incoming, plan: Plan, *, silence_s: float, as_array: bool
    ) -> web.StreamResponse:
        request, caller = incoming.request, self._caller
        self._admit(incoming, plan)
        if plan.resolved.options.job:
            return await self._begin_job(incoming, plan)
        if not plan.stream:
            reply = caller.spools.stow(await caller.call(plan, incoming.id, incoming.trace))
            if reply.headers:
                reply = self._with_own_link(incoming, reply)
            return await _send(incoming, reply)
        runs = caller.stream(plan, incoming.id, incoming.trace)
        return await respond_streaming(
            request,
            incoming.hold,
            runs,
            dialect=incoming.dialect,
            request_id=incoming.id,
            as_array=as_array,
            longest_silence_s=silence_s,
        )

    def _with_own_link(self, incoming: Incoming, reply: WireReply) -> WireReply:
        """The link by which an upload goes on is a path. The caller needs a whole address."""
        request, name = incoming.request, incoming.dialect.link_header
        if name not in reply.headers or incoming.identity is None:
            return reply
        secure = request.secure or request.headers.get("x-forwarded-proto") == "https"
        origin = f"{'https' if secure else 'http'}://{request.host}"
        link = origin + self._access.signed(reply.headers[name], incoming.identity)
        return msgspec.structs.replace(reply, headers=reply.headers | {name: link})

    async def question(self, incoming: Incoming, identity: Identity) -> web.StreamResponse:
        """Serve `POST /model`: one prompt in, and its answer out as plain text."""
        request, planner = incoming.request, self._caller.planner
        body = await incoming.hold.read(request)
        question = prompts.read_question(body.removeprefix(codecs.BOM_UTF8))
        found = headers.relevant(request, _relevant_names(planner))
        options = headers.options_of(identity, found, planner.policy)
        plan = prompts.plan_question(planner, question, options | {"job": None, "headers": None})
        self._admit(incoming, plan)
        reply = await self._caller.call(plan, incoming.id, incoming.trace)
        if not reply.error or (reply.http_status or 0) < 300:  # A failure may come with a 2xx.
            reply = _as_plain_text(plan, reply)
        reply = self._caller.spools.stow(reply)
        return await _send(incoming, reply)

    def _admit(self, incoming: Incoming, plan: Plan) -> None:
        """Raises Refusal if there is no memory, no worker, or too long a backlog for it."""
        incoming.plan = plan
        if plan.inputs:
            incoming.hold.take(plan.inputs * _INPUT_BYTES)
        now = time.time()
        if now > self._checked_at + _CHECK_WORKERS_S:
            self._check_workers(now)
        if plan.resolved.options.job:
            return  # It can wait in Kafka for as long as it takes.
        if now > self._worker_seen_at + NO_WORKER_S:
            raise Refusal("unavailable", "No Carpool worker is running", retry_after_s=5)
        if self._shed_lanes and plan.lane.name in self._shed_lanes:
            raise Refusal("shed", "Too many requests are waiting for this model", retry_after_s=5)

    def _check_workers(self, now: float) -> None:
        cluster = self._caller.control.cluster
        self._checked_at, self._worker_seen_at = now, max(self._worker_seen_at, cluster.heard_at)
        backlog: dict[str, int] = {}
        for report in cluster.workers(now):
            for lane, parked in report.backlog.items():
                backlog[lane] = backlog.get(lane, 0) + parked
        self._shed_lanes = {lane for lane, parked in backlog.items() if parked >= self._max_backlog}

    async def _begin_job(self, incoming: Incoming, plan: Plan) -> web.Response:
        """Answer 202 once Kafka has the request."""
        job = plan.resolved.options.job or ""
        await self._caller.submit([(plan, incoming.id)], incoming.trace)
        if plan.resolved.options.idempotency_key:
            # The key may belong to another request. A worker that is up will say so at once.
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    known = await self._ask(
                        plan.resolved.tenant, kind="poll", job=job, request_id=new_id()
                    )
                    if known.fingerprint not in (None, plan.fingerprint):
                        raise Refusal.of(CONFLICT)
        return _pending(job, incoming.id, extra_headers={"preference-applied": "respond-async"})

    async def job(self, incoming: Incoming, identity: Identity, job: str) -> web.StreamResponse:
        """Poll a job, or with `DELETE` cancel it."""
        kind = "cancel" if incoming.request.method == "DELETE" else "poll"
        reply = await self._ask(identity.tenant, kind=kind, job=job, request_id=incoming.id)
        if reply.status == "pending":
            return _pending(job, incoming.id, extra_headers={})
        if kind == "cancel" and reply.status == "cancelled":
            return json_response({"id": job, "status": "cancelled"})
        reply = self._caller.spools.stow(reply)
        return await _send(incoming, reply)

    async def _ask(self, tenant: str, kind: str, job: str, request_id: str) -> WireReply:
        options = wire.job_options(kind=kind, tenant=tenant, job=job)
        return await self._caller.ask_job(options, request_id)


async def _send(incoming: Incoming, reply: WireReply) -> web.StreamResponse:
    """Send a reply from `Spools.stow`.

    Keep no other reference to its bytes, or a client that never reads would pin them in memory.
    """
    if isinstance(reply, SpooledReply):
        return await respond_spooled(incoming.request, incoming.hold, reply, incoming.id)
    response, plan = respond(reply, incoming.dialect, incoming.id), incoming.plan
    if reply.error and plan and plan.passes_through and not plan.changes_state:
        # Carpool tries a read once, and leaves it to the SDK.
        del response.headers["x-should-retry"]
    return response


def _without_sdk_timeouts(found: headers.Found) -> tuple[headers.Found, float]:
    """The other headers, and a silence that is well within the time that the SDK will wait.

    For a stream, an SDK's timeout is the longest silence, not a deadline.
    """
    given = (headers.seconds_in(value) for name, value in found if name in headers.SDK_TIMEOUTS)
    silence_s = min([LONGEST_SILENCE_S, *(max(0.1, each / 3) for each in given if each)])
    return tuple(pair for pair in found if pair[0] not in headers.SDK_TIMEOUTS), silence_s


def _as_plain_text(plan: Plan, reply: WireReply) -> WireReply:
    whole = in_memory(reply)
    text, content_type = prompts.answer_text(plan, whole.content), "text/plain; charset=utf-8"
    return msgspec.structs.replace(whole, body=wire.NO_BODY, text=text, content_type=content_type)


def _pending(job: str, request_id: str, extra_headers: dict[str, str]) -> web.Response:
    address = JOBS + quote(job, safe="")
    sent = {"location": address, "retry-after": "1", "x-request-id": request_id} | extra_headers
    return json_response({"id": job, "status": "pending", "url": address}, status=202, **sent)


@lru_cache(maxsize=4)
def _relevant_names(planner: Planner) -> frozenset[bytes]:
    return headers.relevant_names(planner.policy)


@lru_cache(maxsize=1024)
def _cached_options(
    planner: Planner, identity: Identity, url: str, found: headers.Found
) -> bytes | None:
    """The options as bytes, unless they depend on more than these arguments."""
    options = headers.options_of(identity, found, planner.policy)
    timed = any(name == b"x-carpool-deadline" for name, _ in found)
    by_route = set(options.get("headers", ())).difference(resolve(url).dialect.own_headers)
    if timed or options.get("job") or by_route:
        return None
    return wire.write_options(options | {"url": url})


def _plan_with_headers(
    planner: Planner, options: dict[str, Any], body: bytes, dialect: Dialect
) -> Plan:
    """Name the job if there is one, and keep only the headers that the route forwards."""
    if options.get("job"):
        options["job"] = options.get("idempotency_key") or new_id()
    offered: dict[str, str] = options.pop("headers", {})
    own = {name: value for name, value in offered.items() if name in dialect.own_headers}
    plan = planner.plan(wire.write_options(options | {"headers": own or None}), body)
    # Which other headers are forwarded depends on the route, and that on the body.
    allowed = planner.policy.routes[plan.lane.route].passed_headers
    forwarded = {name: value for name, value in offered.items() if name in allowed}
    if forwarded != own:
        return planner.plan(wire.change_options(plan.resolved.raw, headers=forwarded), body)
    return plan
