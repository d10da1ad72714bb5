"""`batch`: an answer for each request of a file."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .. import file_options as flags
from ..options import Config, DataDir, Json, Tenant, Upstream, Workload

commands = typer.Typer()


@commands.command()
def batch(
    files: Annotated[list[Path], Argument(help=f"Requests in OpenAI's Batch JSONL. {flags.FILES}")],
    out: Annotated[Path, Option(help="Their answers, in the same order.")],
    encoding: flags.Encoding = "utf-8",
    workload: Workload = None,
    fresh: flags.Fresh = False,
    max_errors: flags.MaxErrors = 0,
    dry_run: flags.DryRun = False,
    in_flight: flags.InFlight = None,
    priority: flags.Priority = flags.FILE_PRIORITY,
    tier: flags.Tier = None,
    tenant: Tenant = None,
    config: Config = None,
    upstream: Upstream = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Run a file of requests. Run it again to resume, or after lines have changed."""
    from ...workflows.ingest import BatchJob
    from ..file_run import run_file

    run_file(
        lambda: BatchJob(files, out, encoding=encoding),
        workload=workload,
        fresh=fresh,
        max_errors=max_errors,
        dry_run=dry_run,
        in_flight=in_flight,
        priority=priority,
        tier=tier,
        tenant=tenant,
        config=config,
        upstream=upstream,
        data_dir=data_dir,
        as_json=as_json,
    )
