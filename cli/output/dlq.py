"""What the `dlq` commands print."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

import typer
from msgspec.structs import asdict

from ...workflows.admin.letters import Entry, Redrive
from ...workflows.text import printable, utc_time
from .terminal import table_lines


def print_letters(entries: list[Entry], *, total: int, redriven: bool, as_json: bool) -> None:
    rows = [_summary(entry) for entry in entries]
    if as_json:
        return typer.echo(json.dumps({"total": total, "letters": list(rows)}))
    if not rows:
        return typer.echo("No dead letters.")
    columns = ("id", "at", "tenant", "kind", "code", "waiters", "attempts")
    columns += ("redriven_at", "message") if redriven else ("message",)
    table = [[name.upper() for name in columns]]
    table += [[_cell(row[name]) for name in columns] for row in rows]
    typer.echo("\n".join(table_lines(table)))
    if total > len(rows):
        typer.echo(f"These are the latest {len(rows):,} of {total:,}. See --limit.")


def print_letter(entry: Entry, *, as_json: bool) -> None:
    letter, facts = entry.letter, _summary(entry) | {"flight": entry.letter.flight}
    if as_json:
        request: object = letter.event
        if letter.kind != "malformed":
            with suppress(ValueError):
                request = json.loads(letter.event)
        facts["waiters"] = [asdict(waiter) for waiter in letter.waiters]
        facts["attempts"] = [asdict(attempt) for attempt in letter.attempts]
        return typer.echo(json.dumps(facts | {"request": request}))
    lines = [f"{name:<12} {_cell(value)}" for name, value in facts.items()]
    lines += [f"{'waiter':<12} {each.caller} {each.id}" for each in letter.waiters]
    lines += [
        f"{'attempt':<12} {utc_time(each.at)} {each.route} {each.model}: {each.result}"
        f"{f', HTTP {each.status}' if each.status else ''}, {each.took_s:.2f} s"
        for each in letter.attempts
    ]
    typer.echo("\n".join(map(printable, [*lines, f"{'request':<12} {letter.event}"])))


def print_redrive(done: Redrive, *, as_json: bool) -> None:
    if as_json:
        sent = [{"id": id, "requests": count} for id, count in done.requests_sent.items()]
        skipped = [{"id": id, "why": why} for id, why in done.skipped.items()]
        return typer.echo(json.dumps({"redriven": sent, "skipped": skipped}))
    for letter_id, why in done.skipped.items():
        typer.echo(printable(f"Skipped {letter_id}. {why}."))
    letters, requests = len(done.requests_sent), sum(done.requests_sent.values())
    typer.echo(f"Letters redriven: {letters:,}. Requests sent: {requests:,}.")
    if letters and not done.has_workers:
        typer.echo("No worker is running. They wait in Kafka until one starts.")


def _summary(entry: Entry) -> dict[str, Any]:
    letter = entry.letter
    return {
        "id": entry.id,
        "at": utc_time(letter.at),
        "tenant": letter.tenant,
        "kind": letter.kind,
        "code": letter.reason.code,
        "message": letter.reason.message,
        "waiters": len(letter.waiters),
        "attempts": len(letter.attempts),
        "redriven_at": entry.redriven_at and utc_time(entry.redriven_at),
    }


def _cell(value: object) -> str:
    return "-" if value in (None, "") else printable(str(value))
