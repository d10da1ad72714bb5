"""What each path of the gateway means. The providers' paths come from the table of dialects.

This is not aiohttp's router, which answers 404 and 405 by itself. Here a caller is identified
first, and is then refused in its own dialect. Dialects also read their own paths, because a
worker must find the same meaning in the `url` of an event that never passed a gateway.
"""

from __future__ import annotations

from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple, cast, get_args

from aiohttp.web import BaseRequest

from ..schemas.dialects.base import Alias, Dialect, HttpRequest, Target
from ..schemas.dialects.table import DEFAULT_DIALECT, DIALECTS, resolve, unknown_url
from ..schemas.errors import Refusal
from ..schemas.events.public import Method

JOBS = "/v1/jobs/"
_WEBHOOKS = "/webhooks/"
_METHODS: tuple[str, ...] = get_args(Method)
_QUESTION = "/model"
_BALANCE = "/api/client/balance"
_ALSO_SERVED = f"/v1/models, {_QUESTION}, {JOBS}{{id}}, {_WEBHOOKS}{{name}}, {_BALANCE}"


class Resource(Enum):
    API = auto()  # An endpoint of a dialect.
    QUESTION = auto()  # `POST /model`.
    JOB = auto()
    MODELS = auto()
    BALANCE = auto()
    WEBHOOK = auto()
    DASHBOARD = auto()
    UNKNOWN = auto()


class Match(NamedTuple):
    """What a request's path leads to."""

    resource: Resource
    path: str  # In its usual spelling.
    methods: tuple[str, ...] = ()
    name: str | None = None  # Of the job, webhook or model that the path names.
    target: Target | None = None  # For `API`.

    def check(self, method: str) -> None:
        """Raises Refusal unless the path is served, and with this method."""
        if method in self.methods:
            return
        if self.resource is not Resource.UNKNOWN:
            raise Refusal("method_not_allowed", f"This path takes {' or '.join(self.methods)}")
        hint = "" if self.path.startswith("/v1") else ". An OpenAI SDK's base URL ends in /v1"
        raise Refusal("not_found", f"{unknown_url(self.path)}, {_ALSO_SERVED}{hint}")


class Router:
    def __init__(self) -> None:
        self._other_dialects = [each for each in DIALECTS.values() if each is not DEFAULT_DIALECT]
        # Nearly all requests go to a few paths.
        self.match = lru_cache(maxsize=256)(_match)

    def dialect_of(self, request: BaseRequest) -> Dialect:
        """The dialect in which this caller expects its errors and its list of models."""
        for dialect in self._other_dialects:
            if dialect.recognises(cast(HttpRequest, request)):
                return dialect
        return DEFAULT_DIALECT


def _match(method: str, path: str, dialect: str) -> Match:
    """`dialect` is the caller's, for a path that several have."""
    if path.startswith(_WEBHOOKS):
        name = path.removeprefix(_WEBHOOKS)
        return Match(resource=Resource.WEBHOOK, path=path, methods=("POST",), name=name)
    if path == "/" or path.startswith("/dashboard/"):
        return Match(resource=Resource.DASHBOARD, path=path, methods=("GET",))

    path, model = _usual_spelling(path)
    if path == _QUESTION:
        return Match(resource=Resource.QUESTION, path=path, methods=("POST",))
    if path.startswith(JOBS):
        name = path.removeprefix(JOBS)
        return Match(resource=Resource.JOB, path=path, methods=("GET", "DELETE"), name=name)
    if path == _BALANCE:
        return Match(resource=Resource.BALANCE, path=path, methods=("GET",))
    # A dialect may have its endpoints under its list of models, so the method decides.
    if method == "GET" and (listing := _match_catalogue(path)):
        return listing
    # A `?` here was escaped in the request, and must not come to begin a query.
    targets = {} if "?" in path else {each: _target(path, each, dialect) for each in _METHODS}
    if methods := tuple(each for each, target in targets.items() if target):
        target = targets.get(method)
        return Match(resource=Resource.API, path=path, methods=methods, name=model, target=target)
    return Match(resource=Resource.UNKNOWN, path=path)


def _target(path: str, method: str, dialect: str) -> Target | None:
    with suppress(Refusal):
        return resolve(path, method, dialect)
    return None


def _usual_spelling(path: str) -> Alias:
    for dialect in DIALECTS.values():
        if alias := dialect.alias(path):
            return alias
    return Alias(path=path, model=None)


def _match_catalogue(path: str) -> Match | None:
    """The list of models, or one model in it."""
    for dialect in DIALECTS.values():
        for root in dialect.catalogue_paths:
            name = path.removeprefix(f"{root}/") if path.startswith(f"{root}/") else None
            if name or path == root:
                return Match(resource=Resource.MODELS, path=path, methods=("GET",), name=name)
    return None
