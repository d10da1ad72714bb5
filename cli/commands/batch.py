"""`batch`: an answer for each request of a file."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..options import (
    FILE_PRIORITY,
    Config,
    DataDir,
    Encoding,
    InFlight,
    Json,
    Priority,
    Tenant,
    Upstream,
    Workload,
)

commands = typer.Typer()


@commands.command()
def batch(
    file: Annotated[Path, Argument(help="Requests in OpenAI's Batch JSONL.")],
    out: Annotated[Path, Option(help="Their answers, in the same order.")],
    workload: Workload = None,
    encoding: Encoding = "utf-8",
    in_flight: InFlight = 512,
    priority: Priority = FILE_PRIORITY,
    tenant: Tenant = None,
    config: Config = None,
    upstream: Upstream = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Run a file of requests. Run it again to resume."""
    from ...workflows.ingest import BatchJob
    from ..file_run import run_file

    run_file(
        lambda: BatchJob(file, out, encoding=encoding),
        workload=workload,
        in_flight=in_flight,
        priority=priority,
        tenant=tenant,
        config=config,
        upstream=upstream,
        data_dir=data_dir,
        as_json=as_json,
    )
