"""What `audit` prints: the latest requests, one request's story, and the totals."""

from __future__ import annotations

import csv
import sys
from collections.abc import Iterator, Sequence

from ...schemas.events.wire import TICKET
from ...schemas.planning.sharing import REASONS
from ...schemas.stored.audit import AuditRecord
from ...schemas.stored.tally import Tally
from ...workflows.history.report import Report, figures_of
from ...workflows.text import as_cell, counted, printable
from .terminal import clock, dollars, note, print_json, print_table

_HEADINGS = ("TIME", "TENANT", "CALLER", "ID", "OUTCOME", "MODEL", "FINGERPRINT", "ERROR")


def print_records(records: list[AuditRecord], *, as_json: bool) -> None:
    if as_json:
        print_json(records)
    else:
        print_table([row for record in records for row in _rows(record)])


def print_latest(records: list[AuditRecord], *, limit: int) -> None:
    rows = [row for record in records for row in _rows(record)][-limit:]
    if rows:
        print_table([_HEADINGS, *rows])


def _rows(record: AuditRecord) -> Iterator[Sequence[str]]:
    code = record.error.code if record.error else ""
    for each in record.requests:
        if not each.caller.startswith(TICKET):
            who = record.tenant, each.caller, each.id
            result = record.result_of(each)
            details = record.model, record.fingerprint[:12], "" if code == result else code
            yield clock(record.at), *who, result, *details


def totals_as_json(tally: Tally) -> dict[str, object]:
    return {
        "v": 1,
        **figures_of(tally),
        "outcomes": dict(tally.requests),
        "throttled": tally.throttled,
        "avoided_calls": round(tally.avoided_calls),
        "avoided_tokens": tally.avoided_tokens,
        "avoided_usd": round(tally.avoided_usd, 9),
    }


def print_report(report: Report, *, as_json: bool, as_csv: bool) -> None:
    """Only the table has a row for the total, so that a column of the others can be summed."""
    rows = [
        dict(zip(report.by, names, strict=True)) | figures_of(tally)
        for names, tally in report.rows()
    ]
    headings = [*report.by, *figures_of(Tally())]
    if as_json:
        return print_json({"v": 1} | row for row in rows)
    if as_csv:
        lines = [[_cell(row[name]) for name in headings] for row in rows]
        return csv.writer(sys.stdout, lineterminator="\n").writerows([headings, *lines])
    total = ("total", *[""] * (len(report.by) - 1)), report.total()
    causes = [f"SAVED: {cause}".upper() for cause in Tally().saved_usd]
    table = [
        [*map(str.upper, report.by), "REQUESTS", "CALLS", "IN", "CACHED", "OUT", "USD", *causes]
    ]
    for names, tally in (*report.rows(), total):
        counts = (
            tally.requests.total(),
            tally.calls,
            tally.tokens_in,
            tally.tokens_cached,
            tally.tokens_out,
        )
        cost = (
            "~" * bool(tally.estimated_calls)
            + dollars(tally.usd)
            + "+" * bool(tally.unpriced_calls)
        )
        table.append(
            [*names, *(f"{n:,}" for n in counts), cost, *map(dollars, tally.saved_usd.values())]
        )
    print_table(table)
    if doubts := _doubts(total[1]):
        note(f"{doubts}. ~ marks a sum with an estimate, and + one that lacks a price.")


def _cell(value: object) -> str:
    return f"{value:.9f}" if isinstance(value, float) else as_cell(printable(str(value)))


def _doubts(tally: Tally) -> str:
    counts = {"estimated": tally.estimated_calls, "with no price": tally.unpriced_calls}
    return ", ".join(f"{counted(count, 'call')} {why}" for why, count in counts.items() if count)


def _causes(tally: Tally) -> list[tuple[str, str]]:
    """The savings besides sharing, and how sure the sums are."""
    merged = round(tally.merged_calls)
    rows = [
        ("  merged", counted(merged, "call") if merged else "", tally.merged_usd),
        (
            "  prefix",
            counted(tally.tokens_cached, "cached token") if tally.tokens_cached else "",
            tally.prefix_usd,
        ),
        ("  tier", "", tally.tier_usd),
        ("Uncertain", _doubts(tally), 0),
    ]
    return [
        (cause, ", ".join(filter(None, (what, dollars(usd) if usd else ""))))
        for cause, what, usd in rows
        if what or usd
    ]


