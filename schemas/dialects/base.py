"""What Carpool needs to know about a provider's API.

A `Dialect` is one API, and an `Endpoint` is one of its operations. Nothing outside a dialect's
own package knows its paths, keys, errors or defaults.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple, Protocol, cast

import msgspec

from ..bodies.fingerprint import Json
from ..bodies.forms import is_form
from ..errors import Fault
from .embedding import Embedding
from .endpoint import BodyKind, Endpoint, RouteAddress, SharedAs
from .generation import Generation
from .passing import Passed
from .refusals import RefusalReader
from .state import Reference
from .values import error_in, invalid


class HttpRequest(Protocol):
    """The part of a caller's HTTP request that a dialect reads."""

    @property
    def method(self) -> str: ...

    @property
    def path(self) -> str: ...

    @property
    def headers(self) -> Mapping[str, str]: ...

    @property
    def query_string(self) -> str: ...

    @property
    def query(self) -> Mapping[str, str]: ...


class Target(NamedTuple):
    """What a request's URL means."""

    dialect: Dialect
    endpoint: Endpoint
    path: str  # For the fingerprint and the provider. Holds `{model}` if the model goes there.
    model: str | None = None  # If the URL names it, and not the body.
    stream: bool = False  # If the URL asks for a stream, and not the body.
    own_path: str = ""  # For a request that goes whole, if `path` is that of merged ones.
    # For a request that passes through: its query, and the ids in its path.
    query: str = ""
    ids: tuple[str, ...] = ()

    @property
    def generation(self) -> Generation:
        """The endpoint, which must be one that is shared whole."""
        assert self.endpoint.shared_as is SharedAs.WHOLE
        return cast(Generation, self.endpoint)

    @property
    def embedding(self) -> Embedding:
        """The endpoint, which must be one that is split."""
        assert self.endpoint.shared_as is SharedAs.SPLIT
        return cast(Embedding, self.endpoint)

    @property
    def passed(self) -> Passed:
        """The endpoint, which must be one that passes through."""
        assert self.endpoint.shared_as is SharedAs.NEVER
        return cast(Passed, self.endpoint)


class RouteKind(NamedTuple):
    """A value of a route's `kind`: one way of reaching a provider that speaks the dialect."""

    name: str
    base_url_hint: str = "has no version segment"  # Completes "Check base_url, which ...".
    lists_models: bool = True  # Its catalogue has the names that callers use.
    gen_ai_name: str = ""  # In OpenTelemetry's conventions, if that is not `name`.


class Service(NamedTuple):
    """The API as its own makers host it, for which a key alone is enough to make a route."""

    host: str
    base_url: str
    key_variables: tuple[str, ...]  # Where the makers' SDKs look for the key, in order.
    day_timezone: str = "UTC"  # Where its daily quotas begin again.

    def is_at(self, base_url: str) -> bool:
        return base_url.startswith(f"https://{self.host}")


class Alias(NamedTuple):
    """The usual path for one that an SDK spells otherwise, and the model if that named it."""

    path: str
    model: str | None


