"""What Carpool needs to know about an API. Each dialect fills this in once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, cast

import msgspec

from ..bodies.fingerprint import Json, trim_edges
from ..errors import Fault, Refusal
from ..settings.models import Route


def obj(value: object) -> Json:
    """Bodies are not validated here (the provider does that), so any shape must be readable."""
    return cast(Json, value) if isinstance(value, dict) else {}


def objs(value: object) -> list[Json]:
    items = cast(list[object], value) if isinstance(value, list) else [value]
    return [cast(Json, item) for item in items if isinstance(item, dict)]


def text_of(value: object) -> str:
    return value if isinstance(value, str) else ""


def count_of(value: object) -> int:
    return value if isinstance(value, int) and 0 <= value < 2**40 else 0


def is_zero(value: object) -> bool:
    return value == 0 and value is not False


def trim(holder: Json, key: str) -> None:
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
        if isinstance(item := pending.pop(), dict):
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


class Endpoint(ABC):
    path: ClassVar[str]

    def references(self, body: Json) -> str:
        """The field, if any, that refers to something stored at the provider."""
        return ""


class Generation(Endpoint):
    @abstractmethod
    def traits(self, body: Json) -> Traits: ...

    @abstractmethod
    def trim_prompts(self, body: Json) -> None:
        """Drop the whitespace at the edges of system and user text, in place."""

    @abstractmethod
    def contract(self, body: Json) -> Contract: ...

    @abstractmethod
    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        """Add a whole answer, or one event of a stream."""


class Embedding(Endpoint):
    @abstractmethod
    def inputs(self, body: Json) -> list[Input]: ...

    @abstractmethod
    def shape(self, body: Json) -> str:
        """The name of the form in which this caller wants its vectors."""

    @abstractmethod
    def merge(self, options: Json, values: list[Any], model: str, route: Route | None) -> Json:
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


class Target(NamedTuple):
    """What a request's URL means."""

    dialect: Dialect
    endpoint: Endpoint
    path: str  # For the fingerprint and the provider. Holds `{model}` if the model goes there.
    model: str | None = None
    stream: bool = False


class Dialect(ABC):
    name: ClassVar[str]
    served: ClassVar[tuple[str, ...]]

    @abstractmethod
    def resolve(self, path: str) -> Target | None: ...

    @abstractmethod
    def address(self, route: Route, path: str, model: str, stream: bool) -> str: ...

    @abstractmethod
    def credentials(self, route: Route, key: str) -> dict[str, str]: ...

    @abstractmethod
    def error(self, fault: Fault) -> Json: ...

    @abstractmethod
    def prompt(self, model: str, text: str, temperature: float | None) -> tuple[str, Json]:
        """The URL and body that ask one question."""

    @abstractmethod
    def embed(self, model: str, texts: list[str], dimensions: int | None) -> tuple[str, Json]:
        """The URL and body that embed these texts."""

    @abstractmethod
    def catalogue_address(self, route: Route, page: str) -> str: ...

    @abstractmethod
    def catalogue_page(self, data: Json) -> tuple[dict[str, Json], str]:
        """A page's entries by model name, and the token of the next page."""

    @abstractmethod
    def model(self, name: str, entry: Json) -> Json: ...

    @abstractmethod
    def listing(self, models: dict[str, Json]) -> Json: ...


def pack(values: object) -> bytes:
    return array("f", cast(list[float], values)).tobytes()


def unpack(packed: bytes) -> list[float]:
    return array("f", packed).tolist()


def invalid(message: str) -> Refusal:
    return Refusal("invalid_request", message)
