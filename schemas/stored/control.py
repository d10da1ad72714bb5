"""What workers tell each other and the gateways on `control`, and the state it folds into."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from hashlib import sha256
from typing import Any, Literal

import msgspec

from .account_names import is_closed
from .answer import Answer
from .discounts import Visit
from .lessons import Lesson

HEARTBEAT_S = 1.0
ALIVE_S = 5.0
VIA = "carpool-"  # And then its name: a worker in the `Via` header of its calls.


class _Message(msgspec.Struct, tag=True, tag_field="kind", kw_only=True):
    v: Literal[1] = 1


class Trouble(msgspec.Struct):
    """Why a quota's calls are not flowing. `full`: they wait for a limit, with no 429."""

    kind: Literal["down", "refused", "stalled", "failing", "throttled", "full"]
    since: float
    at: float  # When that was last seen to be so.


class Progress(msgspec.Struct, array_like=True):
    """How far a partition of `requests` has been read."""

    next_offset: int
    unfinished: int  # Of the requests before it.


class QuotaReport(msgspec.Struct, omit_defaults=True):
    """One worker's use of one quota. Counts only grow, so a lost report loses nothing."""

    route: str
    model: str
    calls: int = 0
    tokens: int = 0
    running: int = 0
    waiting: int = 0  # The calls that it would start if the limits let it.
    queued: int | None = None  # If that is not its queue, because of a pool or a tenant's limit.
    refusals: int = 0  # Of `calls`.
    started_at: float = 0  # Its latest call.
    claim: int = 0  # The most calls that it will run at once until its next report.
    day_claim: int = 0  # The most calls that it will start until then.
    paused_until: float = 0
    refused_start: float = 0  # When the call began that brought the pause.
    crowd: int = 0  # Its admitted calls that were open at the latest refusal, be it anyone's.
    exhausted: bool = False  # The pause is for a spent quota, not for a rate.
    trouble: Trouble | None = None
    answered_at: float = 0
    rpm: float = 0  # The limit in force, whether set or learnt.
    learnt: dict[str, float] = {}  # The limits in force that were not set, by setting.


class PipelineReport(msgspec.Struct):
    """One worker's part of a pipeline's lag."""

    unread: int = 0  # Records of the source topic.
    unfinished: int = 0  # Events that Carpool has taken in.
    problem: str = ""  # Why it cannot go on, if it cannot.
    refused: int = 0  # Those of `unfinished` that wait for a lasting refusal to end.


class Report(_Message):
    """A worker's heartbeat."""

    worker: str
    sequence: int
    at: float
    partitions: list[int] = []
    quotas: list[QuotaReport] = []
    tenants: list[QuotaReport] = []  # For those with limits of their own.
    held: dict[str, float] = {}  # By account: what its running calls may cost.
    backlog: dict[str, int] = {}  # By lane: requests that wait in Kafka for memory.
    queued: dict[str, int] = {}  # By tenant: calls that wait for their quota.
    progress: dict[int, Progress] = {}  # By partition.
    # Provider calls of flights that have not ended.
    unaudited_calls: int = 0
    unaudited_429s: int = 0
    unaudited_at: float = 0  # When they were counted.
    pipelines: dict[str, PipelineReport] = {}
    visits: list[Visit] = []  # Since its last report.
    flights: int = 0
    waiters: int = 0
    policy: str = ""  # The digest of its settings. Empty once it is stopping.


class Ledger(_Message):
    """What one run of a worker has spent. It outlives the worker."""

    worker: str
    totals: dict[str, float]


class Published(_Message):
    policy: msgspec.Raw


class Catalogue(_Message):
    route: str
    models: dict[str, dict[str, Any]]


class Lessons(_Message):
    route: str
    account: str  # A digest of the route's settings that they depend on.
    models: dict[str, Lesson]


class Tactic(_Message):
    """What calls have shown about one way to pay less for a model on a route."""

    route: str
    model: str
    topic: str
    identity: str  # Of the route's address.
    value: str
    until: float


