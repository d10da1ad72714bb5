"""All that the core may touch. It does no I/O and reads no clock: `now` is always an argument."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ...schemas.events.records import Headers
from ...schemas.events.topics import Topics
from ...schemas.planning.planner import Planner
from ...schemas.settings.models import Settings
from ...schemas.stored.audit import AuditRecord
from .state.answers import Answers
from .state.lanes import Memory

if TYPE_CHECKING:
    from .flights.flight import Flight


class Send(Protocol):
    def __call__(
        self,
        topic: str,
        partition: int,
        key: bytes | None,
        value: bytes | None,
        timestamp_ms: int | None = None,
        headers: Headers = (),
    ) -> None: ...


class Warn(Protocol):
    def __call__(self, event: str, /, **fields: object) -> object: ...


class SendShared(Protocol):
    """As `Outbox.send_shared`."""

    def __call__(
        self,
        topic: str,
        partition: int,
        key: bytes,
        head: bytes,
        tails: Sequence[bytes],
        headers: Headers,
        *,
        bulky: bool,
        stream: str,
    ) -> None: ...


class Calls(Protocol):
    """The dispatcher. It reports back through the flight's `home`."""

    def submit(self, call: Flight, first: bool = False) -> None: ...

    def abort(self, call: Flight) -> None: ...


class Callback(NamedTuple):
    """One try. It must not start before Kafka has acknowledged all that was sent before it."""

    webhook: str
    id: str
    payload: bytes
    wanted: Callable[[], bool]
    done: Callable[[str, float], None]  # Takes what went wrong, if anything, and the time.


@dataclass(slots=True)
class WorkerContext:
    """What the partitions of one worker have in common."""

    settings: Settings
    topics: Topics
    planner: Planner
    answers: Answers
    memory: Memory
    ids: Iterator[str]  # Never repeated, by any worker.
    reply_partitions: dict[str, int]  # By tenant.
    send: Send
    send_durably: Send  # For what must outlast a power cut, even on one node.
    calls: Calls
    call_back: Callable[[Callback], None]
    observe: Callable[[AuditRecord], None]
    warn: Warn
    # A record raised, so its partition is no longer `owned`, and must be taken over again.
    on_failure: Callable[[], None]
    send_shared: SendShared | None = None  # Without it, each reply is a copy for `send`.
    # How often each record has raised, by partition and offset.
    failures: dict[tuple[int, int], int] = field(default_factory=dict[tuple[int, int], int])
