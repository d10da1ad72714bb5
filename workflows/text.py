"""Users' text on a terminal."""

from __future__ import annotations


def printable(text: str) -> str:
    """One line in which control characters are spelled out, so that none steers the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
