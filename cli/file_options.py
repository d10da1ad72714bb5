"""Flags that `embed`, `map` and `batch` share. `main` imports this, so it must load fast."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

from typer import Option


class Formats(StrEnum):
    jsonl = "jsonl"
    csv = "csv"
    parquet = "parquet"
    lines = "lines"


class Tiers(StrEnum):
    standard = "standard"
    economy = "economy"


FILES = "Files or folders, compressed or not, or - for stdin."
FILE_PRIORITY = 4

Format = Annotated[Formats | None, Option(help="Default: by the ending of each file.")]
Keep = Annotated[str, Option(help="Columns to carry into OUT, with commas between, or all.")]
Encoding = Annotated[str, Option(help="Of the files, such as cp1252.")]
InFlight = Annotated[
    int | None, Option(ge=1, help="The most inputs that wait for an answer at once.")
]
Priority = Annotated[int, Option(ge=0, le=9, help="Other requests have 5, and go first.")]
Tier = Annotated[Tiers | None, Option(help="economy waits for half price, up to the deadline.")]
MaxErrors = Annotated[int, Option(ge=0, help="Succeed even if this many rows fail.")]
DryRun = Annotated[
    bool, Option("--dry-run", help="Count rows and estimate the cost, with no paid call.")
]
Fresh = Annotated[bool, Option("--fresh", help="Ask again for rows that the last run answered.")]


def kept_columns(keep: str) -> list[str] | None:
    """None stands for all of them."""
    names = [name.strip() for name in keep.split(",") if name.strip()]
    return None if keep.lower() == "all" else names
