"""`purge`: forget stored answers and vectors."""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Option

from ..options import Config, DataDir, Json

commands = typer.Typer()


@commands.command()
def purge(
    tenant: Annotated[str | None, Option(help="Only this tenant's.")] = None,
    model: Annotated[str | None, Option(help="Only this model's. An alias will do.")] = None,
    everything: Annotated[bool, Option("--all", help="Every tenant's and model's.")] = False,
    history: Annotated[
        bool,
        Option("--history", help="As --all, and delete finished prompts and answers from disk."),
    ] = False,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Forget stored answers and vectors, so that the next request calls the provider."""
    from ...schemas.events import wire
    from ...schemas.settings.environment import SetupError
    from ...workflows.admin import purging
    from ...workflows.running.config import data_folder, load_settings
    from ...workflows.text import sized
    from .. import process

    with process.plain_errors():
        if (everything or history) == bool(tenant or model) or "" in (tenant, model):
            raise SetupError(
                "Say what to purge: --tenant, --model or both, or else --all or --history."
            )
        settings = load_settings(config)
    folder = data_folder(data_dir)
    done = process.run(purging.purge(settings, folder, tenant=tenant, model=model, history=history))
    if as_json:
        return typer.echo(wire.encode(done))
    whose = f"the tenant {done.tenant}" if done.tenant else "every tenant"
    typer.echo(f"Purged the answers and vectors of {done.model or 'every model'} for {whose}.")
    if history:
        typer.echo(f"Deleted finished prompts and answers, which freed {sized(done.freed_bytes)}.")
    typer.echo("\n  - ".join(["What remains:", *done.remains]))
    typer.echo(f"Held: {done.held}")
