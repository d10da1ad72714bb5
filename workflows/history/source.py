"""Reaching the topics, with no worker and no provider."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from pathlib import Path

from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...transport.connection import Connection
from ..running.parts import kafka


@asynccontextmanager
async def topics(settings: Settings, data_dir: Path) -> AsyncGenerator[Connection]:
    # A new broker would take a while to start, and have nothing to tell.
    if not settings.kafka.bootstrap_servers and not (data_dir / "kafka").is_dir():
        raise SetupError(
            f"Carpool has not run with the data folder {data_dir}. Pass the --data-dir or --config "
            "that it ran with."
        )
    async with kafka(settings, data_dir) as parts:
        yield parts.connection
