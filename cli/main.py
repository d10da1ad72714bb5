"""The `carpool` command. Each command imports what it needs when it runs, so `--help` is quick."""

from __future__ import annotations

from typing import Annotated

import typer

from .commands import (
    ask,
    audit,
    batch,
    cancel,
    demo,
    dlq,
    doctor,
    embed,
    explain,
    init,
    migrate,
    prompting,
    purge,
    replay,
    serve,
)

app = typer.Typer(
    help="Equivalent AI requests share one provider call, across replicas and through crashes."
    "\n\nNew here? Try `carpool demo`, then `carpool up`.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

# In the order of `--help`.
_STARTING = demo, init, doctor, serve
_OPERATING = explain, audit, replay, dlq, cancel, purge, migrate
for module in (*_STARTING, ask, embed, prompting, batch, *_OPERATING):
    app.add_typer(module.commands)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"carpool {version('carpool')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="carpool")
