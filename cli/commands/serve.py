"""`up`, `broker`, `worker` and `gateway`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ..options import (
    GATEWAY_PORT,
    KAFKA_PORT,
    LOOPBACK,
    WORKER_PORT,
    Config,
    DataDir,
    Host,
    Port,
    Upstream,
    Workload,
)

commands = typer.Typer()


@commands.command()
def up(
    config: Config = None,
    upstream: Upstream = None,
    workload: Workload = None,
    host: Host = LOOPBACK,
    port: Port = GATEWAY_PORT,
    data_dir: DataDir = None,
) -> None:
    """Run a worker, a gateway and, unless Kafka is configured, a broker."""
    _serve(
        config,
        upstream=upstream,
        workload=workload,
        host=host,
        port=port,
        data_dir=data_dir,
        worker=True,
        gateway=True,
    )


@commands.command()
def worker(
    config: Config = None,
    upstream: Upstream = None,
    workload: Workload = None,
    host: Host = LOOPBACK,
    port: Port = WORKER_PORT,
    data_dir: DataDir = None,
) -> None:
    """Run a worker, which joins duplicates and calls the providers."""
    _serve(
        config,
        upstream=upstream,
        workload=workload,
        host=host,
        port=port,
        data_dir=data_dir,
        worker=True,
        gateway=False,
    )


@commands.command()
def gateway(
    config: Config = None,
    host: Host = LOOPBACK,
    port: Port = GATEWAY_PORT,
    data_dir: DataDir = None,
) -> None:
    """Run an HTTP gateway in front of the workers."""
    _serve(config, host=host, port=port, data_dir=data_dir, worker=False, gateway=True)


@commands.command()
def broker(
    port: Annotated[
        int, typer.Option(ge=0, le=65535, help="Kafka's. 0 takes a free one.")
    ] = KAFKA_PORT,
    data_dir: DataDir = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Let in every user of this machine. For tests.")
    ] = False,
    config: Config = None,
) -> None:
    """Run the embedded Apache Kafka broker: one node, on loopback."""
    import asyncio
    from contextlib import suppress

    from ...workflows.running.config import data_folder, load_settings
    from ...workflows.running.embedded import embedded_broker
    from .. import process

    with process.plain_errors():
        disk_mb = load_settings(config).kafka.disk_mb

    async def main() -> None:
        starting = embedded_broker(data_folder(data_dir), port, disk_mb=disk_mb, auth=not no_auth)
        with suppress(asyncio.CancelledError):
            async with starting as running:
                lines = [f"Kafka is ready at {running.broker.address}"]
                if not no_auth:
                    lines.append(_client_line(running.broker.client_file))
                typer.echo("\n".join(lines))
                await running.keeper

    process.run(main(), log_level="info")


def _client_line(file: Path) -> str:
    return f"  Login      {file} (for kcat -F, and other Kafka clients)"


def _serve(
    config: Path | None,
    *,
    upstream: str | None = None,
    workload: str | None = None,
    host: str,
    port: int,
    data_dir: Path | None,
    worker: bool,
    gateway: bool,
) -> None:
    import asyncio
    import gc
    import signal
    from contextlib import suppress

    from ...schemas.settings.models import Settings
    from ...transport.tasks import end, start_essential
    from ...workflows.running.config import (
        check_not_itself,
        data_folder,
        load_settings,
        text_of_file,
    )
    from ...workflows.running.parts import serving
    from ...workflows.running.reloading import Reloader
    from ...workflows.running.upstreams import UPSTREAM_KEY
    from .. import process

    def load() -> Settings:
        settings = load_settings(config, upstream, workload)
        check_not_itself(settings, host, port)
        return settings

    async def main() -> None:
        reloader = Reloader(load=load, read_text=lambda: text_of_file(config))
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.ask)
        settings, folder = reloader.settings, data_folder(data_dir)
        # `--port 0` is for running beside others, so it leaves them Kafka's usual port too.
        kafka_port = KAFKA_PORT if port else 0
        with suppress(asyncio.CancelledError):
            async with serving(
                settings, folder, host, port, worker=worker, gateway=gateway, kafka_port=kafka_port
            ) as parts:
                gc.freeze()
                lines = [f"Carpool is ready at {parts.url}"]
                if gateway:
                    lines += [f"  Base URL   {parts.url}/v1", f"  Dashboard  {parts.url}/"]
                lines.append(f"  Kafka      {parts.connection.address}")
                if parts.embedded:
                    lines.append(_client_line(parts.embedded.broker.client_file))
                no_key = f"no key; {UPSTREAM_KEY} would give it one" if upstream else "no key"
                for name, route in settings.routes.items() if worker else ():
                    secret = route.api_key(name)
                    key = f"key from {secret.source}" if secret else no_key
                    lines.append(f"  Route      {name}: {route.base_url} ({key})")
                typer.echo("\n".join(lines))
                reloading = start_essential(reloader.run(parts.reconfigure))
                try:
                    await parts.until(lambda: False, poll_s=0.5)
                finally:
                    await end(reloading)

    process.run(main(), log_level="info")
