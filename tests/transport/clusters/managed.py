"""Real Kafka behind a relay that applies a managed service's rules for topics.

A setting is refused by spoiling its value, so that the refusal is Kafka's own.
"""

import asyncio
import re
import struct
from contextlib import asynccontextmanager, suppress

from carpool.transport.broker import Broker
from tests.chaos.brokers import HOST, free_ports

_CREATE_TOPICS, _ALTER_CONFIGS = 19, 33
_KEYS = ("cleanup.policy", "retention.ms", "segment.ms", "unclean.leader.election.enable")
_KEYS += ("min.cleanable.dirty.ratio", "min.insync.replicas", "delete.retention.ms")
REFUSED = "refused"


def _text(text):
    return struct.pack(">h", len(text)) + text.encode()


class Service:
    """`rule(key, value)` gives the value that Kafka gets. `hidden` keys are never reported."""

    def __init__(self):
        self.rule, self.hidden = lambda key, value: value, ()

    def _request(self, frame):
        if struct.unpack(">h", frame[:2])[0] not in (_CREATE_TOPICS, _ALTER_CONFIGS):
            return frame
        for key in _KEYS:

            def ruled(found, key=key):
                return _text(key) + _text(self.rule(key, found[1].decode()))

            frame = re.sub(re.escape(_text(key)) + rb"\0.([\w,.-]+)", ruled, frame, flags=re.S)
        return frame

    def _response(self, frame):
        for key in self.hidden:
            frame = frame.replace(_text(key), _text("x" * len(key)))
        return frame

    async def relay(self, to_port, from_client, to_client):
        from_broker, to_broker = await asyncio.open_connection(HOST, to_port)
        await asyncio.gather(
            _copy(from_client, to_broker, self._request),
            _copy(from_broker, to_client, self._response),
        )


async def _copy(reader, writer, change):
    with suppress(OSError, asyncio.IncompleteReadError):
        while True:
            (size,) = struct.unpack(">i", await reader.readexactly(4))
            frame = change(await reader.readexactly(size))
            writer.write(struct.pack(">i", len(frame)) + frame)
    writer.close()


def unclean_broker(folder):
    """With Amazon MSK's default. Returns it, its own port, and the port that it advertises."""
    inner, outer, peers, controller = free_ports(4)
    own = f"PEERS://{HOST}:{peers},CONTROLLER://{HOST}:{controller}"
    properties = {
        "controller.quorum.voters": f"1@{HOST}:{controller}",
        "listeners": f"CLIENTS://{HOST}:{inner},{own}",
        "advertised.listeners": f"CLIENTS://{HOST}:{outer},{own}",
        "inter.broker.listener.name": "PEERS",
        "listener.security.protocol.map": "CLIENTS:PLAINTEXT,PEERS:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "unclean.leader.election.enable": "true",
    }
    return Broker(folder, inner, properties=properties, brief=True), inner, outer


@asynccontextmanager
async def service_at(inner, outer):
    service = Service()
    service.address = f"{HOST}:{outer}"
    server = await asyncio.start_server(lambda *ends: service.relay(inner, *ends), HOST, outer)
    try:
        yield service
    finally:
        server.close()
