"""`migrate`: move a deployment to another cluster, or to more partitions."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..options import Config, DataDir, Json

commands = typer.Typer()

_NAMES = {
    "accounts": "Totals of spend and calls",
    "answers": "Answers, jobs and keys",
    "vectors": "Vectors",
    "marks": "Delivery marks",
    "owners": "Owners of ids",
    "unfinished": "Unfinished requests",
    "pipelines": "Pipelines' positions",
    "letters": "Dead letters",
    "audit": "Audit records",
}


@commands.command()
def migrate(
    to: Annotated[Path | None, Option(metavar="SETTINGS", help="The new settings file.")] = None,
    to_data_dir: Annotated[
        Path | None, Option(help="If those use an embedded broker in another folder.")
    ] = None,
    abandon: Annotated[
        bool, Option("--abandon", help="Give up an unfinished move, and open the old topics again.")
    ] = False,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Carry a stopped Carpool to another cluster, or to more partitions."""
    from ...schemas.events import wire
    from ...schemas.settings.environment import SetupError
    from ...workflows.moving import move
    from ...workflows.running.config import data_folder, load_settings
    from .. import process

    with process.plain_errors():
        if abandon == bool(to):
            raise SetupError("Give --to and the new settings file, or else --abandon.")
        settings, target = load_settings(config), to and load_settings(to)
    folder = data_folder(data_dir)
    if target is None:
        process.run(move.abandon(settings, folder))
        return typer.echo("The old topics are open again. Delete the new ones, which stay closed.")
    moved = process.run(move.migrate(settings, folder, target, to_data_dir or folder))
    if as_json:
        return typer.echo(wire.encode(vars(moved) | {"carried": dict(moved.carried)}))
    typer.echo(f"{'Already moved' if moved.was_done else 'Moved'} to {moved.to}.")
    for kind, name in _NAMES.items():
        if moved.carried[kind] or not moved.was_done:
            typer.echo(f"  {name:<26} {moved.carried[kind]:>12,}")
    typer.echo("\n".join([*moved.notes, f"The old topics are closed. Start Carpool with {to}."]))
