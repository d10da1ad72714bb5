"""The rows of a file of texts, whatever its format."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from ....schemas.settings.environment import SetupError
from .columns import Columns, Text, checked, find
from .csv_table import read_table
from .lines import BadRow, filled_lines, read_objects
from .parquet import read_parquet

FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".txt": "lines",
}
# JSONL has no header, so its first rows stand in for one.
_SAMPLE = 1000


def read_texts(
    path: Path, format: str | None, encoding: str, wanted: Columns
) -> Iterator[Text | BadRow]:
    """Raises SetupError for what is wrong with the file as a whole."""
    match format or FORMATS.get(path.suffix.lower()):
        case "jsonl":
            yield from _read_jsonl(path, encoding, wanted)
        case "csv":
            yield from read_table(path, encoding, wanted)
        case "parquet":
            yield from read_parquet(path, wanted)
        case "lines":
            for number, line in filled_lines(path, encoding):
                yield Text(line=number, id=number, text=line)
        case _:
            raise SetupError(
                f"The name {path} does not end in any of {' '.join(FORMATS)}. If it is in one of "
                "those formats, say which with --format."
            )


def _read_jsonl(path: Path, encoding: str, wanted: Columns) -> Iterator[Text | BadRow]:
    # This parser takes NaN, which Python and pandas write for a gap in some other field.
    rows = read_objects(path, encoding, json.loads)
    sample = list(islice(rows, _SAMPLE))
    names = {
        name.strip().casefold(): name
        for row in sample
        if not isinstance(row, BadRow)
        for name in row[1]
    }
    numbered = not names or wanted.among(names.values(), path).id is None
    for number, row in enumerate(chain(sample, rows), 1):
        if isinstance(row, BadRow):
            yield row
            continue
        line, fields = row
        try:
            row_id, text = _field(fields, wanted.id or "id"), _field(fields, wanted.text)
        except ValueError as error:
            yield BadRow(line, str(error))
            continue
        if numbered and row_id is not None:
            yield BadRow(line, f"It has an id, but the first {_SAMPLE:,} rows have none")
        else:
            yield checked(line, number if numbered else row_id, text)


def _field(fields: dict[str, object], wanted: str) -> object:
    name = wanted if wanted in fields else find(wanted, fields)
    return None if name is None else fields[name]
