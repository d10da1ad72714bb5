"""Connections that are reset, on the event loop that Carpool's commands use."""

import asyncio
import socket

import pytest
import uvloop

from carpool.schemas.settings.kafka import Kafka
from carpool.transport.connection import Connection, close
from carpool.transport.patches.clients import network_client


def break_with_an_error(transport):
    with transport.get_extra_info("socket").dup() as same:
        same.shutdown(socket.SHUT_WR)
    transport.write(b"\0" * 2**17)


async def learns_of_leaders_after_a_reset(address, turns):
    consumer = await Connection(Kafka(bootstrap_servers=address)).consumer()
    try:
        network = network_client(consumer)
        await network.force_metadata_update()
        for connection in network._conns.values():
            break_with_an_error(connection._writer.transport)
        for _ in range(turns):
            await asyncio.sleep(0)
        async with asyncio.timeout(10):
            await network.force_metadata_update()
            return await network.force_metadata_update()
    finally:
        await close(consumer)


@pytest.mark.parametrize("turns", range(4))
def test_a_write_in_any_turn_of_the_loop_after_a_reset_leaves_the_client_working(kafka, turns):
    assert uvloop.run(learns_of_leaders_after_a_reset(kafka, turns))
