"""Secrets, which come only from the environment."""

from __future__ import annotations

import os


class SetupError(Exception):
    """Carpool cannot start as it is set up. The message says what to change."""


def secret(variable: str, setting: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not value:
        raise SetupError(f"{setting} names the variable {variable}, which is not set")
    if not value.isprintable():
        raise SetupError(f"The variable {variable} holds a line break or another hidden character")
    return value
