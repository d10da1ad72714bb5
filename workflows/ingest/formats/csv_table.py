"""CSV as spreadsheets save it: any usual separator, a title above the header, empty rows."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import NamedTuple

from ....schemas.events.public import MAX_BODY_BYTES
from ....schemas.settings.environment import SetupError
from .blocks import Block, Columns, Row, has, in_blocks
from .files import File
from .lines import invalid_bytes

_SEPARATORS = ",;\t|"
# With one column, a comma is part of the text.
_NO_SEPARATOR = "\x1f"
HEADER_WITHIN = 20


class _Header(NamedTuple):
    line: int
    separator: str
    spaced: bool  # A space follows each separator.
    names: list[str]


def table_blocks(file: File, lines: Iterator[str], wanted: Columns) -> Iterator[Block]:
    top = list(islice(lines, HEADER_WITHIN))
    header = _find_header(file, top, wanted)
    if not header.names:
        return
    # pandas writes its index under no name.
    names = [name.strip() or f"column {n}" for n, name in enumerate(header.names, 1)]
    chosen = wanted.among(names, file)
    if why := invalid_bytes(file, "".join(chosen.keep)):
        raise SetupError(f"{file}: line {header.line}: {why}")
    for rows in in_blocks(_rows(file, chain(top[header.line :], lines), header)):
        columns = dict(
            zip(names, map(list, zip(*(r.value for r in rows), strict=False)), strict=False)
        )
        block = chosen.block_of_rows(file, rows, columns.__getitem__, {})
        if chosen.id:
            block.ids = [each and each.strip() for each in block.ids]
        yield block


def is_table(file: File, top: list[str], wanted: Columns) -> bool:
    """Whether a file that might hold lines of text is a table. Raises SetupError if it could be
    either."""
    filled = [line for line in top if line.strip()]
    if wanted.id or wanted.needed != ("text",):
        return True
    if not any("\t" in line or has(_split(line, each), "id") for line in filled for each in ",;|"):
        doubtful = has(filled[:1], "text")
    else:
        header = _find_header(file, top, wanted)
        named, tabbed = has(header.names, "text"), header.separator == "\t"
        if named and (has(header.names, "id") or (tabbed and top[header.line - 1] == filled[0])):
            return True
        same_tabs = len({line.strip().count("\t") for line in filled}) == 1 < len(filled)
        doubtful = tabbed and (named or (same_tabs and "\t" in filled[0].strip()))
    if doubtful:
        raise SetupError(
            f"{file} could be a table with a header, or a text on each line. Say which with "
            "--format csv (and --text-column) or --format lines."
        )
    return False


def _rows(file: File, lines: Iterable[str], header: _Header) -> Iterator[Row]:
    names, width, numbers = header.names, len(header.names), count(1)
    for line, cells, why in _records(lines, header):
        text = "".join(cells)
        if not why:
            # In a lone column, the column's name is a text, and `""` is an empty one.
            lone_cell = width == 1 and cells in (names, [""])
            if (cells[:width] == names or not text.strip()) and not lone_cell:
                continue
            if len(cells) > width and _filled(cells[width:]):
                why = (
                    f"The row has more cells than the header. Quote text with {header.separator!r}"
                )
            elif len(cells) < width:
                why = "The row has fewer cells than the header"
        value = [None] * width if why else cells
        yield Row(line, next(numbers), len(text), value, why or invalid_bytes(file, text))


def _records(lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str], str | None]]:
    """Each record's first line, its cells, and why it cannot be read."""
    reader = csv.reader(
        (f"{line}\n" for line in lines),
        delimiter=header.separator,
        skipinitialspace=header.spaced,
        strict=True,
    )
    while True:
        first = header.line + reader.line_num + 1
        try:
            yield first, next(reader), None
        except StopIteration:
            return
        except csv.Error:
            last = header.line + reader.line_num
            more = f", which spoils all up to line {last}" if last > first else ""
            yield first, [], f"A quote is not closed, or not doubled inside the text{more}"


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _split(line: str, separator: str) -> list[str]:
    csv.field_size_limit(MAX_BODY_BYTES)
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), list[str]())


def _find_header(file: File, top: list[str], wanted: Columns) -> _Header:
    """The first line that names the needed columns and has only titles above it.

    Failing that, the nearest miss, for the error to quote.
    """

    def lacking(names: list[str]) -> int:
        return sum(not has(names, each) for each in wanted.needed)

    def is_certain(names: list[str]) -> bool:
        return not lacking(names) and (len(wanted.needed) > 1 or has(names, wanted.id or "id"))

    candidates: list[_Header] = []
    for separator in _NO_SEPARATOR + _SEPARATORS:
        widest, after_gap = 0, True
        for number, line in enumerate(top, 1):
            names = _split(line, separator)
            remark = _filled(names) == 1 and line.startswith(("#", "sep="))
            # Under a line just as wide, this is a row that happens to say "text".
            under_titles = _filled(names) > widest or (widest == 1 and after_gap)
            if _filled(names) and not remark and (under_titles or is_certain(names)):
                spaced = line.count(f"{separator} ") == line.count(separator) > 0
                while not names[-1].strip():
                    names.pop()
                candidates.append(
                    _Header(line=number, separator=separator, spaced=spaced, names=names)
                )
            widest, after_gap = max(widest, _filled(names) - remark), not _filled(names)
    if not candidates:
        return _Header(line=0, separator=_NO_SEPARATOR, spaced=False, names=[])
    candidates.sort(key=lambda each: (each.line, -len(each.names)))
    named = [each for each in candidates if not lacking(each.names)]
    if not named:
        return min(candidates, key=lambda each: lacking(each.names))
    first, wide = named[0], next((each for each in named if len(each.names) > 1), named[0])
    # The column's name alone is a title above a header, or the header above a row that says it.
    if wide is not first and not is_certain(wide.names):
        raise SetupError(
            f"{file}: Line {first.line} and line {wide.line} could each be the header. "
            f"Remove the title, or quote text with {wide.separator!r}"
        )
    return wide
