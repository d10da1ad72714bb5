"""`init`: a first settings file."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from .options import Config

commands = typer.Typer()


@commands.command()
def init(
    config: Config = None,
    upstream: Annotated[
        str | None,
        typer.Option(help="A provider's base URL. Default: the provider whose key is set."),
    ] = None,
) -> None:
    """Write a commented settings file. Never overwrites one."""
    from ..schemas.settings.environment import SetupError
    from ..workflows.running.config import DEFAULT_FILE
    from .process import plain_errors

    path = config or DEFAULT_FILE
    with plain_errors():
        text = _starter(upstream)
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            why = f"{path} already exists, and is unchanged. Name another with --config."
            raise SetupError(why) from None
        except OSError as error:
            raise SetupError(f"Cannot write {path}: {error.strerror}") from None
    typer.echo(f"Wrote {path}. Check it with `carpool doctor`, then start with `carpool up`.")


def _starter(upstream: str | None) -> str:
    import json
    from string import Template

    from ..workflows.running.config import OPENAI_ROUTE, routes_from_keys, upstream_route, validated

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
