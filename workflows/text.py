"""Wording that messages share."""

from __future__ import annotations

from datetime import UTC, datetime


def printable(text: str) -> str:
    """One line in which control characters are spelled out, so that none steers the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def utc_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}"
