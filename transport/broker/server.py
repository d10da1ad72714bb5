"""Starting and stopping the embedded broker."""

import asyncio
import threading
import time
import uuid
from base64 import urlsafe_b64encode
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from ...schemas.settings.environment import SetupError
from ..disk import full_disk
from ..local_broker import CLIENT_FILE, HOST
from . import config, jars, login, segments
from .errors import BrokerError, DiskFull
from .folder import Claim, withdraw, write_private
from .java import JavaProcess

_JAVA_OPTIONS = (
    # Records live in the page cache, so the heap stays small and the simplest collector will do.
    "-XX:+UseSerialGC",
    "-Xms192m",
    "-Xmx1g",
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:-UsePerfData",
    # Three harmless warnings that would otherwise head every error report.
    "--enable-native-access=ALL-UNNAMED",
    "--sun-misc-unsafe-memory-access=allow",
    "-Dlog4j.provider=org.apache.logging.log4j.simple.internal.SimpleProvider",
    f"-Djava.util.logging.config.file={Path(__file__).with_name('logging.properties')}",
)
# Only the quick compiler. The thorough one takes seconds of CPU, and pays off only after minutes.
_BRIEF_RUN = "-XX:TieredStopAtLevel=1"
_READY = "Kafka Server started"
_PORT_TAKEN = "Address already in use"
_PORT_TRIES = 5
# Recovering large topics after a crash can take minutes; a broker that fails exits sooner.
_START_TIMEOUT_S = 300
# Being killed after this loses nothing that was acknowledged; it only slows the next start.
_STOP_GRACE_S = 10


