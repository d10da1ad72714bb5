"""After an unclean stop: making sure that no producer gets an id that another has had.

Kafka notes each block of ids in its metadata log. If that log lost its tail, the last block is
given out again, and a new producer's first writes are acknowledged as repeats and thrown away.
"""

import asyncio
from typing import Any

from aiokafka.protocol import transaction

from ..connection import Connection

_transaction: Any = transaction
_BLOCK = 1000


async def skip_a_block(connection: Connection) -> None:
    request = _transaction.InitProducerIdRequest(transactional_id=None, transaction_timeout_ms=0)
    async with connection.admin() as admin:
        (broker,) = (await admin.describe_cluster())["brokers"]
        taken = 0
        while taken < _BLOCK:
            if (await admin._client.send(broker["node_id"], request)).error_code:
                await asyncio.sleep(0.02)  # It is fetching a block.
            else:
                taken += 1
