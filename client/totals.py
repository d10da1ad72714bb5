"""What audit records add up to: requests, provider calls, and what sharing saved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..schemas.audit import SERVED, AuditRecord
from ..schemas.embeddings import read_input_id
from ..schemas.prices import price_of
from ..schemas.settings import Price

# How the caller of a ticket's children begins. They are Carpool's own requests.
CHILD = "carpool:"
# Asking after a job is not asking for an answer, and saves nothing.
POLLS = ("polled", "pending")


@dataclass(slots=True)
class Totals:
    """Give it records that are free of repeats."""

    # Callers' requests. A many-input request counts once here, and once per input in `results`.
    requests: int = 0
    answered: int = 0
    results: Counter[str] = field(default_factory=Counter[str])
    calls: int = 0  # Attempts that reached a provider. A batch is one.
    calls_answered: int = 0
    throttled: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    usd: float = 0
    tokens_saved: int = 0
    usd_saved: float = 0

    @property
    def calls_saved(self) -> int:
        """Without sharing and batching, each answered request would have been a call."""
        return max(0, self.answered - self.calls_answered)

    def add(self, record: AuditRecord, prices: Mapping[str, Price]) -> None:
        """`prices` value the answers whose cost was not recorded, such as a gateway's repeats."""
        shared = 0
        for outcome in record.requests:
            result = record.result_of(outcome)
            shared += result in ("joined", "cached")
            if not outcome.caller.startswith(CHILD):
                self.results[result] += 1
                if result not in POLLS and not ("#" in outcome.id and read_input_id(outcome.id)[1]):
                    self.requests += 1
                    self.answered += result in SERVED
        if record.attempts:
            self._add_attempts(record)
        if shared and record.kind != "hits" and shared >= record.fan_out:
            shared -= 1  # Whoever began it left, or a ticket's children were counted already.
        if shared:
            self.tokens_saved += shared * (record.tokens_in + record.tokens_out)
            self.usd_saved += shared * cost_of(record, prices)

    def _add_attempts(self, record: AuditRecord) -> None:
        tokens_in = tokens_out = 0
        for attempt in record.attempts:
            tokens_in += attempt.tokens_in
            tokens_out += attempt.tokens_out
            if attempt.first and attempt.result != "unsent":
                self.calls += 1
                self.calls_answered += attempt.result == "answered"
                self.throttled += attempt.status == 429
        self.tokens_in += tokens_in or record.tokens_in
        self.tokens_out += tokens_out or record.tokens_out
        self.usd += record.usd


def cost_of(record: AuditRecord, prices: Mapping[str, Price]) -> float:
    price = None if record.usd else price_of(prices, record.model)
    return price.of(record.tokens_in, record.tokens_out) if price else record.usd
