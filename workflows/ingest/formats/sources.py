"""The rows of a job's input, whatever holds them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from typing import Protocol

from ....schemas.settings.environment import SetupError
from .blocks import Block, Columns, Row, in_blocks
from .csv_table import HEADER_WITHIN, is_table, table_blocks
from .files import FORMATS, STDIN, File
from .json_rows import object_blocks, read_objects
from .lines import invalid_bytes, lines_in, read_pieces
from .parquet import MAGIC, parquet_blocks


class InMemory(Protocol):
    """Rows that a program holds."""

    def blocks(self, wanted: Columns) -> Iterator[Block]: ...


def read_blocks(file: File, wanted: Columns) -> Iterator[Block]:
    """Raises SetupError for what is wrong with the file as a whole."""
    format = file.format
    with file.open() as data:
        if format == "parquet" or (not format and data.peek(4).startswith(MAGIC)):
            yield from parquet_blocks(file, data, wanted)
            return
        if not format and file.path != STDIN:
            raise SetupError(
                f"The name {file} does not end in any of {' '.join(FORMATS)}. If it is in one of "
                "those formats, say which with --format. Save a workbook as CSV first."
            )
        pieces = read_pieces(file, data)
        head = next(pieces, "")
        pieces = chain([head], pieces)
        if format == "jsonl" or (not format and head.lstrip().startswith(("{", "["))):
            yield from object_blocks(file, read_objects(file, pieces), wanted)
            return
        lines = lines_in(file, pieces)
        top = list(islice(lines, HEADER_WITHIN))
        lines = chain(top, lines)
        if format == "csv" or (format != "lines" and is_table(file, top, wanted)):
            yield from table_blocks(file, lines, wanted)
        elif format:
            yield from _line_blocks(file, lines, wanted)
        elif top:
            raise SetupError("Say what stdin holds, with --format lines or --format csv")


def _line_blocks(file: File, lines: Iterator[str], wanted: Columns) -> Iterator[Block]:
    """Lines are a table with one column, `text`."""
    chosen = wanted.among(["text"], file)
    rows = (
        Row(number, number, len(line), line, invalid_bytes(file, line))
        for number, line in enumerate(lines, 1)
        if line.strip()
    )
    for block in in_blocks(rows):
        columns = {"text": [row.value for row in block]}
        yield chosen.block_of_rows(file, block, columns.__getitem__, {})
