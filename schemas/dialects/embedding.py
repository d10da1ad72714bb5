"""Endpoints whose inputs are shared one by one."""

from __future__ import annotations

from abc import abstractmethod
from array import array
from typing import Any, NamedTuple, cast

from ..bodies.fingerprint import Json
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


def pack(values: object) -> bytes:
    """A list of numbers as float32."""
    return array("f", cast(list[float], values)).tobytes()


def unpack(packed: bytes) -> list[float]:
    return array("f", packed).tolist()
