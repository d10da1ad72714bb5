"""Reaching inside a consumer, producer or admin client, for what it does not offer."""

from __future__ import annotations

import asyncio
from typing import Any

import aiokafka
from aiokafka import conn
from aiokafka.errors import KafkaError
from aiokafka.protocol import transaction

from ..tasks import end

_aiokafka: Any = aiokafka
_conn: Any = conn
_transaction: Any = transaction


def network_client(client: Any) -> Any:
    """The `AIOKafkaClient` that holds the sockets of a consumer, producer or admin client."""
    return client.client if isinstance(client, _aiokafka.AIOKafkaProducer) else client._client


async def shut_down(client: Any) -> None:
    """Close a client's sockets and end its tasks within seconds, with Kafka up or down."""
    sender = getattr(client, "_sender", None)
    fetcher = getattr(client, "_fetcher", None)
    network = network_client(client)
    # Left to itself, `stop` waits for a dead broker, or for a live one to take leave over TLS.
    for connection in network._conns.values():
        if writer := connection._writer:
            connection.close(_conn.CloseReason.SHUTDOWN)
            writer.transport.abort()
    tasks = [fetcher._fetch_task, *fetcher._pending_tasks] if fetcher else []
    await end(*tasks, sender and sender.sender_task)
    # It may also raise the cancellation of a task of its own, and then skip its last step.
    for step in (getattr(client, "stop", network.close), network.close):
        task = asyncio.create_task(step())
        await asyncio.wait([task], timeout=1)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await end(task)


async def take_producer_id(admin: Any, *, node_id: int) -> bool:
    """Use up one of a broker's producer ids. False if it had none to give."""
    request = _transaction.InitProducerIdRequest(transactional_id=None, transaction_timeout_ms=0)
    response = await network_client(admin).send(node_id, request)
    return not response.error_code


async def handshake_error(options: dict[str, Any]) -> str:
    """Try one connection with a client's options. Returns why it failed, or nothing."""
    options = options | {"request_timeout_ms": 5000}
    host, port, _ = _conn.collect_hosts(options.pop("bootstrap_servers"))[0]
    try:
        connection = await _conn.create_conn(host, port, **options)
        await connection.close()
    except (KafkaError, OSError) as error:
        return str(error)
    return ""