def print_totals(tally: Tally, *, of_a_caller: bool) -> None:
    if not tally.requests and not tally.calls:
        return print("No requests match.")
    outcomes = ", ".join(f"{count:,} {result}" for result, count in tally.requests.most_common())
    throttled = f" ({tally.throttled:,} throttled)" if tally.throttled else ""
    used = f"{counted(tally.calls, 'call')}{throttled}, "
    used += _usage(tally.tokens_in, tally.tokens_out, tally.usd)
    saved = [counted(round(tally.avoided_calls), "call"), counted(tally.avoided_tokens, "token")]
    saved += [dollars(tally.avoided_usd)] if tally.avoided_usd else []
    rows = [("Requests", f"{tally.requests.total():,} ({outcomes})")]
    # A call belongs to a flight, which may be shared or made for a ticket, and so to no caller.
    if not of_a_caller:
        rows += [("Provider", used), ("Saved", ", ".join(saved) + " by sharing"), *_causes(tally)]
    print_table(rows)


def _usage(tokens_in: int, tokens_out: int, usd: float) -> str:
    return f"{tokens_in:,} tokens in, {tokens_out:,} out" + (f", {dollars(usd)}" if usd else "")


def print_story(records: list[AuditRecord], *, as_json: bool) -> None:
    if not records:
        note("No request with this id is in the audit. One that has not ended is not there yet.")
    elif as_json:
        print_json(records)
    else:
        for record in records:
            print_table([(clock(record.at), _title(record))])
            print_table([fact for fact in _facts(record) if fact[1]], indent="  ")


def _title(record: AuditRecord) -> str:
    if record.kind == "hits":
        return f"answered from flight {record.flight}"
    if record.kind == "unanswered":
        return f"left flight {record.flight}" if record.flight else "not answered"
    action = "answered, and kept for reuse" if record.action == "cached" else record.action
    return f"{record.kind} {record.flight} {action or 'delivered'}"


def _facts(record: AuditRecord) -> Iterator[tuple[str, str]]:
    for each in record.requests:
        yield "request", f"{each.id} from {each.caller}: {record.result_of(each)}"
        yield "key", each.key_name or ""
        yield "offset", f"{record.partition}:{each.offset}" if each.offset >= 0 else ""
        yield "traceparent", each.traceparent
    yield "tenant", record.tenant
    yield "url", record.url
    yield "model", record.model and f"{record.model} on {record.route}".removesuffix(" on ")
    yield "fingerprint", record.fingerprint
    yield "not shared", REASONS.get(record.unshared, record.unshared)
    if record.joined:
        waiters = (
            f"{record.joined:,} joined, {record.fan_out:,} answered, {len(record.left):,} left"
        )
        yield "waiters", f"{waiters}, over {record.took_s:.3f} s"
    for number, attempt in enumerate(record.attempts, 1):
        status = f"HTTP {attempt.status}" if attempt.status else "no status"
        times = f"waited {attempt.waited_s:.3f} s, took {attempt.took_s:.3f} s"
        named = f", id {attempt.provider_request_id}" if attempt.provider_request_id else ""
        yield f"attempt {number}", f"{attempt.result} on {attempt.route}, {status}, {times}{named}"
        marks = [attempt.tier, "estimated" * attempt.estimated, "no price" * attempt.unpriced]
        marks += [counted(attempt.tokens_cached, "cached token")] * bool(attempt.tokens_cached)
        yield "  billed as", ", ".join(filter(None, marks))
    yield "validation", record.validation
    if record.tokens_in or record.tokens_out:
        yield "usage", _usage(record.tokens_in, record.tokens_out, record.usd)
    yield "error", f"{record.error.code}: {record.error.message}" if record.error else ""
    yield "answer sha256", record.answer_hash
