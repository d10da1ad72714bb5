"""CSV as spreadsheets save it: any usual separator, a title above the header, empty rows."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ...schemas.events import MAX_BODY_BYTES
from .columns import Columns, Text, checked, same_name
from .lines import Bad, read_lines

_SEPARATORS = ",;\t|"
# With one column, a comma is part of the text.
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN = 20


class _Header(NamedTuple):
    line: int
    separator: str
    spaced: bool  # A space follows each separator.
    names: list[str]


def read_table(path: Path, encoding: str, wanted: Columns) -> Iterator[Text | Bad]:
    csv.field_size_limit(MAX_BODY_BYTES)
    lines = read_lines(path, encoding)
    top = list(islice(lines, _HEADER_WITHIN))
    header = _find_header(top, wanted.text)
    names, width = header.names, len(header.names)
    columns = wanted.among(names, path)
    text_at, id_at = names.index(columns.text), columns.id and names.index(columns.id)
    number = 0
    for row in _records(chain(top[header.line :], lines), header):
        if isinstance(row, Bad):
            number += 1
            yield row
            continue
        line, cells = row
        if not _filled(cells) or [cell.removeprefix("\ufeff") for cell in cells[:width]] == names:
            continue
        number += 1
        if _filled(cells[width:]):
            why = f"The row has more cells than the header. Quote text with {header.separator!r}"
            yield Bad(line, why)
        elif len(cells) < width:
            yield Bad(line, "The row has fewer cells than the header")
        else:
            row_id = cells[id_at].strip() if isinstance(id_at, int) else number
            yield checked(line, row_id, cells[text_at])


def _records(lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str]] | Bad]:
    reader = csv.reader(
        lines, delimiter=header.separator, skipinitialspace=header.spaced, strict=True
    )
    while True:
        first = header.line + reader.line_num + 1
        try:
            yield first, next(reader)
        except StopIteration:
            return
        except csv.Error:
            last = header.line + reader.line_num
            more = f", which spoils all up to line {last}" if last > first else ""
            yield Bad(first, f"A quote is not closed, or not doubled inside the text{more}")


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), list[str]())


def _find_header(top: list[str], text_column: str) -> _Header:
    """The widest line that names the text column and has only titles above it.

    Failing that, the widest line of all, for the error to quote.
    """
    candidates: list[tuple[bool, int, int, _Header]] = []
    for separator in _NO_SEPARATOR + _SEPARATORS:
        widest, after_gap = 0, True
        for number, line in enumerate(top, 1):
            names = _split(line, separator)
            # Under a line just as wide, this is a row that happens to say "text".
            under_titles = _filled(names) > widest or (widest == 1 and after_gap)
            if _filled(names) and under_titles:
                named = any(same_name(name, text_column) for name in names)
                spaced = f"{separator} " in line
                while not names[-1].strip():
                    names.pop()
                header = _Header(number, separator, spaced, names)
                candidates.append((named, len(names) if named else 0, -number, header))
            remark = _filled(names) == 1 and line.startswith(("#", "sep="))
            widest, after_gap = max(widest, _filled(names) - remark), not _filled(names)
    if not candidates:
        return _Header(0, _NO_SEPARATOR, False, [])
    return max(candidates, key=lambda each: (*each[:3], len(each[3].names)))[3]
