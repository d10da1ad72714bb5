"""Ctrl-C or SIGTERM ends a part at any moment, without a traceback."""

import asyncio
import signal
from asyncio.subprocess import PIPE, STDOUT
from contextlib import asynccontextmanager, suppress

import pytest

from tests.rigs.cluster import CARPOOL, Cluster, eventually
from tests.rigs.scenes import group

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@asynccontextmanager
async def interrupted(cluster, role, number):
    """Start a part, and signal it when the block ends. It must then exit by itself."""
    process = await asyncio.create_subprocess_exec(
        *CARPOOL, role, "--port", "0", env=cluster.env, stdout=PIPE, stderr=STDOUT
    )
    try:
        yield process
        process.send_signal(number)
        output, _ = await asyncio.wait_for(process.communicate(), 30)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    assert process.returncode == 0, output
    assert b"Traceback" not in output, output.decode()


async def test_a_part_that_waits_for_a_silent_broker_exits(provider, tmp_path):
    async def check(role, number):
        connections = asyncio.Queue()
        async with await asyncio.start_server(
            lambda _, writer: connections.put_nowait(writer), "127.0.0.1"
        ) as server:
            (folder := tmp_path / role).mkdir()
            address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            async with interrupted(Cluster(address, provider.url, folder), role, number):
                connection = await connections.get()
            connection.close()

    await asyncio.gather(check("worker", signal.SIGINT), check("gateway", signal.SIGTERM))


@pytest.mark.long
async def test_workers_exit_during_a_rebalance_that_cannot_end(carpool):
    cluster = await carpool(workers=0, gateways=0, kafka_settings={"session_timeout_s": 300})
    (await cluster.add_worker(process=True)).signal(signal.SIGSTOP)

    async def all_have_asked_to_join():
        state, members = await group(cluster)
        return len(members) == 3 or (state == "Stable" and len(members) == 2)

    async def check(number):
        async with interrupted(cluster, "worker", number):
            await joining

    joining = asyncio.create_task(eventually(all_have_asked_to_join))
    await asyncio.gather(*map(check, SIGNALS))
