"""A Kafka cluster that can be hurt. Clients reach each broker through a wire that can be cut."""

import asyncio
import socket
import uuid
from base64 import urlsafe_b64encode
from contextlib import ExitStack, suppress

from carpool.transport.broker import Broker

HOST = "127.0.0.1"


def free_ports(count, among=range(20_000, 30_000)):
    """Below the range that outgoing connections use, so a restarted broker finds its own free."""
    ports = []
    with ExitStack() as held:
        while len(ports) < count:
            port = among[uuid.uuid4().int % len(among)]
            with suppress(OSError):
                held.enter_context(socket.create_server((HOST, port)))
                ports.append(port)
    return ports


class Wire:
    """A TCP relay."""

    def __init__(self, port, to_port):
        self.port, self._to_port = port, to_port
        self._open = set()
        self.flowing = asyncio.Event()  # Clear it, and the wire is silent but not closed.
        self.flowing.set()

    async def start(self):
        self._server = await asyncio.start_server(self._relay, HOST, self.port)

    def cut(self):
        for writer in self._open:
            writer.transport.abort()

    def close(self):
        self._server.close()
        self.flowing.set()
        self.cut()

    async def _relay(self, from_client, to_client):
        try:
            from_broker, to_broker = await asyncio.open_connection(HOST, self._to_port)
        except OSError:
            return to_client.transport.abort()
        await asyncio.gather(self._copy(from_client, to_broker), self._copy(from_broker, to_client))

    async def _copy(self, reader, writer):
        self._open.add(writer)
        try:
            with suppress(OSError):
                while data := await reader.read(2**20):
                    await self.flowing.wait()
                    if writer.is_closing():
                        break
                    writer.write(data)
                    await writer.drain()
        finally:
            self._open.discard(writer)
            writer.close()


class Brokers:
    """Each node is a broker and a controller, so three survive the loss of any one."""

    def __init__(self, folder, count):
        ports = free_ports(4 * count)
        outer, inner, peers, controllers = (ports[n::4] for n in range(4))
        cluster_id = urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        voters = ",".join(f"{n}@{HOST}:{port}" for n, port in enumerate(controllers, 1))
        self.wires = [
            Wire(port=port, to_port=to_port) for port, to_port in zip(outer, inner, strict=True)
        ]
        self.address = ",".join(f"{HOST}:{port}" for port in outer)
        self.nodes = []
        for n in range(count):
            own = f"PEERS://{HOST}:{peers[n]},CONTROLLER://{HOST}:{controllers[n]}"
            properties = {
                "node.id": str(n + 1),
                "controller.quorum.voters": voters,
                "listeners": f"CLIENTS://{HOST}:{inner[n]},{own}",
                "advertised.listeners": f"CLIENTS://{HOST}:{outer[n]},{own}",
                "inter.broker.listener.name": "PEERS",
                "listener.security.protocol.map": ",".join(
                    f"{name}:PLAINTEXT" for name in ("CLIENTS", "PEERS", "CONTROLLER")
                ),
                "offsets.topic.replication.factor": str(count),
                "min.insync.replicas": str(min(2, count)),
                # Leaders go back to a broker that has returned, so the next fault hurts as much.
                "leader.imbalance.check.interval.seconds": "20",
            }
            self.nodes.append(
                Broker(
                    folder / f"kafka-{n + 1}",
                    inner[n],
                    properties=properties,
                    cluster_id=cluster_id,
                )
            )

    async def __aenter__(self):
        for wire in self.wires:
            await wire.start()
        try:
            await asyncio.gather(*(asyncio.to_thread(node.start) for node in self.nodes))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        for wire in self.wires:
            wire.close()
        await asyncio.gather(*(asyncio.to_thread(node.stop, grace_s=0) for node in self.nodes))
