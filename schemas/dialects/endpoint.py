"""What every endpoint declares: how it is read, and how it is shared."""

from __future__ import annotations

from abc import ABC
from collections.abc import Iterable
from enum import Enum, auto
from typing import ClassVar, Protocol

from ..bodies.fingerprint import Json
from .state import Made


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
    FORM = auto()  # JSON, or a multipart form.
    BYTES = auto()  # JSON that begins an upload, or bytes of the file.


class SharedAs(Enum):
    """What it is that equivalent requests to an endpoint may share."""

    WHOLE = auto()  # The whole call. The endpoint implements `Generation`.
    SPLIT = auto()  # Each input by itself. The endpoint implements `Embedding`.
    NEVER = auto()  # Nothing. The endpoint is a `Passed`.


class Endpoint(ABC):
    """One operation of an API. The gateway and the planner act on what it declares here."""

    path: str  # The URL's path, or the part of it that its dialect's `resolve` needs.
    body_kind: BodyKind = BodyKind.JSON
    shared_as: ClassVar[SharedAs]
    default_model: ClassVar[str] = ""  # The one that the provider uses if a request names none.
    gen_ai_operation: ClassVar[str] = ""  # Its name in OpenTelemetry's conventions, if any.
    uses_tokens: ClassVar[bool] = True  # Its input is billed, and counts against a limit on tokens.
    may_refer: ClassVar[bool] = True  # Its body may name something that the provider stores.

    def may_make_ids(self, body: Json) -> bool:
        """Whether the answer may bring an id that a later request can name."""
        return False

    def made(self, data: Json) -> Iterable[Made]:
        """Those ids, in a whole answer or in one event of a stream."""
        return ()
