"""The embedded broker, as real processes. These run whatever CARPOOL_TEST_KAFKA says."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import psutil
import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from carpool.transport.broker import Broker, BrokerError, jars, running_address


def options(folder: Path) -> dict[str, object]:
    """What kcat would read from the broker's properties file."""
    lines = (folder / "client.properties").read_text().splitlines()
    return dict(line.split("=", 1) for line in lines) | {"log_level": 0}


def create_topic(folder: Path) -> None:
    admin = AdminClient(options(folder))
    admin.create_topics([NewTopic("notes", 1)])["notes"].result(20)


def write(folder: Path, value: bytes, compression: str = "none") -> None:
    producer = Producer(options(folder) | {"compression.type": compression})
    producer.produce("notes", value)
    assert producer.flush(20) == 0


def read(folder: Path, count: int) -> list[bytes]:
    with Consumer(options(folder) | {"group.id": "reader"}) as consumer:
        consumer.assign([TopicPartition("notes", 0, OFFSET_BEGINNING)])
        return [message.value() for message in consumer.consume(count, 20)]


def eventually(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + 20
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def gone(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        # An orphan stays a zombie in a container whose first process does not reap.
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(autouse=True)
def no_process_is_left_behind() -> Iterator[None]:
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.mark.long
def test_records_survive_a_stop_and_a_crash(tmp_path: Path):
    folder = tmp_path / "données, with spaces"
    # Long enough to be compressed, so that the broker needs each codec's jar.
    values = {codec: codec.encode() * 100 for codec in ("gzip", "snappy", "lz4", "zstd")}
    with Broker(folder, brief=True) as first:
        create_topic(folder)
        for codec, value in values.items():
            write(folder, value, codec)
    assert not first.alive()

    with Broker(folder, brief=True) as second:
        assert second.address == first.address
        write(folder, b"just before the crash")
        os.kill(second.pid, signal.SIGKILL)
        assert eventually(lambda: not second.alive() and running_address(folder) is None)

        second.start()
        assert read(folder, 5) == [*values.values(), b"just before the crash"]


def test_a_folder_has_one_broker_and_others_can_find_it(tmp_path: Path):
    assert running_address(tmp_path) is None
    with Broker(tmp_path) as broker:
        with pytest.raises(BrokerError, match=f"in use by the broker at {broker.address}"):
            Broker(tmp_path).start()
        assert running_address(tmp_path) == broker.address
    assert running_address(tmp_path) is None


PARENT = """
import asyncio, pathlib, sys
from carpool.transport.broker import Broker
broker = Broker(pathlib.Path(sys.argv[1]))
asyncio.run(asyncio.to_thread(broker.start))  # the starting thread ends here
try:
    print(broker.pid, flush=True)
    input()
except KeyboardInterrupt:
    print("interrupted", flush=True)
    input()
"""


def test_the_broker_is_spared_ctrl_c_but_dies_with_its_parent(tmp_path: Path):
    command = [sys.executable, "-c", PARENT, tmp_path]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
        # A test run in a shell's background would otherwise pass on that SIGINT is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        java_pid = int(parent.stdout.readline())
        children = psutil.Process(parent.pid).children(recursive=True)
        assert java_pid in [child.pid for child in children]

        os.killpg(parent.pid, signal.SIGINT)
        assert parent.stdout.readline() == "interrupted\n"
        create_topic(tmp_path)

        parent.kill()
        assert eventually(lambda: all(gone(child) for child in children))
        assert eventually(lambda: running_address(tmp_path) is None)


def test_stop_cuts_a_start_short(tmp_path: Path):
    broker = Broker(tmp_path)
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(broker.start)
        assert eventually(broker.alive)
        broker.stop()
        with pytest.raises(BrokerError, match="stopped while it was starting"):
            starting.result()
    assert not broker.alive()


def test_a_taken_port_is_named(tmp_path: Path):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        with pytest.raises(BrokerError, match=f"Port {port} .* already in use"):
            Broker(tmp_path, port).start()


def test_when_java_fails_the_error_quotes_it(tmp_path: Path):
    with pytest.raises(BrokerError, match=r"(?s)exited with code 1.*Invalid value many"):
        Broker(tmp_path, properties={"num.io.threads": "many"}).start()


def test_a_folder_from_a_newer_carpool_is_refused(tmp_path: Path):
    (tmp_path / "broker.format").write_text("2\n")
    with pytest.raises(BrokerError, match=r"has format 2.*Upgrade Carpool"):
        Broker(tmp_path).start()


class Mirror(HTTPServer):
    """A Maven repository on loopback that serves the pinned jars."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), MirrorHandler)
        self.files = {f"/{jar.repository_path}": jar.path.read_bytes() for jar in jars.pinned()}
        self.requested: list[str] = []


class MirrorHandler(BaseHTTPRequestHandler):
    server: Mirror

    def do_GET(self) -> None:
        self.server.requested.append(self.path)
        self.send_response(200 if self.path in self.server.files else 404)
        self.end_headers()
        self.wfile.write(self.server.files.get(self.path, b""))


def fetch() -> list[Path]:
    return jars.fetch(check_cancelled=lambda: None)


@pytest.fixture
def mirror(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Mirror]:
    """An empty cache, and a mirror to fill it from."""
    fetch()
    with Mirror() as server:
        monkeypatch.setenv("CARPOOL_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("CARPOOL_MAVEN_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


def test_processes_that_fetch_at_once_download_each_jar_once(mirror: Mirror):
    script = "from carpool.transport.broker import jars; jars.fetch(lambda: None)"
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]

    assert [process.wait() for process in processes] == [0, 0]
    assert sorted(mirror.requested) == sorted(mirror.files)


def test_only_a_damaged_jar_is_fetched_again(mirror: Mirror):
    jar = fetch()[0]
    original = jar.read_bytes()
    jar.write_bytes(original[::-1])
    mirror.requested.clear()

    fetch()

    assert jar.read_bytes() == original
    assert len(mirror.requested) == 1


def test_a_jar_with_the_wrong_hash_is_not_kept(mirror: Mirror, tmp_path: Path):
    path, content = next(iter(mirror.files.items()))
    mirror.files[path] = content[::-1]

    with pytest.raises(BrokerError, match="does not match its pinned SHA-256"):
        Broker(tmp_path).start()
    assert not list(tmp_path.rglob("*.jar"))


def test_a_mirror_without_the_jars_is_reported(mirror: Mirror, tmp_path: Path):
    mirror.files.clear()
    with pytest.raises(BrokerError, match=r"Could not download .* HTTP 404"):
        Broker(tmp_path).start()


def test_offline_with_an_empty_cache_says_what_to_do(mirror: Mirror, tmp_path: Path):
    mirror.shutdown()
    mirror.server_close()
    with pytest.raises(BrokerError, match=r"Could not download .* needs the network once"):
        Broker(tmp_path).start()


def test_importing_the_broker_loads_nothing_heavy():
    script = "import sys, carpool.transport.broker; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"faust", "aiokafka", "httpx", "rich"} & set(modules)
