"""The ids that join vectors to their rows: checking them, and saying where they came from."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from uuid import UUID

import numpy as np

from ..text import counted
from .formats.blocks import Block
from .numbering import Numbering, digests_of

_LIKE_AN_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key)$)|[a-z]I[dD]$|^__index_level_")


class Ids:
    def __init__(self, *, several_files: bool, notice: Callable[[str], None]) -> None:
        self._several_files, self._notice = several_files, notice
        self._numbering = Numbering()
        self._said_numbered = False
        self._repeats, self._first_repeat = 0, ""

    def check(self, block: Block) -> None:
        """Afterwards each id is text or a whole number, or else its row is bad."""
        if block.id_column is None:
            return self._number(block)
        if not set(map(type, block.ids)) <= {int, str} or "" in block.ids:
            for place, given in enumerate(block.ids):
                block.ids[place], why = _as_id(given)
                if why:
                    block.bad.setdefault(place, why)
        places = [place for place in range(len(block.ids)) if place not in block.bad]
        _, is_first = self._numbering.number(digests_of(str(block.ids[n]) for n in places))
        if len(repeats := np.flatnonzero(~is_first)) and not self._repeats:
            place = places[int(repeats[0])]
            shown = repr(block.ids[place])[:60]
            self._first_repeat = f"{shown}, at line {block.lines[place]} of {block.file}"
        self._repeats += len(repeats)

    def _number(self, block: Block) -> None:
        if self._several_files:
            block.ids = [f"{block.file}:{number}" for number in block.ids]
        if self._said_numbered or len(block.names) < 2:
            return
        self._said_numbered = True
        likely = next(filter(_LIKE_AN_ID.search, block.names), None)
        advice = f"To use {likely!r}, name it" if likely else "Another column can be named"
        self._notice(
            f"{block.file} has no column 'id', so the ids are row numbers, from 1. "
            f"{advice} with --id-column."
        )

    def finish(self) -> None:
        if self._repeats:
            self._notice(
                f"The ids are not unique: an earlier row has the same id as "
                f"{counted(self._repeats, 'row')}. The first is {self._first_repeat}."
            )


def _as_id(given: object) -> tuple[str | int | None, str | None]:
    """The id, or else what is wrong with it."""
    if isinstance(given, float) and given.is_integer() and abs(given) < 2**53:
        return int(given), None  # pandas does this to a column of numbers with a gap in it.
    if isinstance(given, UUID | Decimal | date):
        return str(given), None
    if given is None or given == "" or given != given:
        return None, "The id is missing"
    if isinstance(given, bytes):  # Some writers do not mark their strings as such.
        return given.decode(errors="backslashreplace"), None
    if isinstance(given, bool) or not isinstance(given, str | int):
        return None, "The id must be text or a whole number"
    return given, None
