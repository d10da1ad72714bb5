"""What every endpoint declares: how it is read, and how it is shared."""

from __future__ import annotations

from abc import ABC
from enum import Enum, auto
from typing import ClassVar, Protocol

from ..bodies.fingerprint import Json


class RouteAddress(Protocol):
    """The part of a route's settings that a dialect reads."""

    @property
    def kind(self) -> str: ...

    @property
    def base_url(self) -> str: ...

    @property
    def api_version(self) -> str | None: ...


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
