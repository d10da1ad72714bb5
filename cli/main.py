"""The `carpool` command. Each command imports what it needs when it runs, so `--help` is quick."""

from __future__ import annotations

import typer

from . import serve

app = typer.Typer(
    help="Equivalent AI requests share one provider call, across replicas and through crashes.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

for command in (serve.up, serve.broker, serve.worker, serve.gateway):
    app.command()(command)


def main() -> None:
    app(prog_name="carpool")
