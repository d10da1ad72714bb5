"""`embed`: a vector for each text of a file."""

from __future__ import annotations

from enum import StrEnum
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
)

commands = typer.Typer()


class Format(StrEnum):
    jsonl = "jsonl"
    csv = "csv"
    parquet = "parquet"
    lines = "lines"


@commands.command()
def embed(
    file: Annotated[Path, Argument(help="JSONL, CSV, Parquet or lines of text.")],
    model: Annotated[str, Option(help="The embedding model, or its alias.")],
    out: Annotated[Path, Option(help="A .jsonl or .parquet file.")],
    text_column: Annotated[str, Option(help="The column or field to embed.")] = "text",
    id_column: Annotated[
        str | None, Option(help="Default: id if there is one, else the row's number.")
    ] = None,
    dimensions: Annotated[int | None, Option(ge=1, help="For models that can shorten.")] = None,
    task_type: Annotated[str | None, Option(help="For Gemini, such as RETRIEVAL_DOCUMENT.")] = None,
    format: Annotated[Format | None, Option(help="Default: by the ending of FILE.")] = None,
    encoding: Encoding = "utf-8",
    in_flight: InFlight = 8192,
    priority: Priority = FILE_PRIORITY,
    tenant: Tenant = None,
    config: Config = None,
    upstream: Upstream = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Embed a file of texts, paying once for each distinct one. Run it again to resume."""
    from ...workflows.ingest import EmbedJob
    from ..file_run import run_file

    run_file(
        lambda: EmbedJob(
            file,
            out,
            model=model,
            text_column=text_column,
            id_column=id_column,
            dimensions=dimensions,
            task_type=task_type,
            format=format,
            encoding=encoding,
        ),
        in_flight=in_flight,
        priority=priority,
        tenant=tenant,
        config=config,
        upstream=upstream,
        data_dir=data_dir,
        as_json=as_json,
    )
