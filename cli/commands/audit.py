"""`audit`: what happened to requests."""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Option

from ..filter_options import Caller, Fingerprint, Id, Offsets, Outcome, Since, Tenant, Until
from ..options import Config, DataDir, Json

commands = typer.Typer()


@commands.command()
def audit(
    since: Since = None,
    until: Until = None,
    tenant: Tenant = None,
    caller: Caller = None,
    request_id: Id = None,
    fingerprint: Fingerprint = None,
    outcome: Outcome = None,
    offsets: Offsets = None,
    limit: Annotated[int, Option(ge=1, help="How many of the latest the table lists.")] = 20,
    summary: Annotated[bool, Option("--summary", help="Only the totals and savings.")] = False,
    by: Annotated[
        str, Option(help="A row of totals for each: any of tenant,model,route,key,day.")
    ] = "",
    as_csv: Annotated[bool, Option("--csv", help="The totals as CSV.")] = False,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on as requests end.")] = False,
    as_json: Json = False,
    config: Config = None,
    data_dir: DataDir = None,
) -> None:
    """Show what happened to requests, and what they cost and saved."""
    if (by or as_csv) and follow:
        raise typer.BadParameter("--by and --csv add up what is there, so they take no --follow.")
    if as_csv and as_json:
        raise typer.BadParameter("Choose --csv or --json.")

    import asyncio
    from contextlib import suppress

    from ...schemas.stored.audit import AuditRecord
    from ...workflows.history.audit import Audit, read_story
    from ...workflows.history.filters import read_filter
    from ...workflows.history.report import Report
    from ...workflows.history.source import topics
    from ...workflows.running.config import data_folder, load_settings
    from ...workflows.text import counted
    from .. import process
    from ..output import audit as output
    from ..output.terminal import note, print_json

    try:
        report = Report(by) if by or as_csv else None
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None

    def show(records: list[AuditRecord]) -> None:
        if not summary:
            output.print_records(records, as_json=as_json)

    async def list_and_total(reading: Audit) -> None:
        latest: list[AuditRecord] = []
        if report:
            await reading.summarise()
        elif as_json and not summary:
            await reading.scan(show)
        else:
            latest = await reading.summarise(latest=0 if summary else limit)
            output.print_latest(latest, limit=limit)
        if follow:
            note("Following. Ctrl-C ends it.")
            with suppress(asyncio.CancelledError):
                await reading.follow(show)
        if reading.unreadable:
            unreadable = counted(reading.unreadable, "record")
            note(f"Passed over {unreadable} that this release cannot read.")
        if report:
            output.print_report(report, as_json=as_json, as_csv=as_csv)
        elif as_json and summary:
            print_json([output.totals_as_json(reading.totals)])
        elif not as_json:
            print(end="\n" if latest else "")
            output.print_totals(reading.totals, of_a_caller=bool(caller))

    async def main() -> bool:
        wanted = read_filter(
            since=since,
            until=until,
            tenant=tenant,
            caller=caller,
            id=request_id,
            fingerprint=fingerprint,
            outcome=outcome,
            offsets=offsets,
        )
        async with topics(load_settings(config), data_folder(data_dir)) as connection:
            if wanted.id and not (summary or follow or report):
                story = await read_story(connection, wanted)
                output.print_story(story, as_json=as_json)
                return bool(story)
            await list_and_total(Audit(connection, wanted, report))
            return True

    raise typer.Exit(0 if process.run(main()) else 1)
