"""`map`: the same prompt for each row of a file."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .. import file_options as flags
from ..options import Config, DataDir, Json, Tenant, Upstream, Workload

commands = typer.Typer()


@commands.command("map")
def map_rows(
    files: Annotated[list[Path], Argument(help=f"JSON, CSV, Parquet or lines. {flags.FILES}")],
    model: Annotated[str, Option(help="The model, or its alias.")],
    prompt: Annotated[str, Option(help="A template of the row's columns: 'Tag {{ text }}'.")],
    out: Annotated[Path, Option(help="A .jsonl, .csv or .parquet file.")],
    schema: Annotated[
        Path | None, Option(help="A JSON Schema. Its fields become columns, in place of answer.")
    ] = None,
    temperature: Annotated[float | None, Option(ge=0, help="Default: the model's own.")] = None,
    keep: flags.Keep = "all",
    format: flags.Format = None,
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
    """Ask a prompt for every row of a file. Run it again to resume, or after rows have changed."""
    from ...workflows.ingest import MapJob
    from ...workflows.ingest.output_schema import read_schema
    from ..file_run import run_file

    def job() -> MapJob:
        return MapJob(
            files,
            out,
            model=model,
            prompt=prompt,
            schema=read_schema(schema) if schema else None,
            temperature=temperature,
            keep=flags.kept_columns(keep),
            format=format,
            encoding=encoding,
        )

    run_file(
        job,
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
