"""`replay`: show, record, check, serve or resend what callers were answered."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..filter_options import Caller, Fingerprint, Id, Offsets, Outcome, Since, Tenant, Until
from ..options import GATEWAY_PORT, LOOPBACK, Config, DataDir, Host, Json, Port, Upstream

commands = typer.Typer()


def _file(flag: str, help: str) -> object:
    return Option(flag, metavar="FILE", help=help)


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

    from ...schemas.settings.environment import SetupError
    from ...workflows.history.archive import Archive
    from ...workflows.history.filters import read_filter
    from ...workflows.history.source import read_recording, read_topics
    from ...workflows.running.config import data_folder, load_settings
    from .. import process
    from .. import replay_modes as modes

    with process.plain_errors():
        files = {"--check": check, "--serve": serve}
        outputs = files | {"--raw": raw, "--export": export}
        for rivals in (
            outputs | {"--send": send},
            outputs | {"--json": as_json},
            files | {"--from": source},
        ):
            given = [flag for flag, value in rivals.items() if value]
            if len(given) > 1:
                raise SetupError(f"{given[0]} and {given[1]} cannot be used together")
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
        settings, folder = load_settings(config, upstream), data_folder(data_dir)
        if send and not settings.routes:
            raise SetupError("No provider is set. Pass --upstream URL, or add a route.")
        recording = source or check or serve
        with closing(Archive()) as archive:
            if recording:
                read_recording(archive, recording, wanted)
            else:
                prompts = bool(send or export)
                process.run(
                    read_topics(
                        archive, wanted, settings=settings, data_dir=folder, prompts=prompts
                    )
                )
            if send:
                whole = modes.send(
                    archive, settings=settings, data_dir=folder, confirmed=yes, as_json=as_json
                )
            elif export:
                whole = modes.export(archive, export)
            elif check:
                whole = modes.check(archive, settings=settings, data_dir=folder)
            elif serve:
                whole = modes.serve(archive, settings=settings, host=host, port=port)
            else:
                whole = modes.show(archive, as_json=as_json, raw=raw)
    raise typer.Exit(0 if whole else 1)
