"""Kafka's own jars: pinned in jars.txt, fetched once, and checked at every start."""

import hashlib
import os
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from ..draft import Draft
from .errors import BrokerError

PIN_FILE = Path(__file__).with_name("jars.txt")
_MAVEN_CENTRAL = "https://repo.maven.apache.org/maven2"


@dataclass(frozen=True)
class Jar:
    coordinates: str  # group:artifact:version
    size: int
    sha256: str

    @property
    def repository_path(self) -> str:
        group, artifact, version = self.coordinates.split(":")
        return f"{group.replace('.', '/')}/{artifact}/{version}/{artifact}-{version}.jar"

    @property
    def path(self) -> Path:
        return cache_dir() / "jars" / self.repository_path.rpartition("/")[2]

    def cached(self) -> bool:
        return self.path.exists() and self.matches(self.path.read_bytes())

    def matches(self, content: bytes | bytearray) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256


def cache_dir() -> Path:
    return Path(os.environ.get("CARPOOL_CACHE_DIR") or user_cache_path("carpool")).absolute()


def pinned() -> list[Jar]:
    rows = (line.split() for line in PIN_FILE.read_text().splitlines() if not line.startswith("#"))
    return [Jar(coordinates, int(size), sha256) for coordinates, size, sha256 in rows]


def fetch(check_cancelled: Callable[[], None]) -> list[Path]:
    """The class path, after downloading whatever is missing or damaged.

    `check_cancelled` is called often, and raises to give up. Finished jars are kept.
    """
    jars = pinned()
    # A complete cache takes no lock, so it may be read-only, as in a container image.
    if not all(jar.cached() for jar in jars):
        with _cache_lock(check_cancelled):
            if missing := [jar for jar in jars if not jar.cached()]:
                _download(missing, check_cancelled)
    return [jar.path for jar in jars]


@contextmanager
def _cache_lock(check_cancelled: Callable[[], None]) -> Generator[None]:
    folder = cache_dir() / "jars"
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0.2)
    while True:
        try:
            held = lock.acquire()
            break
        except Timeout:
            check_cancelled()
    with held:
        yield


def _download(jars: list[Jar], check_cancelled: Callable[[], None]) -> None:
    # Imported here because only a machine's first start needs them.
    import httpx
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    repository = (os.environ.get("CARPOOL_MAVEN_URL") or _MAVEN_CENTRAL).rstrip("/")
    columns = "Fetching Apache Kafka (once)", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with (
        httpx.Client(follow_redirects=True, timeout=15) as client,
        Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress,
    ):
        task = progress.add_task("", total=sum(jar.size for jar in jars))
        for jar in jars:
            content = bytearray()
            try:
                with client.stream("GET", f"{repository}/{jar.repository_path}") as response:
                    if not response.is_success:
                        raise _unavailable(jar, f"HTTP {response.status_code}")
                    for chunk in response.iter_bytes():
                        check_cancelled()
                        content += chunk
                        progress.advance(task, len(chunk))
                        if len(content) > jar.size:
                            break
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                raise _unavailable(jar, str(error) or type(error).__name__) from error
            _keep(jar, content)


def _keep(jar: Jar, content: bytearray) -> None:
    if not jar.matches(content):
        raise BrokerError(
            f"{jar.path.name} from {_source()} does not match its pinned SHA-256, so it was "
            "discarded. A proxy or mirror may have altered it; try again, or set "
            "CARPOOL_MAVEN_URL to another Maven repository."
        )
    with Draft(jar.path) as draft:
        draft.file.write(content)
        draft.publish()


def _unavailable(jar: Jar, reason: str) -> BrokerError:
    return BrokerError(
        f"Could not download {jar.path.name} from {_source()}: {reason}. The embedded broker "
        "needs the network once, to fetch Apache Kafka. If you are offline, set CARPOOL_MAVEN_URL "
        f"to a mirror, copy {jar.path.parent} from another machine, or set "
        "kafka.bootstrap_servers to use a Kafka of your own."
    )


def _source() -> str:
    # A mirror's URL may hold a password, so messages name the variable instead.
    return "CARPOOL_MAVEN_URL" if os.environ.get("CARPOOL_MAVEN_URL") else "Maven Central"
