"""What Carpool needs to know about a provider's API.

A `Dialect` is one API, and an `Endpoint` is one of its operations. The gateway, the planner
and the dispatcher learn an API's paths, keys, errors and defaults only through these.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Protocol, cast

import msgspec

from ..bodies.fingerprint import Json, trim_edges
from ..errors import Fault, Refusal
from .refusals import RefusalReader


def obj(value: object) -> Json:
    """The value if it is a JSON object, or else an empty one.

    Only the provider validates bodies, so these helpers must read any shape without raising.
    """
    return cast(Json, value) if isinstance(value, dict) else {}


def objs(value: object) -> list[Json]:
    """The objects in a JSON array. A lone object counts as an array of one."""
    items = cast(list[object], value) if isinstance(value, list) else [value]
    return [cast(Json, item) for item in items if isinstance(item, dict)]


def text_of(value: object) -> str:
    return value if isinstance(value, str) else ""


def count_of(value: object) -> int:
    """The value if it is a believable count, or else 0."""
    return value if isinstance(value, int) and 0 <= value < 2**40 else 0


def is_zero(value: object) -> bool:
    return value == 0 and value is not False


def trim(holder: Json, key: str) -> None:
    """Drop the whitespace at the edges of a field, in place, if it is text."""
    if isinstance(text := holder.get(key), str):
        holder[key] = trim_edges(text)


def error_in(body: bytes) -> Json:
    """The error object, wherever this server puts it."""
    try:
        data = next(iter(objs(msgspec.json.decode(body))), obj(None))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return {}
    error = data.get("error") or obj(data.get("response")).get("error")
    return {"message": error} if isinstance(error, str) else obj(error) or data


def descend(node: object) -> Iterator[Json]:
    """Every object in a JSON value."""
    pending = [node]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield cast(Json, item)
            pending.extend(cast(Json, item).values())
        elif isinstance(item, list):
            pending.extend(cast(list[object], item))


@dataclass(slots=True)
class Traits:
    """The facts about a request that decide whether it may be shared."""

    sampled: bool = False
    has_schema: bool = False
    tools: list[str] = field(default_factory=list[str])  # Those the model may choose to use.
    changes_state: str = ""  # What makes it change state, if anything.
    max_output_tokens: int = 0


@dataclass(slots=True)
class Contract:
    """What the caller asked the answer to look like."""

    json: bool = False
    schema: Json | None = None
    tools: dict[str, Json | None] = field(default_factory=dict[str, Json | None])


@dataclass(slots=True)
class Reading:
    """What a provider has said so far, in a whole answer or in the events of a stream."""

    ended: bool = False  # It gave a reason for stopping, so nothing is missing.
    cut: bool = False  # It marked the answer as cut off or refused.
    failed: bool = False  # It reported an error, in spite of HTTP 200.
    closing: bool = False  # From here on, an SDK would take the stream for a success.
    other_calls: bool = False  # It called a tool that takes no JSON, in place of answering.
    tokens_in: int = 0
    tokens_out: int = 0
    texts: dict[int, str] = field(default_factory=dict[int, str])  # By choice.
    calls: dict[object, list[str]] = field(default_factory=dict[object, list[str]])  # Name, JSON.
    # The number and id of the call that a fragment continues, by its choice and index.
    last_calls: dict[object, tuple[int, str]] = field(default_factory=dict[object, tuple[int, str]])
    open_choices: set[int] = field(default_factory=set[int])


class Vector(NamedTuple):
    packed: bytes  # Little-endian float32.
    tokens: int
    model: str


class Input(NamedTuple):
    """One thing to embed. Inputs with equal `options` can go out in one call."""

    options: Json
    value: object
    tokens: int | None = None  # When they can be counted.


class RouteAddress(Protocol):
    """The part of a route's settings that a dialect reads."""

    @property
    def kind(self) -> str: ...

    @property
    def base_url(self) -> str: ...

    @property
    def api_version(self) -> str | None: ...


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


class BodyKind(Enum):
    """How an endpoint's request body is read."""

    JSON = auto()


class SharedAs(Enum):
    """What it is that equivalent requests to an endpoint may share."""

    WHOLE = auto()  # The whole call. The endpoint implements `Generation`.
    SPLIT = auto()  # Each input by itself. The endpoint implements `Embedding`.


class Endpoint(ABC):
    """One operation of an API. The gateway and the planner act on what it declares here."""

    path: ClassVar[str]  # The URL's path, or the part of it that its dialect's `resolve` needs.
    method: ClassVar[str] = "POST"
    body_kind: ClassVar[BodyKind] = BodyKind.JSON
    shared_as: ClassVar[SharedAs]

    def references(self, body: Json) -> str:
        """The field, if any, that refers to something stored at the provider."""
        return ""


