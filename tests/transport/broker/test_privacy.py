"""Only the user who runs the embedded broker gets in, and needs to do nothing for it."""

import asyncio
import socket

import psutil
import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError
from confluent_kafka.admin import AdminClient

from carpool.client import AsyncClient, CarpoolError
from carpool.schemas.settings.kafka import Kafka
from carpool.transport.broker import running_address
from carpool.transport.connection import Connection, Unreachable, close
from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import chat, eventually, said
from tests.rigs.commands import run, running
from tests.transport.broker.rig import up, write_settings


async def lets_in(address, **login):
    producer = AIOKafkaProducer(bootstrap_servers=address, **login)
    try:
        await producer.client.bootstrap()
    except KafkaError:
        return False
    finally:
        await producer.stop()
    return True


async def answers_before_login(port):
    """Whether it answers Metadata v12 or DescribeQuorum v0: each listener serves one of them."""
    for request in ("0003000c000000010000" + "0000000000", "00370000000000010000" + "000100"):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        body = bytes.fromhex(request)
        writer.write(len(body).to_bytes(4) + body)
        reply = await reader.read(4)
        writer.close()
        if reply:
            return True
    return False


def ports_of(java):
    return [each.laddr.port for each in java.net_connections() if each.status == "LISTEN"]


async def test_the_owner_gets_in_and_nobody_else(home, provider, monkeypatch, caplog):
    write_settings(home, provider)
    (folder := home / "elsewhere").mkdir(mode=0o755)
    async with up("--data-dir", folder) as carpool:
        address = (await carpool.command.says(r"Kafka +(\S+)"))[1]
        assert not await lets_in(address)
        assert [await answers_before_login(port) for port in ports_of(carpool.java)] == [False] * 2
        assert folder.stat().st_mode & 0o077 == 0

        with open((await carpool.command.says(r"Login +(\S+)"))[1]) as file:
            login = dict(line.strip().split("=", 1) for line in file)
        assert "carpool.requests" in AdminClient(login).list_topics(timeout=30).topics
        assert not any(login["sasl.password"] in str(p.cmdline()) for p in carpool.processes)
        wrong = {"sasl_plain_username": login["sasl.username"], "sasl_plain_password": "wrong"}
        right = {"sasl_plain_password": login["sasl.password"]}
        assert not await lets_in(address, security_protocol="SASL_PLAINTEXT", **wrong)

        monkeypatch.setattr("carpool.transport.connection.DEFAULT_ADDRESS", address)
        caplog.set_level("WARNING", logger="aiokafka.conn")
        for given in (None, address, address.replace("127.0.0.1", "localhost")):
            async with AsyncClient(given) as client:
                assert said((await client.chat(chat("Hello"))).body) == answer_for("Hello")
        assert "in the clear" not in caplog.text
        assert await lets_in(address, security_protocol="SASL_PLAINTEXT", **wrong | right)
        assert "in the clear" in caplog.text  # A program's own logins are still warned of.
        by_address = {"CARPOOL_KAFKA__BOOTSTRAP_SERVERS": address}
        ran = await run("ask", "-m", "sim-chat", "Hi", env=by_address)
        assert (ran.code, ran.err) == (0, "")

        # Another user has another home, but whoever may read the data folder may use it.
        monkeypatch.setenv("XDG_STATE_HOME", str(home / "another"))
        with pytest.raises(CarpoolError, match="only the user who runs it"):
            await AsyncClient(address).__aenter__()
        assert (await run("audit", "--data-dir", folder)).code == 0


async def test_a_program_that_takes_a_dead_brokers_port_is_sent_nothing(home):
    async with running("broker", "--port", 0) as broker:
        address = (await broker.says(r"ready at (\S+)"))[1]
        connection = Connection(Kafka(bootstrap_servers=address))
        consumer = await connection.consumer()
        assert not await lets_in(address)
        broker.process.kill()

        def take_port():
            try:
                return socket.create_server(("127.0.0.1", int(address.partition(":")[2])))
            except OSError:
                return None

        await eventually(lambda: not running_address(home / "data" / "kafka"))
        with await eventually(take_port) as listener:
            with pytest.raises(KafkaError):
                await consumer.topics()
            with pytest.raises(Unreachable):
                await connection.producer()
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()
        await close(consumer)


@pytest.mark.long
async def test_a_broker_for_tests_is_open(home):
    async with running("broker", "--port", 0, "--no-auth") as broker:
        assert await lets_in((await broker.says(r"ready at (\S+)"))[1])
        children = psutil.Process(broker.process.pid).children()
        (java,) = (each for each in children if each.name() == "java")
        assert [await answers_before_login(port) for port in ports_of(java)] == [True] * 2
