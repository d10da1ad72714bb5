"""JSON objects as rows: one on each line, or in an array, or indented one after another."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count
from typing import Any

import msgspec

from ....schemas.events.public import MAX_BODY_BYTES
from ....schemas.settings.environment import SetupError
from .blocks import Block, Columns, Row, find, has, in_blocks, plain_name
from .files import File
from .lines import invalid_bytes, lines_in

_NOT_ONE_A_LINE = re.compile(r"\s*(\[\s*[{\]]|[\[{][ \t]*\n)")
_TEXT_ABOVE_AN_ARRAY = re.compile(r"([^{\n]*\n){1,20}\[[ \t]*\n")
_BETWEEN_OBJECTS = re.compile(r"[\s\ufeff,\[\]]*")
_decode_quickly = msgspec.json.Decoder().decode


def _decode(text: str) -> object:
    try:
        return _decode_quickly(text)
    except ValueError:  # Python and pandas write NaN for a gap, which only this parser takes.
        return json.loads(text)


def read_objects(
    file: File, pieces: Iterator[str], decode: Callable[[str], object] = _decode
) -> Iterator[Row]:
    """A row's value is a dict, which is empty if the row is bad."""
    head = next(pieces, "")
    pieces = chain([head], pieces)
    if _NOT_ONE_A_LINE.match(head):
        texts = enumerate(_split_objects(file, pieces), 1)
    elif _TEXT_ABOVE_AN_ARRAY.match(head):
        raise SetupError(f"{file} has text above its array, which JSON does not allow. Remove it.")
    else:
        texts = enumerate(lines_in(file, pieces), 1)
    numbers = count(1)
    for line, text in texts:
        if not text or text.isspace():
            continue
        value, why = None, invalid_bytes(file, text)
        try:
            value = None if why else decode(text)
        except (ValueError, RecursionError) as error:
            why = f"Not a JSON object: {getattr(error, 'msg', error)}"
        if type(value) is not dict:
            value, why = dict[str, Any](), why or "Not a JSON object"
        yield Row(line, next(numbers), len(text), value, why)


def _split_objects(file: File, pieces: Iterator[str]) -> Iterator[str]:
    """The text of each object. Without lines, nothing after broken JSON can be trusted."""
    find_end = json.JSONDecoder().raw_decode
    text, start, lines_before, open_arrays = "", 0, 0, 0
    for piece in chain(pieces, [None]):
        lines_before += text.count("\n", 0, start)
        text, start = text[start:] + (piece or ""), 0
        while between := _BETWEEN_OBJECTS.match(text, start):
            open_arrays += between[0].count("[") - between[0].count("]")
            if (start := between.end()) == len(text):
                break
            try:
                end = find_end(text, start)[1]
            except (ValueError, RecursionError) as error:
                if piece and len(text) - start <= MAX_BODY_BYTES:
                    break  # The rest of it may be in the next piece.
                line = lines_before + text.count("\n", 0, getattr(error, "pos", start)) + 1
                why = getattr(error, "msg", error)
                raise SetupError(f"{file}: line {line} is not valid JSON: {why}") from None
            yield text[start:end]
            start = end
    if open_arrays:
        raise SetupError(f"{file} ends before its array is closed")


def object_blocks(file: object, rows: Iterable[Row], wanted: Columns) -> Iterator[Block]:
    """There is no header, so the first block stands in for one."""
    names: dict[str, str] = {}  # By their plain names.
    numbered = None
    for block in in_blocks(rows):
        objects: list[dict[str, Any]] = [row.value for row in block]
        spellings = list(dict.fromkeys(chain.from_iterable(objects)))
        for name in spellings:
            names.setdefault(plain_name(name), name)
        header = list(names.values()) or [*wanted.needed, *filter(None, [wanted.id])]
        # A field that is only kept may first come in a later block.
        keep = wanted.keep and tuple(name for name in wanted.keep if has(header, name))
        chosen = wanted._replace(keep=keep).among(header, file)
        if wanted.keep is None:
            chosen = chosen._replace(keep=_each_once(objects, spellings))
        if numbered is None and names:
            numbered = chosen.id is None
        bad: dict[int, str] = {}
        column = _Fields(objects, spellings, bad).column
        if numbered and chosen.id:
            why = "It has an id, but the first rows have none"
            bad |= {n: why for n, each in enumerate(column(chosen.id)) if each is not None}
            chosen = chosen._replace(id=None)
        yield chosen.block_of_rows(file, block, column, bad)
    if names:
        wanted.among(names.values(), file)


def _each_once(objects: list[dict[str, Any]], spellings: list[str]) -> list[str]:
    """Two spellings are one field, unless some row has both."""
    first: dict[str, str] = {}
    return [
        name
        for name in spellings
        if (twin := first.setdefault(plain_name(name), name)) == name
        or any(name in each and twin in each for each in objects)
    ]


class _Fields:
    """Takes columns from objects, which need not all spell a name in the same way."""

    def __init__(
        self, objects: list[dict[str, Any]], spellings: list[str], bad: dict[int, str]
    ) -> None:
        self._objects, self._bad = objects, bad
        self._spellings: dict[str, list[str]] = {}
        for name in spellings:
            self._spellings.setdefault(plain_name(name), []).append(name)

    def column(self, name: str) -> list[Any]:
        if self._spellings.get(plain_name(name), [name]) == [name]:
            return [each.get(name) for each in self._objects]
        return [self._field(place, name) for place in range(len(self._objects))]

    def _field(self, place: int, name: str) -> object:
        fields = self._objects[place]
        try:
            found = find(name, fields)
        except ValueError as error:
            self._bad[place] = str(error)
            return None
        return None if found is None else fields[found]
