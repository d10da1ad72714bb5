"""A first settings file, with comments."""

from __future__ import annotations

import json
from pathlib import Path
from string import Template

from ...schemas.settings.environment import SetupError
from ..running.config import validated
from ..running.upstreams import OPENAI_ROUTE, routes_from_keys, upstream_route


def write_starter(path: Path, *, upstream: str | None = None) -> None:
    """Write settings for `upstream`, or else for the providers whose keys are set.

    Raises SetupError, and changes nothing, if the file exists.
    """
    text = _starter(upstream)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        why = f"{path} already exists, and is unchanged. Name another with --config."
        raise SetupError(why) from None
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}") from None


def _starter(upstream: str | None) -> str:
    routes = upstream_route(upstream) if upstream else routes_from_keys() or OPENAI_ROUTE
    validated({"routes": routes})
    tables: list[str] = []
    for name, route in routes.items():
        given = {
            key: json.dumps(value, ensure_ascii=False) for key, value in route.items() if value
        }
        lines = [f"[routes.{name}]", *(f"{key} = {value}" for key, value in given.items())]
        if "api_key_env" not in given:
            lines.append('# api_key_env = "PROVIDER_API_KEY"')
        tables.append("\n".join(lines))
    template = Template(Path(__file__).with_name("starter.txt").read_text(encoding="utf-8"))
    return template.substitute(routes="\n\n".join(tables))