class Broker:
    """One Apache Kafka node on loopback, which keeps its topics and its log in `data_dir`.

    Port 0 takes any free port, and so does `or_any_port` if `port` is taken. With `auth`, clients
    need the password in `client_file`. A `brief` one starts sooner, but is slower once warm.

    `properties` override Kafka's server settings. If they replace `listeners`, one of those should
    be on `port`, and this is a plain Kafka node, with no password and no redo topic. `cluster_id`
    and `format_args` are passed to `kafka-storage format` when the folder is new. Nodes of one
    cluster wait for each other in `start`, so start each in a thread of its own.
    """

    def __init__(
        self,
        data_dir: Path,
        port: int = 0,
        *,
        or_any_port: bool = False,
        auth: bool = True,
        brief: bool = False,
        properties: Mapping[str, str] | None = None,
        cluster_id: str | None = None,
        format_args: Sequence[str] = (),
    ) -> None:
        self.data_dir = data_dir.absolute()
        self.address = f"{HOST}:{port}"  # for port 0, known once started
        self.client_file = self.data_dir / CLIENT_FILE
        self.pid = 0  # the JVM's, once started
        self._port, self._preferred_port = (0, port) if or_any_port else (port, 0)
        self._properties = dict(properties or {})
        self._embedded = "listeners" not in self._properties
        self._auth = auth and self._embedded
        self._topics = self.data_dir / self._properties.get("log.dirs", "topics").partition(",")[0]
        self._cluster_id = cluster_id or urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        self._format_args = tuple(format_args)
        self._brief = brief
        self._output = self.data_dir / "java.out"
        self._java: JavaProcess | None = None
        self._changing = threading.Lock()  # held throughout start and stop
        self._stopping = threading.Event()

    def start(self) -> None:
        """Block until clients are served, or raise `BrokerError` and leave nothing running.

        Any thread may call this, and `stop` from another thread cuts it short.
        """
        with self._changing:
            if self.alive():
                return
            try:
                # The JVM inherits the claim and we close ours, so it ends exactly when Kafka does.
                with closing(Claim(self.data_dir)) as claim:
                    self._start(claim)
            except BaseException as error:
                self._end_java(grace_s=0)
                if isinstance(error, Exception) and (why := full_disk(self.data_dir)):
                    raise DiskFull(f"The broker cannot start. {why}") from error
                if isinstance(error, OSError | SetupError):
                    raise BrokerError(f"The broker could not start: {error}") from error
                raise

    def stop(self, grace_s: float = _STOP_GRACE_S) -> None:
        """Block until the broker is gone and its folder is free. It can then be started again."""
        self._stopping.set()
        with self._changing:
            self._stopping.clear()
            if self.alive():
                withdraw(self.data_dir, self._port)
            self._end_java(grace_s)

    def alive(self) -> bool:
        java = self._java
        return java is not None and java.exit_code() is None

    def why_disk_failed(self) -> str | None:
        """Once Kafka has stopped by itself: the reason, if that was a full disk."""
        if why := full_disk(self.data_dir):
            return why
        # The room may have come back already, as when whatever filled the disk has cleaned up.
        with suppress(OSError):
            last_words = (self.data_dir / "kafka.0.log").read_text(errors="replace")
            if "No space left on device" in last_words.rpartition(_READY)[2]:
                return f"The disk that holds {self.data_dir} was full."
        return None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _start(self, claim: Claim) -> None:
        # Kafka could not even say that it is ready.
        if why := full_disk(self.data_dir):
            raise DiskFull(why)
        class_path = jars.fetch(self._check_cancelled)
        password = login.password_of(self.data_dir) if self._auth else None
        aside = self.data_dir / "redo"  # Exists from an unclean stop until recovery has ended.
        if self._embedded and self._topics.exists() and segments.needs_recovery(self._topics):
            from . import redo  # Slow to load, and seldom needed.

            redo.set_aside(self._topics, aside)
        port = self._start_on_free_ports(claim, class_path, password)
        self.address = f"{HOST}:{port}"
        if aside.exists():
            # In a thread, because the caller's may be running an event loop already.
            with ThreadPoolExecutor() as pool:
                pool.submit(asyncio.run, self._recover(aside, password)).result()
        login.write_client_files(self.data_dir, self.address, password)
        claim.announce(self.address, port)
        self._port = port  # After a restart, its clients must find it where they left it.

    def _start_on_free_ports(
        self, claim: Claim, class_path: Sequence[Path], password: str | None
    ) -> int:
        """Java takes seconds to bind the ports, and another program may take one meanwhile."""
        settings = self.data_dir / "server.properties"
        tries = 1
        while True:
            preferred = self._preferred_port, claim.last_port
            port, controller_port = config.choose_ports(self._port, preferred)
            text = config.render(port, controller_port, password, self._properties)
            write_private(settings, text)
            try:
                self._start_kafka(claim, class_path, settings)
                return port
            except BrokerError:
                self._check_cancelled()
                if tries == _PORT_TRIES or _PORT_TAKEN not in self._printed():
                    raise
                tries += 1

    def _start_kafka(self, claim: Claim, class_path: Sequence[Path], settings: Path) -> None:
        def run(*arguments: str) -> JavaProcess:
            self._end_java(grace_s=0)
            self._java = JavaProcess(
                [*_JAVA_OPTIONS, *arguments], class_path, output=self._output, inherit=[claim.fd]
            )
            return self._java

        if not (self._topics / "meta.properties").exists():
            options = f"--config={settings.name}", f"--cluster-id={self._cluster_id}"
            tool = run(
                _BRIEF_RUN, "kafka.tools.StorageTool", "format", *options, *self._format_args
            )
            self._wait(tool, until=lambda: tool.exit_code() == 0)
        compiler = [_BRIEF_RUN] if self._brief else []
        kafka = run(*compiler, "kafka.Kafka", settings.name)
        self.pid = kafka.pid
        self._wait(kafka, until=lambda: _READY in self._printed())

    async def _recover(self, aside: Path, password: str | None) -> None:
        from ...schemas.settings.kafka import Kafka
        from ..connection import Connection, despite_outages
        from ..tasks import end
        from . import producer_ids, redo

        connection = Connection(Kafka(bootstrap_servers=self.address), password=password)

        async def recover() -> None:
            await producer_ids.skip_a_block(connection)
            await redo.replay(connection, self._topics, aside)

        recovery = asyncio.create_task(despite_outages(recover))
        try:
            while not recovery.done():
                self._check_cancelled()
                if not self.alive():
                    raise self._failure("Kafka exited while its lost records were being restored")
                await asyncio.wait([recovery], timeout=0.05)
            recovery.result()
        finally:
            await end(recovery)

    def _printed(self) -> str:
        return self._output.read_text(errors="replace")

    def _wait(self, java: JavaProcess, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while True:
            exit_code = java.exit_code()  # read first: the format tool succeeds by exiting
            if until():
                return
            self._check_cancelled()
            if exit_code is not None:
                raise self._failure(f"Kafka exited with code {exit_code} while starting")
            if time.monotonic() > deadline:
                raise self._failure(f"Kafka was not ready after {_START_TIMEOUT_S} s")
            time.sleep(0.02)

    def _failure(self, what: str) -> BrokerError:
        lines = self._printed().splitlines()
        # Stack frames would push the line that names the cause out of view.
        tail = [line for line in lines if line and not line.startswith(("\tat ", "\t... "))][-10:]
        return BrokerError("\n  ".join([f"{what}. Its logs are in {self.data_dir}.", *tail]))

    def _check_cancelled(self) -> None:
        if self._stopping.is_set():
            raise BrokerError("The broker was stopped while it was starting.")

    def _end_java(self, grace_s: float) -> None:
        if self._java is not None:
            self._java.stop(grace_s)
            self._java = None
