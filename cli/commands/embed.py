"""`embed`: a vector for each text of a file."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .. import file_options as flags
from ..options import Config, DataDir, Json, Tenant, Upstream

commands = typer.Typer()


@commands.command()
def embed(
    files: Annotated[list[Path], Argument(help=f"JSON, CSV, Parquet or lines. {flags.FILES}")],
    model: Annotated[str, Option(help="The embedding model, or its alias.")],
    out: Annotated[Path, Option(help="A .jsonl or .parquet file.")],
    text_column: Annotated[str, Option(help="The column or field to embed.")] = "text",
    id_column: Annotated[
        str | None, Option(help="Default: id if there is one, else the row's number.")
    ] = None,
    keep: flags.Keep = "",
    dimensions: Annotated[int | None, Option(ge=1, help="For models that can shorten.")] = None,
    task_type: Annotated[str | None, Option(help="For Gemini, such as RETRIEVAL_DOCUMENT.")] = None,
    format: flags.Format = None,
    encoding: flags.Encoding = "utf-8",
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
    """Embed a file of texts, paying once for each distinct one. Run it again to resume."""
    from ...workflows.ingest import EmbedJob
    from ..file_run import run_file

    def job() -> EmbedJob:
        return EmbedJob(
            files,
            out,
            model=model,
            text_column=text_column,
            id_column=id_column,
            keep=flags.kept_columns(keep),
            dimensions=dimensions,
            task_type=task_type,
            format=format,
            encoding=encoding,
        )

    run_file(
        job,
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
