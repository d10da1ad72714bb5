"""`cancel`: end work that has not started."""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Option

from ..options import Config, DataDir, Json

commands = typer.Typer()


@commands.command()
def cancel(
    tenant: Annotated[str | None, Option(help="Only this tenant's.")] = None,
    key: Annotated[str | None, Option(help="Only what came by the key with this name.")] = None,
    caller: Annotated[
        str | None, Option(help="Only this Kafka caller's, or webhook:NAME's.")
    ] = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """End the queued requests and jobs of a tenant, a key or a caller."""
    from ...schemas.events import wire
    from ...workflows.admin import cancelling
    from ...workflows.running.config import data_folder, load_settings
    from .. import process

    with process.plain_errors():
        settings = load_settings(config)
    folder = data_folder(data_dir)
    done = process.run(cancelling.cancel(settings, folder, tenant=tenant, key=key, caller=caller))
    if as_json:
        return typer.echo(wire.encode(done))
    named = {"tenant": done.tenant, "key": done.key, "caller": done.caller}
    whose = " and ".join(f"the {kind} {name}" for kind, name in named.items() if name)
    typer.echo(f"Cancelled the queued work of {whose}. What is sent from now on is served.")
