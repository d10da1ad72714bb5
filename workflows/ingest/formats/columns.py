"""Which column holds the text and which the id, and whether their values will do."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ....schemas.settings.environment import SetupError
from .lines import BadRow

# JSON can spell one, as `\ud800`, but it cannot be sent on.
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class Text(NamedTuple):
    line: int
    id: str | int
    text: str


class Columns(NamedTuple):
    text: str
    id: str | None = None

    def among(self, names: Collection[str], where: object) -> Columns:
        """The same columns as the file spells them. The id is None if rows are to be numbered."""
        try:
            text, row_id = find(self.text, names), find(self.id or "id", names)
        except ValueError as error:
            raise SetupError(f"{where}: {error}") from None
        if text is None or (self.id and row_id is None):
            wanted, flag = (self.id, "id") if text else (self.text, "text")
            listed = ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"
            raise SetupError(
                f"{where} has no column {wanted!r}. Name one with --{flag}-column. It has: {listed}"
            )
        return Columns(text=text, id=row_id)


def same_name(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def find(wanted: str, names: Iterable[str]) -> str | None:
    alike = [name for name in names if same_name(name, wanted)]
    found = [name for name in alike if name == wanted] or alike
    if len(found) > 1:
        raise ValueError(f"More than one column is named {wanted!r}")
    return found[0] if found else None


def checked(line: int, row_id: object, text: object) -> Text | BadRow:
    if isinstance(row_id, float) and row_id.is_integer() and abs(row_id) < 2**53:
        row_id = int(row_id)  # pandas does this to a column of numbers with a gap in it.
    if row_id is None or row_id == "":
        return BadRow(line, "The id is missing")
    if isinstance(row_id, bool) or not isinstance(row_id, str | int):
        return BadRow(line, "The id must be text or a whole number")
    if _HALF_CHARACTER.search(str(row_id)):
        return BadRow(line, "The id holds half a character")
    if text is None or (isinstance(text, str) and not text.strip()):
        return BadRow(line, "The text is empty or missing", id=row_id)
    if not isinstance(text, str):
        return BadRow(line, "The text is not a string", id=row_id)
    if not text.isascii() and _HALF_CHARACTER.search(text):
        return BadRow(line, "The text holds half a character", id=row_id)
    return Text(line=line, id=row_id, text=text)
