"""After an unclean stop: making sure that no producer gets an id that another has had.

Kafka notes each block of ids in its metadata log. If that log lost its tail, the last block is
given out again, and a new producer's first writes are acknowledged as repeats and thrown away.
"""

import asyncio

from ..connection import Connection
from ..patches.clients import take_producer_id

_BLOCK = 1000


async def skip_a_block(connection: Connection) -> None:
    async with connection.admin() as admin:
        (broker,) = (await admin.describe_cluster())["brokers"]
        taken = 0
        while taken < _BLOCK:
            if await take_producer_id(admin, node_id=broker["node_id"]):
                taken += 1
            else:
                await asyncio.sleep(0.02)  # It is fetching a block.
