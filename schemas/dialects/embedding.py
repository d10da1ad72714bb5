"""Endpoints whose inputs are shared one by one."""

from __future__ import annotations

from abc import abstractmethod
from array import array
from typing import Any, ClassVar, NamedTuple, cast

from ..bodies.fingerprint import Json, outgoing
from .endpoint import Endpoint, RouteAddress, SharedAs


class Vector(NamedTuple):
    packed: bytes  # Little-endian float32.
    tokens: int
    model: str


class Input(NamedTuple):
    """One thing to embed. Inputs with equal `options` can go out in one call."""

    options: Json
    value: object
    tokens: int | None = None  # When they can be counted.


class Embedding(Endpoint):
    """An endpoint whose inputs are shared one by one, and sent in batches.

    A request with an option or a shape that is not known to allow that is sent whole.
    """

    shared_as = SharedAs.SPLIT
    gen_ai_operation = "embeddings"
    # The shape in which vectors come as base64, if the API has one.
    base64_shape: ClassVar[str] = ""

    @abstractmethod
    def inputs(self, body: Json) -> list[Input]:
        """The request's inputs, in order. Empty unless the shape of every one is known."""

    @abstractmethod
    def unknown_options(self, body: Json) -> set[str]:
        """The names of its fields, at any level, that are not known to act on each input alone."""

    @abstractmethod
    def is_complete(self, body: Json, data: Json) -> bool:
        """Whether the answer to a request that went whole is known to have all of its vectors."""

    @abstractmethod
    def tokens(self, data: Json) -> int:
        """The tokens that an answer reports, or 0."""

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

    def with_model(self, body: bytes, model: str) -> bytes:
        """The body of a request that goes whole, naming the model that is to answer it."""
        return outgoing(body, model)

    def may_try_base64(self, route: RouteAddress) -> bool:
        """Whether only a call can show if this route sends float32 as base64."""
        return False

    def in_base64(self, merged: bytes) -> bytes:
        """The JSON of a body from `merge`, changed to ask for base64."""
        return merged

    def asked_width(self, value: object) -> str | None:
        """The width that one input asks for, in an API that sets it input by input."""
        return None


def is_filled(vector: object) -> bool:
    """Whether this is a vector with something in it, of whatever type of number."""
    if isinstance(vector, list):
        return vector != [] and all(each not in (None, []) for each in cast(list[object], vector))
    return isinstance(vector, str | bytes) and len(vector) > 0


def pack(values: object) -> bytes:
    """A list of numbers as float32."""
    return array("f", cast(list[float], values)).tobytes()


def unpack(packed: bytes) -> list[float]:
    return array("f", packed).tolist()