class Generation(Endpoint):
    """An endpoint whose request is sent whole, and answered whole or as a stream."""

    shared_as = SharedAs.WHOLE

    @abstractmethod
    def traits(self, body: Json) -> Traits:
        """The facts that decide whether this request may be shared."""

    @abstractmethod
    def trim_prompts(self, body: Json) -> None:
        """Drop the whitespace at the edges of system and user text, in place."""

    @abstractmethod
    def contract(self, body: Json) -> Contract:
        """What this request asks its answer to look like."""

    @abstractmethod
    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        """Add a whole answer, or one event of a stream, with the usage that it reports."""

    def ran_a_tool(self, data: Json) -> bool:
        """Whether an answer or event shows that the provider ran a tool that may act.

        It may have done so whatever the request seemed to offer it.
        """
        return False


class Embedding(Endpoint):
    """An endpoint whose inputs are shared one by one, and sent in batches."""

    shared_as = SharedAs.SPLIT

    @abstractmethod
    def inputs(self, body: Json) -> list[Input]:
        """The request's inputs, in order. Raises Refusal if they cannot be told apart."""

    @abstractmethod
    def shape(self, body: Json) -> str:
        """The name of the form in which this caller wants its vectors."""

    @abstractmethod
    def merge(
        self, options: Json, values: list[Any], model: str, route: RouteAddress | None
    ) -> Json:
        """The body of one request for these inputs, to a route or back to Carpool."""

    @abstractmethod
    def vectors(self, data: Json) -> tuple[list[bytes], int, str]:
        """A provider's vectors in input order, its token count and its model name.

        Raises ValueError, TypeError or LookupError if the answer is malformed.
        """

    @abstractmethod
    def row(self, shape: str, index: int, packed: bytes) -> Json:
        """One vector as the caller gets it."""

    @abstractmethod
    def answer(self, shape: str, rows: list[Any], tokens: int, model: str) -> Json:
        """The caller's whole answer, around these rows."""

    @abstractmethod
    def harmless_input(self, like: bytes) -> object:
        """An input that any model takes, of the same sort as the one whose JSON is given."""

    def asked_width(self, value: object) -> str | None:
        """The width that one input asks for, in an API that sets it input by input."""
        return None


class Target(NamedTuple):
    """What a request's URL means."""

    dialect: Dialect
    endpoint: Endpoint
    path: str  # For the fingerprint and the provider. Holds `{model}` if the model goes there.
    model: str | None = None  # If the URL names it, and not the body.
    stream: bool = False  # If the URL asks for a stream, and not the body.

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


class RouteKind(NamedTuple):
    """A value of a route's `kind`: one way of reaching a provider that speaks the dialect."""

    name: str
    base_url_hint: str = "has no version segment"  # Completes "Check base_url, which ...".
    lists_models: bool = True  # Its catalogue has the names that callers use.


class Service(NamedTuple):
    """The API as its own makers host it, for which a key alone is enough to make a route."""

    host: str
    base_url: str
    key_variables: tuple[str, ...]  # Where the makers' SDKs look for the key, in order.


class Alias(NamedTuple):
    """The usual path for one that an SDK spells otherwise, and the model if that named it."""

    path: str
    model: str | None


class Dialect(ABC):
    """One provider's API: how callers speak it to Carpool, and Carpool to the provider."""

    name: ClassVar[str]
    kinds: ClassVar[tuple[RouteKind, ...]]  # The first is that of its own service.
    endpoints: ClassVar[tuple[Endpoint, ...]]
    refusals: ClassVar[RefusalReader] = RefusalReader()
    service: ClassVar[Service | None] = None
    # Names that begin so go to this dialect when routes of several would take them.
    model_prefixes: ClassVar[tuple[str, ...]] = ()

    # What its SDKs send, in lower case. A bearer token is accepted from any caller.
    key_headers: ClassVar[tuple[str, ...]] = ()
    key_parameters: ClassVar[tuple[str, ...]] = ()
    timeout_headers: ClassVar[tuple[str, ...]] = ()  # Say how many seconds the SDK will wait.
    forward_headers: ClassVar[tuple[str, ...]] = ()  # Reach the provider by default.
    catalogue_paths: ClassVar[tuple[str, ...]] = ("/v1/models",)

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

    def bad_key_statuses(self, route: RouteAddress) -> tuple[int, ...]:
        """The statuses with which the route's catalogue turns down a key."""
        return (401,)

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


def pack(values: object) -> bytes:
    """A list of numbers as float32."""
    return array("f", cast(list[float], values)).tobytes()


def unpack(packed: bytes) -> list[float]:
    return array("f", packed).tolist()


def invalid(message: str) -> Refusal:
    return Refusal("invalid_request", message)
