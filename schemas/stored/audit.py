"""What is written to `audit` and `dead-letters`."""

from __future__ import annotations

from typing import ClassVar, Literal

import msgspec

from ..errors import Fault
from ..planning.plan import Plan
from .answer import Answer

# More outcomes than this start a new record, which keeps records small.
_MAX_OUTCOMES = 2000
SERVED = ("called", "joined", "cached")
FAILED = ("error", "expired", "shed")


class Attempt(msgspec.Struct, omit_defaults=True, gc=False):
    """One call to a provider. Embedding flights that went out together share an `id`."""

    id: str
    route: str
    model: str
    at: float
    waited_s: float  # In the queue or in backoff, before this call.
    took_s: float = 0
    status: int = 0  # The provider's; 0 if it gave none.
    result: str = ""  # A `dispatch.call.Kind`.
    provider_request_id: str = ""
    inputs: int = 1
    resent: bool = False  # It took two calls, since the first asked for base64 in vain.
    first: bool = True  # True on exactly one of the flights that shared the call.
    # This flight's part of what the provider billed.
    tokens_in: int = 0
    tokens_out: int = 0
    usd: float = 0
    tokens_cached: int = 0  # Of `tokens_in`: read from the provider's prompt cache.
    tokens_written: int = 0  # To that cache.
    tier: str = ""  # `flex`, `batch` or `priority`, if it was served so.
    tier_factor: float = 1  # What that did to its price.
    prefix_usd: float = 0  # What the prompt cache saved at the ordinary price. A write costs.
    # Of the whole call: the further calls that its requests would have made, and their price.
    merged_calls: float = 0
    merged_usd: float = 0
    estimated: bool = False  # The provider reported no usage, so `usd` is a guess.
    unpriced: bool = False  # It was billed, but its model has no price.


class Outcome(msgspec.Struct, array_like=True, gc=False):
    """How one request ended."""

    caller: str
    id: str
    result: str  # How it was served, or else `expired`, `shed`, `cancelled`, `error`, ...
    offset: int = -1  # In `requests`, on the record's partition; -1 if a gateway answered.
    key_name: str | None = None
    shape: str = ""
    traceparent: str = ""
    # How a gateway reshaped the answer (`text` or `array`), or the dialect of its own refusal.
    rendered: str | None = None
    sent_at: float = 0  # 0 if it ended as soon as it came.


class ColumnAudit(msgspec.Struct, omit_defaults=True, gc=False, kw_only=True):
    """How each input of a column ended. Most fields have an item for each."""

    WAYS: ClassVar[dict[str, str]] = {"c": "called", "j": "joined", "h": "cached"}

    places: list[int] = []
    of: int = 0
    served: str  # A letter of `WAYS`, or `-` for an input that got no vector.
    fingerprints: bytes  # End to end.
    answer_hashes: bytes
    flights: list[str]
    tokens: list[int]
    usd: list[float] = []
    attempts: list[int]  # The index of the attempt that answered it here, or -1.
    failed: list[AuditRecord] = []  # A record for each input that failed.


