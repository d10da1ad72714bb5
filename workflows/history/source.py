"""Where history comes from: the topics, reached with no worker or provider, or a recording."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from ...client.history import Filter
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...transport.connection import Connection
from ..disk.folder import may_have_topics
from ..running.parts import kafka
from . import recording
from .archive import Archive
from .gather import gather


@asynccontextmanager
async def topics(settings: Settings, data_dir: Path) -> AsyncGenerator[Connection]:
    if not may_have_topics(settings.kafka, data_dir):
        raise SetupError(
            f"Carpool has not run with the data folder {data_dir}. Pass the --data-dir or --config "
            "that it ran with."
        )
    async with kafka(settings, data_dir) as parts:
        yield parts.connection


async def read_topics(
    archive: Archive, wanted: Filter, *, settings: Settings, data_dir: Path, prompts: bool
) -> None:
    """Fill the archive from Kafka. Raises SetupError if nothing matches."""
    if not (wanted.since or wanted.id or wanted.offsets or wanted.until < time.time()):
        # The audit outlives the answers, and its older part would be nothing but gaps.
        wanted = replace(wanted, since=time.time() - settings.retention_s)
    async with topics(settings, data_dir) as connection:
        await gather(archive, connection, wanted, prompts=prompts)
    _need_requests(archive)


def read_recording(archive: Archive, path: Path, wanted: Filter) -> None:
    """Fill the archive from a file. Raises SetupError if it is damaged, or nothing matches."""
    recording.load(archive, path, wanted)
    _need_requests(archive)


def _need_requests(archive: Archive) -> None:
    if next(archive.entries(), None) is None:
        raise SetupError(" ".join(["No requests match.", *archive.gaps]))
