"""`explain`: what Carpool would make of a request, worked out without Kafka or a provider."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from ..options import Config, Json, Tenant, Upstream, Workload

commands = typer.Typer()


@commands.command()
def explain(
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Events or bare bodies, as JSON or JSON Lines. Default: stdin."),
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="The API path, for bodies that do not show it.")
    ] = None,
    tenant: Tenant = None,
    workload: Workload = None,
    config: Config = None,
    upstream: Upstream = None,
    json: Json = False,
) -> None:
    """Say if a request may be shared, and why two differ.

    Prints each request's fingerprint, and compares each later request with the first. It calls
    nothing.
    """
    import msgspec

    from ...workflows.admin.explanation import Explainer
    from ...workflows.admin.samples import read_samples
    from ...workflows.running.config import load_settings
    from ..output.explain import render
    from ..process import plain_errors

    with plain_errors():
        explainer = Explainer(load_settings(config, upstream, workload), tenant=tenant, url=url)
        piped = sys.stdin.buffer if sys.stdin and not sys.stdin.isatty() else None
        report = explainer.report(read_samples(files or [Path("-")], piped=piped))
    typer.echo(msgspec.json.encode(report) if json else render(report))