class AuditRecord(msgspec.Struct, omit_defaults=True, gc=False):
    """Holds no prompt and no answer.

    `flight`: a flight ended. `ticket`: a ticket delivered its children's answer. `hits`: requests
    were given an answer that already existed. `unanswered`: requests ended with `error`,
    or polled a job too early. `column`: many inputs to embed ended, which `column_audit.py` reads.
    """

    v: Literal[1]
    kind: Literal["flight", "ticket", "hits", "unanswered", "column"]
    at: float
    tenant: str
    requests: list[Outcome]
    partition: int = -1
    fingerprint: str = ""
    fingerprint_version: int = 0
    flight: str = ""
    url: str = ""
    model: str = ""
    route: str = ""
    unshared: str = ""
    http_status: int = 0
    error: Fault | None = None
    answer_hash: str = ""  # SHA-256 of the stored answer's body.
    tokens_in: int = 0
    tokens_out: int = 0
    usd: float = 0
    # The rest is for flights and tickets.
    action: str = ""  # `answered`, `cached`, `failed` or `abandoned`.
    took_s: float = 0
    token_estimate: int = 0
    joined: int = 0  # Everyone who ever waited.
    fan_out: int = 0
    left: list[Outcome] = []  # Those who expired, were shed or cancelled; also audited as they go.
    attempts: list[Attempt] = []
    retries: int = 0
    validation: str = ""  # `passed` or `failed`, if there was a contract to check.
    child_id: str = ""  # The id of a ticket's child requests.
    column: ColumnAudit | None = None

    def describe(self, answer: Answer) -> None:
        self.model, self.route = answer.model or self.model, answer.route or self.route
        self.http_status, self.error = answer.http_status, answer.error
        self.tokens_in, self.tokens_out = answer.tokens_in, answer.tokens_out
        self.answer_hash, self.usd = answer.digest, answer.usd

    def seconds_of(self, outcome: Outcome) -> float:
        """From when the request was sent until it ended."""
        return max(0, self.at - outcome.sent_at) if outcome.sent_at > 0 else 0

    def result_of(self, outcome: Outcome) -> str:
        """As `outcome.result`, except that sharing a failure counts as failing."""
        return self.error.status if self.error and outcome.result in SERVED else outcome.result


class Trail:
    """Collects audit records, putting requests that ended alike into one."""

    def __init__(self, partition: int = -1) -> None:
        self.partition = partition
        self.records: list[AuditRecord] = []
        self._open: dict[object, list[Outcome]] = {}

    def hit(self, answer: Answer, outcome: Outcome, now: float, url: str) -> None:
        name = answer.flight, url
        outcomes = self._open.get(name)
        if outcomes is None or len(outcomes) >= _MAX_OUTCOMES:
            record = self._begin(
                name, AuditRecord(v=1, kind="hits", at=now, tenant=answer.tenant, requests=[])
            )
            record.fingerprint, record.flight, record.url = answer.fingerprint, answer.flight, url
            record.describe(answer)
            outcomes = record.requests
        outcomes.append(outcome)

    def unanswered(
        self,
        tenant: str,
        outcome: Outcome,
        why: Fault,
        now: float,
        plan: Plan | None = None,
        flight: str = "",
    ) -> None:
        name = tenant, why, plan and plan.fingerprint, flight
        outcomes = self._open.get(name)
        if outcomes is None or len(outcomes) >= _MAX_OUTCOMES:
            record = self._begin(
                name, AuditRecord(v=1, kind="unanswered", at=now, tenant=tenant, requests=[])
            )
            record.flight, record.error, record.http_status = flight, why, why.http_status
            if plan:
                record.fingerprint, record.url = plan.fingerprint, plan.resolved.options.url
                record.route, record.model = plan.lane.route, plan.lane.model
            outcomes = record.requests
        outcomes.append(outcome)

    def pending(self, tenant: str, outcome: Outcome, now: float) -> None:
        """A poll found its job unfinished."""
        record = AuditRecord(
            v=1,
            kind="unanswered",
            at=now,
            tenant=tenant,
            requests=[outcome],
            partition=self.partition,
        )
        record.http_status = 202
        self.records.append(record)

    def _begin(self, name: object, record: AuditRecord) -> AuditRecord:
        record.partition = self.partition
        self.records.append(record)
        self._open[name] = record.requests
        return record

    def take(self) -> list[AuditRecord]:
        records, self.records, self._open = self.records, [], {}
        return records


LetterKind = Literal["malformed", "failed", "webhook", "callback", "pipeline"]


class DeadLetter(msgspec.Struct, omit_defaults=True):
    """Work that could not be done, with all that is needed to try it again."""

    v: Literal[1]
    kind: LetterKind
    at: float
    reason: Fault
    tenant: str = ""
    event: str = ""  # The request event, or as much of a malformed one as is text.
    flight: str = ""
    waiters: list[Outcome] = []
    attempts: list[Attempt] = []
    partition: int = -1
    offset: int = -1


read_audit = msgspec.json.Decoder(AuditRecord).decode
read_dead_letter = msgspec.json.Decoder(DeadLetter).decode
