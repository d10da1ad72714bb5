"""`embed` and `batch`: whole files through Carpool."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .options import Config, DataDir, Json, Tenant, Upstream, Workload

commands = typer.Typer()


class Format(StrEnum):
    jsonl = "jsonl"
    csv = "csv"
    parquet = "parquet"
    lines = "lines"


Encoding = Annotated[str, Option(help="Of FILE, such as cp1252 or utf-16.")]
InFlight = Annotated[int, Option(ge=1, help="The most inputs that wait for an answer at once.")]
Priority = Annotated[int, Option(ge=0, le=9, help="Other requests have 5, and go first.")]
_PRIORITY = 4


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
    priority: Priority = _PRIORITY,
    tenant: Tenant = None,
    config: Config = None,
    upstream: Upstream = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Embed a file of texts, paying once for each distinct one. Run it again to resume."""
    from ..workflows.ingest.columns import Columns
    from ..workflows.ingest.embed import EmbedJob
    from ..workflows.ingest.run import run
    from ..workflows.ingest.sources import read_texts

    rows = read_texts(file, format, encoding, Columns(text_column, id_column))
    job = EmbedJob(file, out, rows, model, dimensions, task_type)
    run(job, {"priority": priority}, in_flight, tenant, config, upstream, data_dir, as_json)


@commands.command()
def batch(
    file: Annotated[Path, Argument(help="Requests in OpenAI's Batch JSONL.")],
    out: Annotated[Path, Option(help="Their answers, in the same order.")],
    workload: Workload = None,
    encoding: Encoding = "utf-8",
    in_flight: InFlight = 512,
    priority: Priority = _PRIORITY,
    tenant: Tenant = None,
    config: Config = None,
    upstream: Upstream = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Run a file of requests. Run it again to resume."""
    from ..workflows.ingest.batch import BatchJob
    from ..workflows.ingest.run import run

    options = {"priority": priority, "workload": workload}
    job = BatchJob(file, out, encoding)
    run(job, options, in_flight, tenant, config, upstream, data_dir, as_json)