class Purge(_Message):
    at: float
    tenant: str | None = None
    model: str | None = None

    def names(self, tenant: str, model: str) -> bool:
        return self.tenant in (None, tenant) and self.model in (None, model)

    def covers(self, answer: Answer) -> bool:
        was_stored = answer.at <= self.at and not answer.pinned
        return was_stored and self.names(answer.tenant, answer.model)


class Replaced(_Message):
    """A caller had this answer made again, so gateways must drop their copies."""

    fingerprint: str


class Redriven(_Message):
    """These dead letters, named by their offsets, have been sent again."""

    at: float
    letters: list[int]


class Cancel(_Message):
    """Work that was sent up to this time, and matches all that is named, must not start."""

    at: float
    tenant: str | None = None
    key: str | None = None
    caller: str | None = None

    @property
    def whose(self) -> tuple[str | None, ...]:
        return self.tenant, self.key, self.caller


class KeyNames(_Message):
    """The name of every key that a tenant has had, by which a worker knows one that is removed."""

    tenant: str
    names: set[str]


class Departure(_Message):
    """`carpool migrate` has closed these topics, so that no work is done in two places."""

    move: str  # Its id. Empty once it is abandoned.
    to: str
    read_to: list[int] = []  # Once it is done: how far it read each partition of `requests`.


class Arrival(_Message):
    """`carpool migrate` is filling these topics, or has filled them."""

    move: str
    done: bool


Message = (
    Report | Ledger | Published | Catalogue | Lessons | Tactic | Purge | Replaced | Redriven
) | (Cancel | KeyNames | Departure | Arrival)
read_message = msgspec.json.Decoder(Message).decode


def key_of(message: Message) -> bytes:
    """The topic is compacted: only the last message under each key is kept."""
    match message:
        case Report() | Ledger():
            name = [message.worker]
        case Catalogue() | Lessons():
            name = [message.route]
        case Tactic():
            name = [message.route, message.model, message.topic]
        case Purge():
            name = [message.tenant, message.model]
        case Redriven():
            name = [message.at, message.letters[0]]
        case Cancel():
            name = [*message.whose]
        case KeyNames():
            name = [message.tenant]
        case Published() | Replaced() | Departure() | Arrival():
            name = []
    return msgspec.json.encode([type(message).__name__, *name])


@lru_cache(maxsize=4)
def policy_digest(policy: bytes) -> str:
    return sha256(policy).hexdigest()[:16]


