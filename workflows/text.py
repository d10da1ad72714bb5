"""Wording that messages share."""

from __future__ import annotations

import re
from datetime import UTC, datetime

_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.,]*\Z)")


def printable(text: str) -> str:
    """One line in which control characters are spelled out, so that none steers the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def utc_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}"


def sized(size: float) -> str:
    """Bytes, in the units of the settings: a megabyte is 2**20 of them."""
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GB"
    return f"{size / 2**20:,.0f} MB" if size >= 2**20 else f"{size / 2**10:.0f} KB"


def as_cell(text: str) -> str:
    """For a CSV file. A spreadsheet would run text that looks like a formula."""
    return f"'{text}" if _FORMULA.match(text) else text
