"""Finding the setting that was probably meant."""

from __future__ import annotations

import os
from collections.abc import Iterator
from difflib import get_close_matches
from typing import get_args, get_origin

from pydantic import BaseModel, ValidationError

from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings


def hint(error: ValidationError) -> str:
    """For the first unknown name: the setting that was probably meant."""
    unknown = [each["loc"] for each in error.errors() if each["type"] == "extra_forbidden"]
    if not unknown:
        return ""
    *path, name = map(str, unknown[0])
    places = dict(tables())
    own = next((model for table, model in places.items() if _is_at(table, path)), Settings)
    if close := get_close_matches(name.lower(), own.model_fields, n=1, cutoff=0.7):
        if close[0] == "api_key_env":
            return " Put the key in a variable, and name that variable in api_key_env."
        return f" Did you mean {close[0]}?"
    if homes := [table for table, model in places.items() if name in model.model_fields]:
        return f" {name} belongs " + (f"in [{homes[0]}]." if homes[0] else "above every table.")
    return ""


def tables(
    model: type[BaseModel] = Settings, name: str = ""
) -> Iterator[tuple[str, type[BaseModel]]]:
    """Each table of the settings file, such as `routes.<name>`, and its model."""
    yield name, model
    for key, field in model.model_fields.items():
        named = ".<name>" if get_origin(field.annotation) is dict else ""
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from tables(kind, f"{name}.{key}{named}".lstrip("."))


def _is_at(table: str, path: list[str]) -> bool:
    steps = table.split(".")
    return len(steps) == len(path) and all(
        step in ("<name>", given) for step, given in zip(steps, path, strict=True)
    )


def check_variables() -> None:
    """Other CARPOOL_* variables may hold keys, so only a likely slip is refused."""
    meant = {
        spelling: f"CARPOOL_{table}__{field}".upper()
        for table, model in tables()
        if table.isidentifier()
        for field in model.model_fields
        for spelling in (field, f"{table}_{field}")
    }
    for variable in os.environ:
        name, nested, _ = variable.lower().removeprefix("carpool_").partition("__")
        if not variable.upper().startswith("CARPOOL_") or name in Settings.model_fields:
            continue
        if name in meant:
            raise SetupError(f"{variable} is not a setting. Did you mean {meant[name]}?")
        if nested or get_close_matches(name, Settings.model_fields, cutoff=0.85):
            raise SetupError(f"{variable} is not a setting")
