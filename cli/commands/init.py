"""`init`: a first settings file."""

from __future__ import annotations

from typing import Annotated

import typer

from ..options import Config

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
    from ...workflows.admin.starter import write_starter
    from ...workflows.running.config import DEFAULT_FILE
    from ..process import plain_errors

    path = config or DEFAULT_FILE
    with plain_errors():
        write_starter(path, upstream=upstream)
    typer.echo(f"Wrote {path}. Check it with `carpool doctor`, then start with `carpool up`.")
