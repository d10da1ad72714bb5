"""All that the core may touch. The runtime supplies the real things, and tests their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ....dispatch.call import Call
from ....schemas.events.records import Headers
from ....schemas.events.topics import Topics
from ....schemas.planning.plan import Lane
from ....schemas.planning.planner import Planner
from ....schemas.settings.models import Settings
from ....schemas.sources.output import Output
from ....schemas.sources.renderers import Renderers
from ....schemas.stored.audit import AuditRecord
from ....schemas.stored.discounts import BatchEntry
from .lanes import Memory
from .model_checks import ModelChecks
from .stops import Stops
from .store import Store


class Send(Protocol):
    """Queues a record for Kafka. It never blocks and never fails."""

    def __call__(
        self,
        topic: str,
        partition: int,
        key: bytes | None,
        value: bytes | None,
        timestamp_ms: int | None = None,
        headers: Headers = (),
    ) -> None: ...


class SendShared(Protocol):
    """Queues records that end in the same bytes, without copying those. See `Outbox`."""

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


class Warn(Protocol):
    def __call__(self, event: str, /, **fields: object) -> object: ...


class Dispatcher(Protocol):
    """Makes the provider calls that it is given, and reports on each to that call's listener."""

    def submit(self, call: Any, first: bool = False) -> None: ...

    def abort(self, call: Any) -> None: ...

    def resume_batch(self, entry: BatchEntry, journal: Any) -> None:
        """Go on with a batch that a former owner of this journal began."""


class Callback(NamedTuple):
    """One try at posting a webhook's result, or at writing a pipeline's.

    It must not start before Kafka has acknowledged all that was sent before it.
    """

    webhook: str
    id: str
    payload: bytes
    is_wanted: Callable[[], bool]  # Asked just before the try.
    on_put_off: Callable[[float], None]  # It was not tried. Takes the time.
    on_tried: Callable[[str, float], None]  # Takes what went wrong, if anything, and the time.
    output: Output | None = None  # A pipeline's, in place of an id and a payload.


def _an_answer(lane: Lane, call: Call | None, now: float) -> str:
    return "an answer"


@dataclass(slots=True, kw_only=True)
class WorkerContext:
    """What the partitions of one worker have in common."""

    settings: Settings
    topics: Topics
    planner: Planner
    store: Store
    memory: Memory
    ids: Iterator[str]  # Never repeated, by any worker.
    reply_partitions: dict[str, int]  # By tenant.
    # Likewise, for the tenants that have that topic.
    transient_partitions: dict[str, int] = field(default_factory=dict[str, int])
    checks: ModelChecks = field(default_factory=ModelChecks)
    renderers: Renderers = field(default_factory=Renderers)
    stops: Stops = field(default_factory=Stops)
    send: Send
    send_durably: Send  # For what must outlast a power cut, even on one node.
    send_shared: SendShared | None = None  # Without it, each reply is a copy for `send`.
    dispatcher: Dispatcher
    call_back: Callable[[Callback], None]
    observe: Callable[[AuditRecord], None]
    # What a call waits for, or else what those of its lane do. Takes the time.
    waits_for: Callable[[Lane, Call | None, float], str] = _an_answer
    warn: Warn
    # A record raised, so its partition is no longer `owned`, and must be taken over again.
    on_failure: Callable[[], None]
    # How often each record has raised, by partition and offset.
    failures: dict[tuple[int, int], int] = field(default_factory=dict[tuple[int, int], int])
