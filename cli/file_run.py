"""What `embed`, `map` and `batch` do once their flags are parsed."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import typer

from ..workflows.ingest import estimate_job, run_job
from ..workflows.ingest.job import Job
from ..workflows.running.config import choose_tenant, data_folder, load_settings
from . import process
from .output.ingest import Display, print_estimate


def run_file(
    make_job: Callable[[], Job],
    *,
    workload: str | None = None,
    fresh: bool = False,
    max_errors: int,
    dry_run: bool,
    in_flight: int | None,
    priority: int,
    tier: str | None,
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
    if dry_run:
        estimating = estimate_job(
            job,
            settings=settings,
            data_dir=data_folder(data_dir),
            tenant=tenant,
            workload=workload,
            fresh=fresh,
            same_route=bool(upstream),
        )
        return print_estimate(process.run(estimating), as_json=as_json)
    display = Display()
    run = run_job(
        job,
        settings=settings,
        data_dir=data_folder(data_dir),
        tenant=tenant,
        workload=workload,
        priority=priority,
        tier=tier,
        in_flight=in_flight,
        max_errors=max_errors,
        fresh=fresh,
        same_route=bool(upstream),
        on_progress=display.on_progress,
        on_failed_row=display.on_failed_row,
    )
    with display.showing():
        progress = process.run(run)
    display.print_summary(as_json=as_json)
    raise typer.Exit(0 if progress.succeeded else 1)
