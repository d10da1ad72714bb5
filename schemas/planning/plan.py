"""A plan: all that Carpool has worked out about one request."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from ..bodies.fingerprint import digest
from ..dialects.base import Target
from ..dialects.endpoint import SharedAs
from ..dialects.state import Reference
from ..events.public import Options
from ..settings.policy import Sharing, Workload

PACKED = "packed:"  # Begins the `shape` of one input whose reply is a packed vector.


class Ownership(Enum):
    """What a request's flight is found by, and so who else may wait for it."""

    SHARED = auto()  # Its fingerprint: every equivalent request of its tenant.
    OWN = auto()  # Its caller and id: only the very same request, if it is written twice.
    KEYED = auto()  # Its idempotency key or job name.
    GATHERED = auto()  # As OWN, but its answer is put together from those of its inputs.
    SOURCE_EVENT = auto()  # The entity of the webhook delivery that it was rendered from.


class Work(Enum):
    """How a request reaches its provider."""

    WHOLE = auto()  # As one call of its own.
    ONE_INPUT = auto()  # In a call with other inputs to embed.
    SPLIT = auto()  # As one request for each of its inputs.
    COLUMN = auto()  # Each of its inputs as ONE_INPUT. They all belong to one partition.


class Inputs(NamedTuple):
    """Things to embed that may go out in one call, with an item for each in every sequence."""

    batch_key: bytes
    fingerprints: Sequence[str]
    values: Sequence[bytes]  # As JSON.
    tokens: Sequence[int]  # Estimates.


class Lane(NamedTuple):
    route: str
    model: str
    tenant: str
    priority: int

    @property
    def name(self) -> str:
        return f"{self.route} {self.tenant} {self.priority} {self.model}"


@dataclass(slots=True, frozen=True)
class ResolvedOptions:
    """A request's options, checked and with the tenant's rules applied."""

    raw: bytes
    options: Options
    tenant: str
    sharing: Sharing
    workload: Workload
    priority: int
    timeout_s: float
    ticket: str  # The key of the ticket that owns such requests, if one does.
    economy: bool = False  # It would rather wait than pay the ordinary price.


# A Struct, since one is made for every request, and that is several times as quick as a dataclass.
class Plan(msgspec.Struct, gc=False):
    resolved: ResolvedOptions
    body: bytes
    target: Target
    lane: Lane
    ownership: Ownership = Ownership.OWN
    work: Work = Work.WHOLE
    fingerprint: str = ""
    partition: int = 0  # Of the fingerprint.
    unshared: str = ""  # Why it may not share a call, if it may not.
    ttl_s: float = 0
    kept: bool = False  # Its answer goes to `results.kept`, and so to the index on disk.
    changes_state: bool = False
    stream: bool = False
    has_contract: bool = False
    stateful: bool = False  # It refers to something that only its own route holds.
    # Those things, if its route remembers who made each. A worker checks them before the call.
    references: tuple[Reference, ...] = ()
    makes_ids: bool = False  # Its answer may bring ids that must be remembered.
    is_batch_input: bool = False  # It uploads requests, and `references` has what they name.
    tokens: int = 0  # An estimate.
    shape: str = ""  # How the caller wants its vectors. Empty: as the provider sends them.
    inputs: int = 0  # How many it has to embed, if they are answered one by one.
    batch_key: bytes = b""  # For one input: what others must equal to go out in the same call.
    input_json: bytes = b""  # For one input: its JSON.
    column: Inputs | None = None
    asked_model: str = ""  # A tenant may be allowed an alias but not what it stands for.
    scope: tuple[object, ...] = ()  # What its fingerprint covers besides the body.
    input_frame: tuple[bytes, bytes] = (b"", b"")  # What is hashed around each of its inputs.
    # For how long a stored vector is served before its model is checked again.
    trust_s: float = 0

    @property
    def headers(self) -> dict[str, str]:
        given = self.resolved.options.headers
        return {name.lower(): value for name, value in given.items()} if given else {}

    @property
    def memory_lane(self) -> Lane:
        """The lane that it takes memory in. An economy request may keep that for hours, so it has
        one with a negative priority, shared only with those of about the same patience."""
        if not self.resolved.economy:
            return self.lane
        return self.lane._replace(priority=-1 - int(self.resolved.timeout_s).bit_length())

    @property
    def embeds(self) -> bool:
        """Whether it asks for vectors, be it input by input or whole."""
        return self.target.endpoint.shared_as is SharedAs.SPLIT

    @property
    def shares_inputs(self) -> bool:
        """Whether each of its inputs is shared by its fingerprint, with no ticket over them."""
        return self.inputs > 0 and not self.unshared and not self.resolved.ticket

    @property
    def passes_through(self) -> bool:
        return self.target.endpoint.shared_as is SharedAs.NEVER

    @property
    def is_ticket(self) -> bool:
        """Whether a worker answers it from child requests, and not with a call of its own."""
        return self.ownership not in _CALLED

    def key(self, caller: str, request_id: str) -> str:
        """The key of the flight that this request joins."""
        if self.ownership is Ownership.SHARED:
            return self.fingerprint
        return self.resolved.ticket or digest("own", self.fingerprint, caller, request_id)


_CALLED = (Ownership.SHARED, Ownership.OWN)
