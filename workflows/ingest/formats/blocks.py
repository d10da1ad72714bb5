"""Rows in columns: which columns are wanted, and what a block of them holds."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from ....schemas.settings.environment import SetupError
from .arrow import Column, arrow, values_of

# A block is handled in one go, and its vectors are one row group of a Parquet file.
BLOCK_ROWS = 2048
_BLOCK_CHARS = 4 * 2**20
_encode = msgspec.json.Encoder(enc_hook=str).encode


@dataclass(slots=True, kw_only=True)
class Block:
    """Rows that follow each other in one file. A bad row keeps its place in every column."""

    file: str
    lines: list[int]  # Where each row begins. A file that has no lines counts rows.
    ids: list[Any]
    needed: list[list[Any]]  # A column for each of `Columns.needed`.
    kept: dict[str, Column] = field(default_factory=dict[str, Column])
    bad: dict[int, str] = field(default_factory=dict[int, str])  # Why, by a row's place here.
    id_column: str | None = None  # None if `ids` are the rows' numbers.
    names: list[str] = field(default_factory=list[str])  # Of all the file's columns.


class Row(NamedTuple):
    line: int
    number: int
    size: int
    value: Any  # Its cells or fields.
    why_bad: str | None = None


def in_blocks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    block: list[Row] = []
    size = 0
    for row in rows:
        block.append(row)
        size += row.size
        if len(block) == BLOCK_ROWS or size > _BLOCK_CHARS:
            yield block
            block, size = [], 0
    if block:
        yield block


class Columns(NamedTuple):
    """The columns that a job wants, as its user spelt them."""

    needed: tuple[str, ...]
    id: str | None = None  # None: `id` if there is one.
    keep: tuple[str, ...] | None = ()  # None: all of them.
    advice: str = "Name one with --text-column."  # For a needed column that is missing.

    def among(self, names: Collection[str], where: object) -> Chosen:
        """The same columns as a file spells them. Raises SetupError if it lacks one."""

        def one(wanted: str, advice: str) -> str:
            if (found := find(wanted, names)) is None:
                listed = ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"
                raise SetupError(f"{where} has no column {wanted!r}. {advice} It has: {listed}")
            return found

        try:
            return Chosen(
                names=list(names),
                needed=[one(name, self.advice) for name in self.needed],
                id=one(self.id, "Name one with --id-column.") if self.id else find("id", names),
                keep=[one(n, "Check --keep.") for n in (names if self.keep is None else self.keep)],
            )
        except ValueError as error:
            raise SetupError(f"{where}: {error}") from None


class Chosen(NamedTuple):
    names: list[str]
    needed: list[str]
    id: str | None
    keep: list[str]

    def block(
        self,
        file: object,
        column: Callable[[str], Column],
        *,
        lines: list[int],
        numbers: list[int],
        bad: dict[int, str],
    ) -> Block:
        def sound(name: str) -> Column:
            return _without_spoilt_values(name, column(name), bad)

        return Block(
            file=str(file),
            lines=lines,
            ids=numbers if self.id is None else values_of(sound(self.id)),
            needed=[values_of(sound(name)) for name in self.needed],
            kept={name: sound(name) for name in self.keep},
            bad=bad,
            id_column=self.id,
            names=self.names,
        )

    def block_of_rows(
        self, file: object, rows: list[Row], column: Callable[[str], Column], bad: dict[int, str]
    ) -> Block:
        bad |= {place: row.why_bad for place, row in enumerate(rows) if row.why_bad}
        lines, numbers = [row.line for row in rows], [row.number for row in rows]
        return self.block(file, column, lines=lines, numbers=numbers, bad=bad)


def _without_spoilt_values(name: str, column: Column, bad: dict[int, str]) -> Column:
    """JSON can spell half a character, as `\\ud800`, but that cannot be sent on or written."""
    if isinstance(column, arrow.Array) or not _flaw(column):
        return column
    values = list(values_of(column))
    for place, value in enumerate(values):
        if flaw := _flaw([value]):
            bad.setdefault(place, f"The column {name!r} {flaw}")
            values[place] = None
    return values


def _flaw(values: Column) -> str | None:
    try:
        _encode(values)
    except UnicodeEncodeError:
        return "holds half a character"
    except RecursionError:
        return "is nested too deeply"
    return None


def plain_name(name: str) -> str:
    """`First Name` is `first_name`, which is how a template must spell it."""
    return re.sub(r"\W+", " ", name).strip().replace(" ", "_").casefold()


def has(names: Iterable[str], wanted: str) -> bool:
    return plain_name(wanted) in map(plain_name, names)


def find(wanted: str, names: Collection[str]) -> str | None:
    """Raises ValueError if two names fit equally well."""
    found = [name for name in names if name == wanted]
    if not found and (plain := plain_name(wanted)):
        found = [name for name in names if plain_name(name) == plain]
    if len(found) > 1:
        raise ValueError(f"More than one column is named {wanted!r}")
    return found[0] if found else None
