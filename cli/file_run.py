"""What `embed` and `batch` do once their flags are parsed."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import typer

from ..workflows.ingest import run_job
from ..workflows.ingest.job import Job
from ..workflows.running.config import choose_tenant, data_folder, load_settings
from . import process
from .output.ingest import Display


def run_file(
    make_job: Callable[[], Job],
    *,
    workload: str | None = None,
    in_flight: int,
    priority: int,
    tenant: str | None,
    config: Path | None,
    upstream: str | None,
    data_dir: Path | None,
    as_json: bool,
) -> None:
    with process.plain_errors():
        settings = load_settings(config, upstream)
        tenant = choose_tenant(settings, tenant)
        job = make_job()
    display = Display(job.file)
    run = run_job(
        job,
        settings=settings,
        data_dir=data_folder(data_dir),
        tenant=tenant,
        workload=workload,
        priority=priority,
        in_flight=in_flight,
        same_route=bool(upstream),
        on_progress=display.on_progress,
        on_failed_row=display.on_failed_row,
    )
    with display.showing():
        progress = process.run(run)
    display.print_summary(as_json=as_json)
    raise typer.Exit(1 if progress.summary.failed else 0)
