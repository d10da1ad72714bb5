"""What audit records add up to. Metrics, the dashboard and `carpool audit` all count this way."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ..events.wire import TICKET
from ..planning.embeddings import read_input_id
from ..planning.plan import PACKED
from ..planning.sharing import NOT_KEPT
from .audit import FAILED, SERVED, Attempt, AuditRecord, ColumnAudit, Outcome

FILE_CALLER = "file-"  # Begins the names of `carpool embed` and `carpool batch`.
_SHARED = SERVED[1:]
# A file's inputs belong to no request. To claim the least, take them as sent in full calls.
_FULL_CALL = 2048


@dataclass(slots=True)
class Tally:
    # Callers' requests, by how they were served, or else by why they were not. As in the audit,
    # each input that a client or gateway split off an embeddings request is a request.
    requests: Counter[str] = field(default_factory=Counter[str])
    attempts: Counter[str] = field(default_factory=Counter[str])  # By result; a batch is one.
    throttled: int = 0  # Calls answered with 429.
    tokens_in: int = 0
    tokens_out: int = 0
    usd: float = 0
    avoided_calls: float = 0
    avoided_tokens: int = 0
    avoided_usd: float = 0  # By sharing. The other causes follow.
    merged_calls: float = 0
    merged_usd: float = 0
    prefix_usd: float = 0
    tier_usd: float = 0
    tokens_cached: int = 0
    estimated_calls: int = 0  # Their provider reported no usage.
    unpriced_calls: int = 0  # They are missing from `usd`.

    @property
    def saved_usd(self) -> dict[str, float]:
        """By cause. With `usd`, they add up to the bill for direct calls that got no discount."""
        return {
            "shared": self.avoided_usd,
            "merged": self.merged_usd,
            "prefix": self.prefix_usd,
            "tier": self.tier_usd,
        }

    @property
    def calls(self) -> int:
        """The attempts that reached a provider."""
        return self.attempts.total() - self.attempts["unsent"]

    def add(self, record: AuditRecord) -> None:
        self.add_requests(record)
        for attempt in record.attempts:
            self.add_attempt(attempt)

    def add_attempt(self, attempt: Attempt) -> None:
        if attempt.first:
            self.attempts[attempt.result] += 1
            if attempt.resent:
                self.attempts["probe"] += 1
            self.throttled += attempt.status == 429 and attempt.result != "declined"
            self.merged_calls += attempt.merged_calls
            self.merged_usd += attempt.merged_usd
            self.estimated_calls += attempt.estimated
            self.unpriced_calls += attempt.unpriced
        self.tokens_cached += attempt.tokens_cached
        self.prefix_usd += attempt.prefix_usd
        self.tier_usd += attempt.usd / attempt.tier_factor - attempt.usd
        self.tokens_in += attempt.tokens_in
        self.tokens_out += attempt.tokens_out
        self.usd += attempt.usd

    def add_requests(self, record: AuditRecord) -> int:
        """Returns how many of them were spared a call of their own."""
        if record.column:
            return sum(self._add_column(record.column, each) for each in record.requests)
        requests, shared = self.requests, list[Outcome]()
        for outcome in record.requests:
            result = record.result_of(outcome)
            # A ticket's children stand for a request that is counted already.
            if not outcome.caller.startswith(TICKET):
                requests[result] += 1
            if result in _SHARED:
                shared.append(outcome)
        if record.kind != "hits" and len(shared) >= record.fan_out:
            # One of them paid: the first waiter had left, or a ticket's children count instead.
            del shared[:1]
        if not shared:
            return 0
        self.avoided_calls += sum(map(part_of_a_call, shared)) if shared[0].shape else len(shared)
        self.avoided_tokens += len(shared) * (record.tokens_in + record.tokens_out)
        self.avoided_usd += len(shared) * record.usd
        return len(shared)

    def _add_column(self, column: ColumnAudit, outcome: Outcome) -> int:
        """Its inputs that got a vector. Those that failed have records of their own."""
        for letter, way in ColumnAudit.WAYS.items():
            if count := column.served.count(letter):
                self.requests[way] += count
        shared = [index for index, letter in enumerate(column.served) if letter in "jh"]
        self.avoided_calls += len(shared) * part_of_a_call(outcome)
        self.avoided_tokens += sum([column.tokens[index] for index in shared])
        self.avoided_usd += sum([column.usd[index] for index in shared]) if column.usd else 0
        return len(shared)

    def merge(self, other: Tally) -> None:
        for name in self.__slots__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


def part_of_a_call(outcome: Outcome) -> float:
    """A thousand embedding inputs in one request would have been one call, not a thousand."""
    if not outcome.shape.startswith(PACKED):
        return 1
    if outcome.caller.startswith(FILE_CALLER):
        return 1 / _FULL_CALL
    return 1 / (read_input_id(outcome.id)[2] or 1)


def failure_of(record: AuditRecord, outcome: Outcome) -> str:
    """The code of its error, if it counts as a request that failed."""
    has_failed = record.result_of(outcome) in FAILED and not outcome.caller.startswith(TICKET)
    return record.error.code if record.error and has_failed else ""


def latencies(record: AuditRecord) -> list[tuple[float, int]]:
    """The seconds that its callers' requests took, each with how many took that long."""
    if record.kind == "hits":  # They are many, and alike.
        own = [each for each in record.requests if not each.caller.startswith(TICKET)]
        return [(record.seconds_of(own[0]), len(own))] if own else []
    count = len(record.column.served) - record.column.served.count("-") if record.column else 1
    return [
        (record.seconds_of(each), count)
        for each in record.requests
        if not each.caller.startswith(TICKET)
    ]


class Duplicates:
    """Notices a flight that repeats a recent one only because it could not be shared.

    Records may come in any order, since the two are rarely on one partition.
    """

    _SLOT_S = 60
    _REMEMBERED = 50_000

    def __init__(self) -> None:
        self._new, self._old = set[int](), set[int]()

    def reason(self, record: AuditRecord) -> str:
        """A key of `REASONS` if the record is of such a flight, and otherwise empty."""
        reason = record.unshared or (NOT_KEPT if record.action == "answered" else "")
        if not reason or record.kind != "flight":
            return ""
        slot = int(record.at // self._SLOT_S)
        near = [hash((record.fingerprint, slot + step)) for step in (0, -1, 1)]
        found = not (self._new.isdisjoint(near) and self._old.isdisjoint(near))
        if len(self._new) >= self._REMEMBERED:
            self._new, self._old = set[int](), self._new
        self._new.add(near[0])
        return reason if found else ""
