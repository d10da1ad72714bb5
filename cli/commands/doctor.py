"""`doctor`: find what would stop Carpool from working, and say how to fix it."""

from __future__ import annotations

import typer

from ...workflows.text import printable
from ..options import GATEWAY_PORT, LOOPBACK, Config, DataDir, Host, Json, Port, Upstream, Workload

commands = typer.Typer()

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@commands.command()
def doctor(
    config: Config = None,
    upstream: Upstream = None,
    workload: Workload = None,
    host: Host = LOOPBACK,
    port: Port = GATEWAY_PORT,
    data_dir: DataDir = None,
    json: Json = False,
) -> None:
    """Check the settings, Kafka, keys and routes.

    Give it the flags that you give `up`. It changes nothing and makes no paid call: it only asks
    each provider for its list of models. The exit status is 1 if a check fails.
    """
    import msgspec

    from ...workflows.admin.checks import examine
    from ...workflows.running.config import data_folder
    from .. import process

    examination = examine(
        config=config,
        upstream=upstream,
        workload=workload,
        host=host,
        port=port,
        data_dir=data_folder(data_dir),
    )
    findings = process.run(examination, log_level="error")
    healthy = all(finding.status != "fail" for finding in findings)
    if json:
        typer.echo(msgspec.json.encode({"ok": healthy, "checks": findings}))
    else:
        width = max(len(finding.check) for finding in findings)
        for each in findings:
            status = typer.style(f"{each.status:<4}", fg=_COLOURS[each.status])
            typer.echo(f"{status}  {each.check:<{width}}  {printable(each.message)}")
    raise typer.Exit(0 if healthy else 1)