class Dialect(ABC):
    """One provider's API: how callers speak it to Carpool, and Carpool to the provider."""

    name: ClassVar[str]
    kinds: ClassVar[tuple[RouteKind, ...]]  # The first is that of its own service.
    endpoints: ClassVar[tuple[Endpoint, ...]]  # Those that are shared. Each takes a POST.
    passed: ClassVar[tuple[Passed, ...]] = ()
    refusals: ClassVar[RefusalReader] = RefusalReader()
    service: ClassVar[Service | None] = None
    # Names that begin so go to this dialect when routes of several would take them.
    model_prefixes: ClassVar[tuple[str, ...]] = ()
    model_name_prefix: ClassVar[str] = ""  # A body may have this before a model's name.

    # What its SDKs send, in lower case. A bearer token is accepted from any caller.
    key_headers: ClassVar[tuple[str, ...]] = ()
    key_parameters: ClassVar[tuple[str, ...]] = ()
    timeout_headers: ClassVar[tuple[str, ...]] = ()  # Say how many seconds the SDK will wait.
    forward_headers: ClassVar[tuple[str, ...]] = ()  # Reach the provider by default.
    own_headers: ClassVar[tuple[str, ...]] = ()  # Part of the API, so they always reach it.
    default_headers: ClassVar[tuple[tuple[str, str], ...]] = ()  # Sent unless a caller sends them.
    catalogue_paths: ClassVar[tuple[str, ...]] = ("/v1/models",)
    tiers: ClassVar[tuple[str, ...]] = ()  # The half-price ones that a route may offer.
    route_parameters: ClassVar[tuple[str, ...]] = ()  # A route sets these, whatever a caller sends.

    # Of an answer that passes through: the headers that go with it, and the one that says where
    # an upload goes on.
    answer_headers: ClassVar[tuple[str, ...]] = ("content-disposition",)
    link_header: ClassVar[str] = ""

    # Towards callers

    def served_paths(self) -> list[str]:
        """Its endpoints' paths, as they are shown to a caller who asked for another."""
        return [endpoint.path for endpoint in self.endpoints]

    def resolve(self, path: str) -> Target | None:
        """What the path asks for, if it is one of this dialect's."""
        for endpoint in self.endpoints:
            if endpoint.path == path:
                return Target(dialect=self, endpoint=endpoint, path=path)
        return None

    def resolve_passed(self, method: str, url: str) -> Target | None:
        """What the request asks for, if it is one that may pass through."""
        path, _, query = url.partition("?")
        for endpoint in self.passed:
            if method in endpoint.methods.split() and (found := endpoint.match(path)):
                return Target(self, endpoint, path, model=found.model, query=query, ids=found.ids)
        return None

    def carries_bytes(self, target: Target, content_type: str) -> bool:
        """Whether the body of a request that passes through is something other than JSON."""
        return target.endpoint.body_kind is BodyKind.FORM and is_form(content_type)

    def alias(self, path: str) -> Alias | None:
        """What the path stands for at the gateway, if it is another spelling of one."""
        return None

    def recognises(self, request: HttpRequest) -> bool:
        """Whether this caller expects errors and lists of models in this dialect."""
        if any(name in request.headers for name in self.key_headers):
            return True
        return self.resolve(request.path) is not None

    def streams_as_array(self, request: HttpRequest) -> bool:
        """Whether a stream that the URL asks for is wanted as one JSON array, not as events."""
        return False

    def references(self, body: Json) -> Iterable[Reference]:
        """What a request to any of its endpoints names that the provider stores."""
        return ()

    @abstractmethod
    def error(self, fault: Fault) -> Json:
        """The body that reports one of Carpool's own errors."""

    def error_event(self, fault: Fault, provider_body: bytes) -> bytes:
        """The server-sent event that ends a failed stream, in the provider's words if it can."""
        # SDKs raise only on an event with `error` at its top, which a provider's own may lack.
        theirs = error_in(provider_body)
        error = {"error": theirs} if "message" in theirs else self.error(fault)
        return b"data: %b\n\n" % msgspec.json.encode(error)

    @abstractmethod
    def model(self, name: str, entry: Json) -> Json:
        """One model as a caller is shown it. `entry` is from the provider's catalogue, or empty."""

    @abstractmethod
    def listing(self, models: dict[str, Json]) -> Json:
        """The list of models as a caller is shown it."""

    # Towards providers

    def kind(self, name: str) -> RouteKind:
        return {kind.name: kind for kind in self.kinds}[name]

    def check_route(self, route: RouteAddress) -> None:
        """Raises ValueError if a route lacks a setting that its kind needs."""
        return None

    def is_service_path(self, path: str) -> bool:
        """Whether an address with this path, on the service's host, means the whole service.

        If not, it is taken as it is given, for a server that speaks the default dialect.
        """
        return True

    @abstractmethod
    def address(self, route: RouteAddress, path: str, model: str, stream: bool) -> str:
        """The URL to call on this route for a target's path."""

    @abstractmethod
    def credentials(self, route: RouteAddress, key: str) -> dict[str, str]:
        """The headers that carry the route's key."""

    def headers(self, route: RouteAddress, key: str | None) -> dict[str, str]:
        """Those of a call that has no caller's own."""
        return dict(self.default_headers) | (self.credentials(route, key) if key else {})

    def bad_key_statuses(self, route: RouteAddress) -> tuple[int, ...]:
        """The statuses with which the route's catalogue turns down a key."""
        return (401,)

    def usual_tiers(self, route: RouteAddress) -> tuple[str, ...]:
        """The half-price tiers that the provider at this address is known to have, best first."""
        return ()

    def max_batch_inputs(self, route: RouteAddress) -> int:
        """The most inputs that the provider embeds in one call, for a route that does not say."""
        return 2048

    @abstractmethod
    def catalogue_address(self, route: RouteAddress, page: str) -> str:
        """The URL of a page of the provider's models. The first page's token is empty."""

    @abstractmethod
    def catalogue_page(self, data: Json) -> tuple[dict[str, Json], str]:
        """A page's entries by model name, and the token of the next page."""

    # Requests that Carpool writes itself

    @abstractmethod
    def prompt(self, model: str, text: str, temperature: float | None) -> tuple[str, Json]:
        """The URL and body that ask one question."""

    def embed(self, model: str, texts: list[str], dimensions: int | None) -> tuple[str, Json]:
        """The URL and body that embed these texts. Raises Refusal if the API cannot."""
        raise invalid(f"The {self.name} API has no embeddings")
