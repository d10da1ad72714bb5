"""The embedded broker as a part of a command, and the data folder that it lives in."""

from __future__ import annotations

import asyncio
import stat
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import structlog

from ...schemas.settings.environment import SetupError
from ...transport.broker import Broker, BrokerError, DiskFull
from ...transport.disk import full_disk
from ...transport.tasks import end
from ..disk.budget import keep_within
from ..disk.folder import broker_folder

log = structlog.get_logger()


class Embedded(NamedTuple):
    broker: Broker
    keeper: asyncio.Task[None]  # Raises once the broker has stopped for good.


def make_private(data_dir: Path) -> None:
    """Make the data folder if need be, and close it to other users: it holds every prompt."""
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A folder such as /tmp, or a volume that root owns, is not ours to close.
        if data_dir.stat().st_mode & stat.S_ISVTX or not _close(data_dir):
            for name in ("index", "faust"):  # The broker closes its own.
                (data_dir / name).mkdir(mode=0o700, exist_ok=True)
                if not _close(data_dir / name):
                    log.warning("other users may read this folder", folder=str(data_dir / name))
    except OSError as error:
        why = f"Cannot use the data folder {data_dir}: {error.strerror}. Choose another --data-dir."
        raise SetupError(full_disk(data_dir) or why) from None


def _close(folder: Path) -> bool:
    try:
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    except PermissionError:
        return False
    return True


@asynccontextmanager
async def embedded_broker(
    data_dir: Path,
    port: int,
    *,
    disk_mb: int,
    or_any_port: bool = False,
    auth: bool = True,
    brief: bool = False,
) -> AsyncGenerator[Embedded]:
    make_private(data_dir)
    broker = Broker(broker_folder(data_dir), port, or_any_port=or_any_port, auth=auth, brief=brief)
    keeper = trimmer = None
    try:
        await asyncio.to_thread(broker.start)
        keeper = asyncio.create_task(_keep(broker))
        trimmer = asyncio.create_task(keep_within(data_dir, broker.address, disk_mb))
        yield Embedded(broker, keeper)
    finally:
        await end(keeper, trimmer)
        await asyncio.to_thread(broker.stop)


async def _keep(broker: Broker) -> None:
    """Kafka halts when its disk is full. The other parts outlive that as they do any outage."""
    while True:
        while broker.alive():
            await asyncio.sleep(0.2)
        if not (why := await asyncio.to_thread(broker.why_disk_failed)):
            raise BrokerError(f"The embedded broker has stopped. Its log is in {broker.data_dir}.")
        log.error(f"The embedded broker has stopped, and will start when it has room. {why}")
        await _start_once_there_is_room(broker)
        log.info("the embedded broker has room, and is serving again")


async def _start_once_there_is_room(broker: Broker) -> None:
    while True:
        await asyncio.sleep(1)
        try:
            return await asyncio.to_thread(broker.start)
        except DiskFull:
            continue
