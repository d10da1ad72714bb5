"""One attempt on one route: send it, and say how it ended."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from hashlib import sha256

import msgspec

from ...schemas.bodies import fingerprint
from ...schemas.bodies.fingerprint import Json
from ...schemas.bodies.lenient import UNREADABLE
from ...schemas.dialects import DIALECTS
from ...schemas.dialects.values import obj
from ...schemas.events.public import MAX_BODY_BYTES
from ...schemas.planning import passing
from ...schemas.planning.plan import Plan
from ...schemas.settings.routes import Route
from ..batching import batches
from ..call import Result
from .embedded import EmbeddedAnswers
from .encodings import Encodings
from .failures import Failures
from .generated import GeneratedAnswers
from .http import Http, Lost, NotSent, Response
from .owners import IdOwners, NewIds
from .passed import PassedCall
from .reception import Reception

_GET_TIMEOUT_S = 10
_MAX_ERROR_BYTES = 2**20


class Provider:
    """Makes single calls on one route. A failed call is a `Result` too.

    It never retries, except to ask for floats where a first try of base64 has failed.
    """

    def __init__(
        self, name: str, route: Route, http: Http, via: str, owners: IdOwners | None = None
    ) -> None:
        self.name = name
        self.route = route
        self.dialect = DIALECTS[route.dialect]
        self._http, self._owners = http, owners
        self._forwarded = route.passed_headers
        self._key = (secret := route.api_key(name)) and secret.read()
        # For hashes of prompts that every tenant can read, and must not be able to guess at.
        self.salt = sha256(f"carpool salt {self._key}".encode()).digest()
        self._headers = {"content-type": "application/json", "user-agent": "carpool", "via": via}
        if self._key:
            self._headers |= self.dialect.credentials(route, self._key)
        self._usual_headers = dict(self.dialect.default_headers) | self._headers
        self._failures = Failures(route=name, key=self._key)
        self._generated = GeneratedAnswers(self._failures)
        self._embedded = EmbeddedAnswers(self._failures)
        self._encodings = Encodings()

    def succeed(self, former: Provider) -> None:
        """Keep what was learnt of the same address under earlier settings."""
        self._encodings = former._encodings

    async def get(self, url: str) -> Json:
        """Raises OSError unless the provider answers with JSON."""
        try:
            async with (
                asyncio.timeout(_GET_TIMEOUT_S),
                self._http.open(
                    url,
                    self._usual_headers,
                    body=None,
                    connect_s=_GET_TIMEOUT_S,
                    read_s=_GET_TIMEOUT_S,
                ) as got,
            ):
                if got.status != 200:
                    raise OSError(f"HTTP {got.status}")
                return obj(msgspec.json.decode(await got.read(MAX_BODY_BYTES)))
        except (NotSent, Lost, OverflowError, *UNREADABLE) as error:
            raise OSError(str(error)) from error

    def open(
        self, method: str, path: str, query: str, body: bytes | None, content_type: str
    ) -> Response:
        """A call of Carpool's own, about what the route's account stores."""
        url = self.dialect.address(self.route, path, "", False)
        return self._http.open(
            passing.with_query(url, query),
            self._usual_headers | {"content-type": content_type},
            body,
            connect_s=self.route.connect_timeout_s,
            read_s=self.route.read_timeout_s,
            method=method,
        )

    def read(self, response: Response, plan: Plan, reception: Reception) -> Awaitable[Result]:
        """The 2xx answer to one request that does not pass through."""
        if plan.batch_key:
            return self._embedded.read(response, plans=[plan], reception=reception)
        read = self._embedded.read_whole if plan.embeds else self._generated.read
        return read(response, plan=plan, reception=reception)

    async def generate(self, plan: Plan, model: str, trace: str, reception: Reception) -> Result:
        """Send one whole request.

        The caller must still check the answer against its contract, and fill in a stream's body
        from `reception`.
        """
        if plan.makes_ids and self._owners:
            reception.new_ids = NewIds(self._owners, plan=plan, route=self.name)
        if plan.passes_through:
            return await self._pass_on(plan, trace, reception)
        if plan.embeds:
            body = plan.target.embedding.with_model(plan.body, model)
        else:
            body = fingerprint.outgoing(plan.body, None if plan.target.model else model)
        read = partial(self.read, plan=plan, reception=reception)
        return await self._post(
            plan, model=model, trace=trace, body=body, read=read, reception=reception
        )

    async def _pass_on(self, plan: Plan, trace: str, reception: Reception) -> Result:
        body, content_type = passing.outgoing(plan)
        send = partial(
            self._send,
            headers=self._headers_for(plan, trace) | {"content-type": content_type},
            body=body,
            reception=reception,
            open_=partial(self._http.open, method=plan.resolved.options.method),
            changes_state=plan.changes_state,
        )
        call = PassedCall(
            plan,
            route=self.name,
            address=self.dialect.address(self.route, plan.target.path, plan.lane.model, False),
            send=send,
            reception=reception,
            failures=self._failures,
            owners=self._owners,
        )
        return await call.make()

    async def embed(self, plans: list[Plan], trace: str, reception: Reception) -> Result:
        """Send these inputs in one call. If it is answered, there is a vector for each."""
        plan = plans[0]
        endpoint = plan.target.embedding
        read = partial(self._embedded.read, plans=plans, reception=reception)
        body = batches.body(endpoint, plans, self.route)

        def post(body: bytes) -> Awaitable[Result]:
            return self._post(
                plan, model=plan.lane.model, trace=trace, body=body, read=read, reception=reception
            )

        if endpoint.may_try_base64(self.route):
            return await self._encodings.call(plans, body, post)
        return await post(body)

    def _post(
        self,
        plan: Plan,
        *,
        model: str,
        trace: str,
        body: bytes,
        read: Callable[[Response], Awaitable[Result]],
        reception: Reception,
    ) -> Awaitable[Result]:
        return self._send(
            url=self.dialect.address(self.route, plan.target.path, model, plan.stream),
            headers=self._headers_for(plan, trace),
            body=body,
            read=read,
            reception=reception,
            open_=self._http.open,
            changes_state=plan.changes_state,
        )

    def _headers_for(self, plan: Plan, trace: str) -> dict[str, str]:
        headers = self._usual_headers | {"traceparent": trace} if trace else self._usual_headers
        if not plan.resolved.options.headers:
            return headers
        # They were checked against the request's own route, which this may stand in for.
        given = {name: value for name, value in plan.headers.items() if name in self._forwarded}
        return headers | given | self._headers

    async def _send(
        self,
        *,
        url: str,
        headers: dict[str, str],
        body: bytes | None,
        read: Callable[[Response], Awaitable[Result]],
        reception: Reception,
        open_: Callable[..., Response],
        changes_state: bool,
    ) -> Result:
        """Make the call within the route's time limits. `read` gets only a 2xx response."""
        route = self.route
        try:
            async with (
                asyncio.timeout(route.total_timeout_s) as reception.time_limit,
                open_(
                    url,
                    headers,
                    body,
                    connect_s=route.connect_timeout_s,
                    read_s=route.read_timeout_s,
                ) as response,
            ):
                reception.request_id = response.request_id
                if 200 <= response.status < 300:
                    reception.accepted = True
                    result = await read(response)
                    await reception.save_ids()
                else:
                    result = self._failures.refused(response, await response.read(_MAX_ERROR_BYTES))
                result.status, result.headers = response.status, response.headers
                return result
        except NotSent as error:
            return self._failures.own(
                "unsent", "provider_unavailable", f"cannot be reached ({error})"
            )
        except (Lost, TimeoutError) as error:
            what = f"gave no whole answer ({str(error) or 'timeout'})"
            return self._failures.own("failed", "provider_unavailable", what)
        except OverflowError:
            kind = "failed" if changes_state else "rejected"
            return self._failures.own(kind, "bad_answer", "sent an answer that is too large")
