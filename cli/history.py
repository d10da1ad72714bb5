"""`audit` and `replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from .options import GATEWAY_PORT, LOOPBACK, Config, DataDir, Host, Json, Port, Upstream

commands = typer.Typer()

Since = Annotated[
    str | None, Option(metavar="TIME", help="An age such as 15m or 7d, or an ISO time.")
]
Until = Annotated[str | None, Option(metavar="TIME", help="Like --since.")]
Tenant = Annotated[str | None, Option(help="Only this tenant's requests.")]
Caller = Annotated[str | None, Option(help="A caller's id. A * at the end stands for any text.")]
Id = Annotated[str | None, Option("--id", help="A request's id, which over HTTP is x-request-id.")]
Fingerprint = Annotated[str | None, Option(help="A fingerprint, or its start.")]
Outcome = Annotated[str | None, Option(help="Such as cached, or error,expired,shed.")]
Offsets = Annotated[
    str | None,
    Option(metavar="P:FIRST-LAST", help="Only these offsets of one partition of `requests`."),
]


def _file(flag: str, help: str) -> object:
    return Option(flag, metavar="FILE", help=help)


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
    follow: Annotated[bool, Option("--follow", "-f", help="Go on as requests end.")] = False,
    as_json: Json = False,
    config: Config = None,
    data_dir: DataDir = None,
) -> None:
    """Show what happened to requests, and what sharing saved."""
    from ..workflows.history.filters import read_filter
    from ..workflows.history.listing import show
    from ..workflows.history.source import topics
    from ..workflows.running.config import data_folder, load_settings
    from . import process

    async def main() -> bool:
        wanted = read_filter(
            since, until, tenant, caller, request_id, fingerprint, outcome, offsets
        )
        async with topics(load_settings(config), data_folder(data_dir)) as connection:
            return await show(connection, wanted, limit, summary, follow, as_json)

    raise typer.Exit(0 if process.run(main()) else 1)


@commands.command()
def replay(
    since: Since = None,
    until: Until = None,
    tenant: Tenant = None,
    caller: Caller = None,
    request_id: Id = None,
    fingerprint: Fingerprint = None,
    outcome: Outcome = None,
    offsets: Offsets = None,
    raw: Annotated[bool, Option("--raw", help="Print only the answers' bytes.")] = False,
    send: Annotated[bool, Option("--send", help="Ask again, and show what changed.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Send without asking first.")] = False,
    export: Annotated[Path | None, _file("--export", "Write a recording.")] = None,
    source: Annotated[Path | None, _file("--from", "Read a recording, not the topics.")] = None,
    check: Annotated[Path | None, _file("--check", "Check a recording against the audit.")] = None,
    serve: Annotated[Path | None, _file("--serve", "Answer over HTTP from a recording.")] = None,
    host: Host = LOOPBACK,
    port: Port = GATEWAY_PORT,
    upstream: Upstream = None,
    as_json: Json = False,
    config: Config = None,
    data_dir: DataDir = None,
) -> None:
    """Show what callers were answered, ask again, or record it for CI.

    --yes and --upstream go with --send. --host and --port go with --serve.
    """
    from contextlib import closing

    from ..schemas.settings.environment import SetupError
    from ..workflows.history.filters import read_filter
    from ..workflows.history.modes import Replay
    from ..workflows.running.config import data_folder, load_settings
    from .process import plain_errors

    with plain_errors():
        files = {"--check": check, "--serve": serve}
        outputs = files | {"--raw": raw, "--export": export}
        for rivals in (
            outputs | {"--send": send},
            outputs | {"--json": as_json},
            files | {"--from": source},
        ):
            if len(given := [flag for flag, value in rivals.items() if value]) > 1:
                raise SetupError(f"{given[0]} and {given[1]} cannot be used together")
        wanted = read_filter(
            since, until, tenant, caller, request_id, fingerprint, outcome, offsets
        )
        settings = load_settings(config, upstream)
        run = Replay(settings, data_folder(data_dir), wanted, source or check or serve)
        with closing(run.archive):
            if send:
                whole = run.send(yes, as_json)
            elif export:
                whole = run.export(export)
            elif check:
                whole = run.check()
            elif serve:
                whole = run.serve(host, port)
            else:
                whole = run.show(as_json, raw)
    raise typer.Exit(0 if whole else 1)
