"""`dlq list`, `show` and `redrive`."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer import Argument, Option

from ..workflows.text import printable
from .options import Config, DataDir, Json

if TYPE_CHECKING:
    from ..schemas.settings.models import Settings
    from ..workflows.admin.letters import Entry, Letters

T = TypeVar("T")
Tenant = Annotated[str | None, Option(help="Only this tenant's.")]
Code = Annotated[str | None, Option(help="Only those that failed with this error code.")]

commands = typer.Typer()
dlq = typer.Typer(help="Work that failed: look at it, and try it again.", no_args_is_help=True)
commands.add_typer(dlq, name="dlq")


@dlq.command("list")
def list_letters(
    tenant: Tenant = None,
    code: Code = None,
    redriven: Annotated[bool, Option("--redriven", help="Also those already redriven.")] = False,
    limit: Annotated[int, Option(ge=1, help="Show this many of the latest.")] = 100,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """List dead letters, oldest first."""
    rows: deque[dict[str, Any]] = deque(maxlen=limit)

    async def main(letters: Letters, _: Settings) -> int:
        total = 0
        async for entry in letters.read():
            if _matches(entry, tenant, code) and (redriven or not entry.redriven_at):
                rows.append(_summary(entry))
                total += 1
        return total

    total = _run(main, config, data_dir)
    if as_json:
        return typer.echo(json.dumps({"total": total, "letters": list(rows)}))
    if not rows:
        return typer.echo("No dead letters.")
    columns = ("id", "at", "tenant", "kind", "code", "waiters", "attempts")
    columns += ("redriven_at", "message") if redriven else ("message",)
    table = [[name.upper() for name in columns]]
    table += [[_cell(row[name]) for name in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())
    if total > limit:
        typer.echo(f"These are the latest {limit:,} of {total:,}. See --limit.")


@dlq.command()
def show(
    letter_id: Annotated[int, Argument(metavar="ID", help="From `dlq list`.")],
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Show one dead letter: its request, waiters and attempts."""
    from msgspec.structs import asdict

    from ..schemas.settings.environment import SetupError

    async def main(letters: Letters, _: Settings) -> Entry:
        if found := [entry async for entry in letters.read([letter_id])]:
            return found[0]
        raise SetupError(f"There is no dead letter {letter_id}. See `carpool dlq list`.")

    entry = _run(main, config, data_dir)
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
        f"{'attempt':<12} {_moment(each.at)} {each.route} {each.model}: {each.result}"
        f"{f', HTTP {each.status}' if each.status else ''}, {each.took_s:.2f} s"
        for each in letter.attempts
    ]
    typer.echo("\n".join(map(printable, [*lines, f"{'request':<12} {letter.event}"])))


@dlq.command()
def redrive(
    ids: Annotated[list[int] | None, Argument(metavar="[ID]...", help="From `dlq list`.")] = None,
    everything: Annotated[bool, Option("--all", help="Every letter not yet redriven.")] = False,
    tenant: Tenant = None,
    code: Code = None,
    again: Annotated[bool, Option("--again", help="Also those already redriven.")] = False,
    timeout_s: Annotated[
        int | None, Option(ge=1, help="The new deadline. Default: job_timeout_s.")
    ] = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Send dead letters' requests again. The replies go to their waiters."""
    from ..schemas.errors import Refusal

    if everything == bool(ids):
        raise typer.BadParameter("Name the letters to redrive, or else pass --all.")
    sent: list[dict[str, int]] = []
    skipped: list[dict[str, object]] = []

    async def main(letters: Letters, settings: Settings) -> bool:
        async for entry in letters.read(set(ids or ())):
            why = ""
            if not _matches(entry, tenant, code) or (
                everything and entry.redriven_at and not again
            ):
                continue
            if entry.redriven_at and not again:
                why = f"It was redriven at {_moment(entry.redriven_at)}; --again sends it anyway"
            elif everything and letters.may_have_acted(entry.letter):
                why = "Its call may have taken effect, so it is redriven only by its id"
            else:
                try:
                    requests = await letters.redrive(entry, timeout_s or settings.job_timeout_s)
                    sent.append({"id": entry.id, "requests": requests})
                except Refusal as refusal:
                    why = f"It would be refused: {refusal}"
            if why:
                skipped.append({"id": entry.id, "why": why})
        await letters.note_redrives()
        return letters.has_workers

    has_workers = _run(main, config, data_dir)
    if as_json:
        typer.echo(json.dumps({"redriven": sent, "skipped": skipped}))
    else:
        for each in skipped:
            typer.echo(printable(f"Skipped {each['id']}. {each['why']}."))
        requests = sum(each["requests"] for each in sent)
        typer.echo(f"Letters redriven: {len(sent):,}. Requests sent: {requests:,}.")
        if sent and not has_workers:
            typer.echo("No worker is running. They wait in Kafka until one starts.")
    if ids and len(sent) < len(set(ids)):
        raise typer.Exit(1)


def _run(
    work: Callable[[Letters, Settings], Awaitable[T]], config: Path | None, data_dir: Path | None
) -> T:
    from ..workflows.admin.letters import Letters
    from ..workflows.running.config import data_folder, load_settings
    from . import process

    async def main() -> T:
        settings = load_settings(config)
        async with Letters.open(settings, data_folder(data_dir)) as letters:
            return await work(letters, settings)

    return process.run(main())


def _matches(entry: Entry, tenant: str | None, code: str | None) -> bool:
    return tenant in (None, entry.letter.tenant) and code in (None, entry.letter.reason.code)


def _summary(entry: Entry) -> dict[str, Any]:
    letter = entry.letter
    return {
        "id": entry.id,
        "at": _moment(letter.at),
        "tenant": letter.tenant,
        "kind": letter.kind,
        "code": letter.reason.code,
        "message": letter.reason.message,
        "waiters": len(letter.waiters),
        "attempts": len(letter.attempts),
        "redriven_at": entry.redriven_at and _moment(entry.redriven_at),
    }


def _moment(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _cell(value: object) -> str:
    return "-" if value in (None, "") else printable(str(value))