class Cluster:
    """Everyone who reads `control` folds it into this."""

    def __init__(self) -> None:
        self.policy = b""
        self.reports: dict[str, Report] = {}
        self.ledgers: dict[str, dict[str, float]] = {}
        self.totals: defaultdict[str, float] = defaultdict(float)
        self.catalogues: dict[str, dict[str, dict[str, Any]]] = {}
        self.lessons: dict[str, Lessons] = {}  # By route.
        self.tactics: dict[tuple[str, str, str], Tactic] = {}  # By route, model and topic.
        self.purges: dict[bytes, Purge] = {}
        self.redrives: dict[int, float] = {}  # By dead letter: when it was last sent again.
        self.progress: dict[int, Progress] = {}  # By partition. It outlives the worker.
        self.cancels: dict[tuple[str | None, ...], Cancel] = {}
        self.key_names: dict[str, set[str]] = {}  # By tenant.
        self.departure: Departure | None = None
        self.arrival: Arrival | None = None
        self.heard_at = 0.0  # From any worker.
        self._heard: dict[str, float] = {}

    def apply(self, message: Message, heard_at: float) -> None:
        match message:
            case Report():
                self.reports[message.worker] = message
                self._heard[message.worker] = self.heard_at = heard_at
                self.progress |= message.progress
            case Ledger():
                before = self.ledgers.get(message.worker, {})
                for account, total in message.totals.items():
                    self.totals[account] += total - before.get(account, 0)
                    if not self.totals[account]:
                        del self.totals[account]
                merged = (before | message.totals).items()
                self.ledgers[message.worker] = {name: total for name, total in merged if total}
            case Published():
                self.policy = bytes(message.policy)
            case Catalogue():
                self.catalogues[message.route] = message.models
            case Lessons():
                self.lessons[message.route] = message
            case Tactic():
                self.tactics[message.route, message.model, message.topic] = message
            case Purge():
                self.purges[key_of(message)] = message
            case Redriven():
                self.redrives |= dict.fromkeys(message.letters, message.at)
            case Cancel():
                self.cancels[message.whose] = message
            case KeyNames():
                self.key_names.setdefault(message.tenant, set()).update(message.names)
            case Departure():
                self.departure = message if message.move else None
            case Arrival():
                self.arrival = message
            case Replaced():
                pass

    @property
    def why_closed(self) -> str:
        """Empty unless a move forbids any work on these topics."""
        if self.departure:
            return (
                f"`carpool migrate` is moving, or has moved, these topics to {self.departure.to}."
            )
        if self.arrival and not self.arrival.done:
            return "`carpool migrate` has not finished filling these topics. Run it again."
        return ""

    def workers(self, now: float) -> list[Report]:
        """The latest report of each worker that is still alive."""
        for worker in [name for name, at in self._heard.items() if now - at > ALIVE_S]:
            del self.reports[worker], self._heard[worker]
        return list(self.reports.values())

    def pipelines(self, now: float) -> dict[str, PipelineReport]:
        """Each one's reports, added up."""
        totals: dict[str, PipelineReport] = {}
        for report in self.workers(now):
            for name, own in report.pipelines.items():
                total = totals.setdefault(name, PipelineReport())
                total.unread += own.unread
                total.unfinished += own.unfinished
                total.refused += own.refused
                total.problem = total.problem or own.problem
        return totals

    def policy_is_live(self, now: float) -> bool:
        """Whether any worker still runs with the published settings."""
        return any(each.policy == policy_digest(self.policy) for each in self.workers(now))

    def lost_from(self, stored: Cluster, now: float) -> Iterator[Message]:
        """What was folded in here, but is missing from a later reading of the whole topic."""
        if self.policy and self.policy != stored.policy and not stored.policy_is_live(now):
            yield Published(policy=msgspec.Raw(self.policy))
        for route in self.catalogues.keys() - stored.catalogues.keys():
            yield Catalogue(route=route, models=self.catalogues[route])
        for route in self.lessons.keys() - stored.lessons.keys():
            yield self.lessons[route]
        for key, purge in self.purges.items():
            if key not in stored.purges or stored.purges[key].at < purge.at:
                yield purge
        for whose, cancel in self.cancels.items():
            if whose not in stored.cancels or stored.cancels[whose].at < cancel.at:
                yield cancel
        for tenant, names in self.key_names.items():
            if names - stored.key_names.get(tenant, set()):
                yield KeyNames(tenant=tenant, names=names)
        for worker, totals in self.ledgers.items():
            left = stored.ledgers.get(worker, {})
            if lost := {
                account: total
                for account, total in totals.items()
                if total > left.get(account, 0) and not is_closed(account, now)
            }:
                yield Ledger(worker=worker, totals=left | lost)

    def held(self, now: float) -> set[int]:
        """The partitions that have a live worker."""
        return {number for report in self.workers(now) for number in report.partitions}

    def serving(self, now: float, partitions: int) -> bool:
        return len(self.held(now)) >= partitions

    def unserved(self, ends: Mapping[int, int], now: float) -> int:
        """About how many requests wait on partitions with no worker, given where those end."""
        waiting = 0
        for number in ends.keys() - self.held(now):
            left = self.progress.get(number, Progress(next_offset=0, unfinished=0))
            waiting += left.unfinished + max(0, ends[number] - left.next_offset)
        return waiting

    def redriven_at(self, letter_id: int, written_at: float) -> float | None:
        """A note from before the letter is about another, which Kafka has lost."""
        at = self.redrives.get(letter_id, 0)
        return at if at >= written_at else None

    def purged(self, answer: Answer) -> bool:
        return any(purge.covers(answer) for purge in self.purges.values())
