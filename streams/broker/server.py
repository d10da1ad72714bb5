"""Starting and stopping the embedded broker."""

import threading
import time
import uuid
from base64 import urlsafe_b64encode
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Self

from . import config, jars
from .errors import BrokerError
from .folder import Claim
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
_READY = "Kafka Server started"
# Recovering large topics after a crash can take minutes; a broker that fails exits sooner.
_START_TIMEOUT_S = 300
# Being killed after this loses nothing that was acknowledged; it only slows the next start.
_STOP_GRACE_S = 10


class Broker:
    """One Apache Kafka node on loopback, which keeps its topics and its log in `data_dir`.

    Port 0 takes any free port. `properties` override Kafka's server settings; if they replace
    `listeners`, one of those should be on `port`. `cluster_id` and `format_args` are passed to
    `kafka-storage format` when the folder is new. Nodes of one cluster wait for each other in
    `start`, so start each in a thread of its own.
    """

    def __init__(
        self,
        data_dir: Path,
        port: int = 0,
        *,
        properties: Mapping[str, str] | None = None,
        cluster_id: str | None = None,
        format_args: Sequence[str] = (),
    ) -> None:
        self.data_dir = data_dir.absolute()
        self.address = f"{config.HOST}:{port}"  # for port 0, known once started
        self.pid = 0  # the JVM's, once started
        self._port = port
        self._properties = dict(properties or {})
        self._cluster_id = cluster_id or urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        self._format_args = tuple(format_args)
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
                if isinstance(error, OSError):
                    raise BrokerError(f"The broker could not start: {error}") from error
                raise

    def stop(self, grace_s: float = _STOP_GRACE_S) -> None:
        """Block until the broker is gone and its folder is free. It can then be started again."""
        self._stopping.set()
        with self._changing:
            self._stopping.clear()
            self._end_java(grace_s)

    def alive(self) -> bool:
        java = self._java
        return java is not None and java.exit_code() is None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _start(self, claim: Claim) -> None:
        class_path = jars.fetch(self._check_cancelled)
        port, controller_port = config.choose_ports(self._port, claim.last_port)
        settings = self.data_dir / "server.properties"
        settings.touch(mode=0o600)  # overrides may hold passwords
        settings.write_text(config.render(port, controller_port, self._properties))

        def run(*arguments: str) -> JavaProcess:
            self._end_java(grace_s=0)
            self._java = JavaProcess(
                [*_JAVA_OPTIONS, *arguments], class_path, output=self._output, inherit=[claim.fd]
            )
            return self._java

        topics = self.data_dir / self._properties.get("log.dirs", "topics").partition(",")[0]
        if not (topics / "meta.properties").exists():
            options = f"--config={settings.name}", f"--cluster-id={self._cluster_id}"
            tool = run("kafka.tools.StorageTool", "format", *options, *self._format_args)
            self._wait(tool, until=lambda: tool.exit_code() == 0)
        kafka = run("kafka.Kafka", settings.name)
        self.pid = kafka.pid
        self._wait(kafka, until=lambda: _READY in self._output.read_text(errors="replace"))
        self.address = f"{config.HOST}:{port}"
        claim.announce(self.address)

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
        lines = self._output.read_text(errors="replace").splitlines()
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
