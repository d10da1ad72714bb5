"""What was spent and saved, by tenant, model, route, key or day. The rows add up to the total."""

from __future__ import annotations

from collections import defaultdict
from datetime import UTC, datetime

from msgspec.structs import replace

from ...schemas.stored.audit import AuditRecord, Outcome
from ...schemas.stored.tally import Tally

GROUPS: tuple[str, ...] = ("tenant", "model", "route", "key", "day")


class Report:
    def __init__(self, by: str) -> None:
        """`by` has names of `GROUPS` with commas between. Raises ValueError for any other."""
        self.by = list(dict.fromkeys(name.strip() for name in by.split(",") if name.strip()))
        if unknown := [name for name in self.by if name not in GROUPS]:
            raise ValueError(f"Totals cannot be by {unknown[0]!r}. There are: {', '.join(GROUPS)}")
        self._tallies = defaultdict[tuple[str, ...], Tally](Tally)

    def add(self, record: AuditRecord) -> None:
        """A call counts for the key whose request began it, and the model that it was made on."""
        asked = [*record.requests, *record.left]
        payer = next(
            (each for each in asked if each.result == "called"), asked[0] if asked else None
        )
        payer_key = _key_of(payer) if payer else ""
        by_key = defaultdict[str, list[Outcome]](list)
        for outcome in record.requests:
            by_key[_key_of(outcome)].append(outcome)
        for key, outcomes in by_key.items():
            # A tally takes one of a flight's requests to have paid if all of `fan_out` shared.
            others = len(record.requests) - len(outcomes) if key == payer_key else 0
            part = replace(record, requests=outcomes, fan_out=record.fan_out - others)
            self._tally(record, key, record.model, record.route).add_requests(part)
        for attempt in record.attempts:
            self._tally(record, payer_key, attempt.model, attempt.route).add_attempt(attempt)

    def _tally(self, record: AuditRecord, key: str, model: str, route: str) -> Tally:
        day = datetime.fromtimestamp(record.at, UTC).date().isoformat()
        names = dict(zip(GROUPS, (record.tenant, model, route, key, day), strict=True))
        return self._tallies[tuple(names[group] for group in self.by)]

    def rows(self) -> list[tuple[tuple[str, ...], Tally]]:
        return [(names, self._tallies[names]) for names in sorted(self._tallies)]

    def total(self) -> Tally:
        total = Tally()
        for tally in self._tallies.values():
            total.merge(tally)
        return total


def _key_of(outcome: Outcome) -> str:
    return outcome.key_name or ""


def figures_of(tally: Tally) -> dict[str, float]:
    """A row of a report, for programs."""
    return {
        "requests": tally.requests.total(),
        "calls": tally.calls,
        "tokens_in": tally.tokens_in,
        "tokens_cached": tally.tokens_cached,
        "tokens_out": tally.tokens_out,
        "usd": round(float(tally.usd), 9),
        **{f"saved_{cause}_usd": round(float(usd), 9) for cause, usd in tally.saved_usd.items()},
        "merged_calls": round(tally.merged_calls),
        "estimated_calls": tally.estimated_calls,
        "unpriced_calls": tally.unpriced_calls,
    }
