"""CSV as spreadsheets save it: any usual separator, a title above the header, empty rows."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ....schemas.events.public import MAX_BODY_BYTES
from ....schemas.settings.environment import SetupError
from .columns import Columns, Text, checked, same_name
from .lines import BadRow, read_lines

_SEPARATORS = ",;\t|"
# With one column, a comma is part of the text.
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN = 20


class _Header(NamedTuple):
    line: int
    separator: str
    spaced: bool  # A space follows each separator.
    names: list[str]


def read_table(path: Path, encoding: str, wanted: Columns) -> Iterator[Text | BadRow]:
    csv.field_size_limit(MAX_BODY_BYTES)
    lines = read_lines(path, encoding)
    top = list(islice(lines, _HEADER_WITHIN))
    header = _find_header(top, wanted)
    names, width = header.names, len(header.names)
    columns = wanted.among(names, path)
    text_at, id_at = names.index(columns.text), columns.id and names.index(columns.id)
    number = 0
    for row in _records(chain(top[header.line :], lines), header):
        if isinstance(row, BadRow):
            number += 1
            yield row
            continue
        line, cells = row
        repeated = [cell.removeprefix("\ufeff") for cell in cells[:width]] == names
        # In a lone column, the column's name is a text, and `""` is how an empty one is written.
        lone_cell = width == 1 and cells in (names, [""])
        if (repeated or not _filled(cells)) and not lone_cell:
            continue
        number += 1
        if _filled(cells[width:]):
            why = f"The row has more cells than the header. Quote text with {header.separator!r}"
            yield BadRow(line, why)
        elif len(cells) < width:
            yield BadRow(line, "The row has fewer cells than the header")
        else:
            row_id = cells[id_at].strip() if isinstance(id_at, int) else number
            yield checked(line, row_id, cells[text_at])


def _records(lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str]] | BadRow]:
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
            yield BadRow(first, f"A quote is not closed, or not doubled inside the text{more}")


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), list[str]())


def _find_header(top: list[str], wanted: Columns) -> _Header:
    """The first line that names the text column and has only titles above it.

    Failing that, the first line of all, for the error to quote.
    """
    candidates: list[_Header] = []
    for separator in _NO_SEPARATOR + _SEPARATORS:
        widest, after_gap = 0, True
        for number, line in enumerate(top, 1):
            names = _split(line, separator)
            # Under a line just as wide, this is a row that happens to say "text".
            under_titles = _filled(names) > widest or (widest == 1 and after_gap)
            names_both = all(_has(names, each) for each in (wanted.text, wanted.id or "id"))
            if _filled(names) and (under_titles or names_both):
                spaced = line.count(f"{separator} ") == line.count(separator) > 0
                while not names[-1].strip():
                    names.pop()
                candidates.append(
                    _Header(line=number, separator=separator, spaced=spaced, names=names)
                )
            remark = _filled(names) == 1 and line.startswith(("#", "sep="))
            widest, after_gap = max(widest, _filled(names) - remark), not _filled(names)
    candidates.sort(key=lambda each: (each.line, -len(each.names)))
    named = [each for each in candidates if _has(each.names, wanted.text)]
    if not named:
        return (
            candidates[0]
            if candidates
            else _Header(line=0, separator=_NO_SEPARATOR, spaced=False, names=[])
        )
    first, wide = named[0], next((each for each in named if len(each.names) > 1), named[0])
    # The column's name alone is a title above a header, or the header above a row that says it.
    if wide is not first and not _has(wide.names, wanted.id or "id"):
        raise SetupError(
            f"Line {first.line} and line {wide.line} could each be the header. "
            f"Remove the title, or quote text with {wide.separator!r}"
        )
    return wide


def _has(names: list[str], column: str) -> bool:
    return any(same_name(name, column) for name in names)
