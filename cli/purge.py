"""`purge`: forget stored answers and vectors."""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Option

from .options import Config, DataDir, Json

commands = typer.Typer()

_PATIENCE_S = 30


@commands.command()
def purge(
    tenant: Annotated[str | None, Option(help="Only this tenant's.")] = None,
    model: Annotated[str | None, Option(help="Only this model's. An alias will do.")] = None,
    everything: Annotated[bool, Option("--all", help="Every tenant's and model's.")] = False,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Forget stored answers and vectors, so that the next request calls the provider."""
    import asyncio
    import time
    from contextlib import AsyncExitStack

    from ..schemas.events import wire
    from ..schemas.planning.planner import planner_for
    from ..schemas.settings.environment import SetupError
    from ..schemas.stored.control import Purge
    from ..transport.control import Control, publish
    from ..transport.outbox import Outbox
    from ..workflows.running.config import data_folder, load_settings
    from ..workflows.running.parts import kafka
    from . import process

    async def main() -> Purge:
        if everything == bool(tenant or model) or "" in (tenant, model):
            raise SetupError("Say what to purge: --tenant, --model or both, or else --all.")
        async with AsyncExitStack() as stack:
            parts = kafka(load_settings(config), data_folder(data_dir))
            connection = (await stack.enter_async_context(parts)).connection
            control, outbox = Control(connection), Outbox(connection)
            for part in (control, outbox):
                stack.push_async_callback(part.close)
                await part.start()
            if not control.cluster.policy:
                raise SetupError("No worker has run on these topics, so nothing is stored.")
            policy = planner_for(control.cluster.policy).policy
            if tenant and tenant not in policy.tenants:
                raise SetupError(
                    f"Unknown tenant {tenant!r}. There are: {', '.join(policy.tenants)}"
                )
            pinned = model and policy.aliases.get(model, model)
            message = Purge(at=time.time(), tenant=tenant, model=pinned)
            publish(outbox, connection, message)
            try:
                await asyncio.wait_for(outbox.flush(), _PATIENCE_S)
            except TimeoutError:
                raise SetupError("Kafka did not take the purge. Try again.") from None
            return message

    done = process.run(main())
    if as_json:
        return typer.echo(wire.encode({"tenant": done.tenant, "model": done.model, "at": done.at}))
    whose = f"the tenant {done.tenant}" if done.tenant else "every tenant"
    typer.echo(f"Purged the answers and vectors of {done.model or 'every model'} for {whose}.")
