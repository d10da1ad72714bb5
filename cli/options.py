"""Flags that several commands share. Like every module that `main` imports, it must load fast."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from ..workflows.running import addresses

LOOPBACK = addresses.LOOPBACK
GATEWAY_PORT = addresses.GATEWAY_PORT
WORKER_PORT = addresses.WORKER_PORT
KAFKA_PORT = addresses.KAFKA_PORT

Config = Annotated[
    Path | None,
    Option("--config", envvar="CARPOOL_CONFIG", help="Settings file. Default: carpool.toml"),
]
DataDir = Annotated[
    Path | None,
    Option(
        envvar="CARPOOL_DATA_DIR",
        help="For the embedded broker and the workers' indexes. Default: one for your user.",
    ),
]
Host = Annotated[str, Option(envvar="CARPOOL_HOST", help="The address to listen on.")]
Port = Annotated[
    int,
    Option(
        envvar="CARPOOL_PORT", ge=0, le=65535, help="The port to listen on. 0 takes a free one."
    ),
]
Upstream = Annotated[
    str | None,
    Option(help="A provider's base URL, in place of the routes. Its key: CARPOOL_UPSTREAM_KEY."),
]
Workload = Annotated[str | None, Option(help="Sharing rules: extraction, rag, ci, or your own.")]
Tenant = Annotated[
    str | None, Option(help="Whose requests these are. Needed when there are several.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, for programs.")]
