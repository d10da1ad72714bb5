"""A broker's data folder: its format, its lock, and the address of whoever holds the lock."""

import fcntl
import time
from pathlib import Path
from typing import TextIO

from .errors import BrokerError

FORMAT = 1
_FORMAT_FILE = "broker.format"
# Locked for as long as a broker lives, and holds its address once it serves.
_LOCK_FILE = "broker.lock"
# A broker whose parent was just killed needs a moment to die, and a restart should not fail on it.
_LOCK_WAIT_S = 1.0


def running_address(data_dir: Path) -> str | None:
    """The address of the broker that serves from this folder, or None if none does yet."""
    try:
        with (data_dir / _LOCK_FILE).open() as lock:
            return None if _try_lock(lock, fcntl.LOCK_SH) else lock.read().strip() or None
    except (FileNotFoundError, NotADirectoryError):
        return None


class Claim:
    """Sole use of a data folder, until `close` and the end of each process that inherited `fd`.

    This is a bare flock because filelock unlocks on release, which would unlock for the JVM too.
    """

    def __init__(self, data_dir: Path) -> None:
        data_dir.mkdir(parents=True, exist_ok=True)
        self._lock = (data_dir / _LOCK_FILE).open("a+")
        self.fd = self._lock.fileno()
        try:
            self._acquire(data_dir)
            _check_format(data_dir)
        except BaseException:
            self.close()
            raise
        self._lock.seek(0)
        port = self._lock.read().strip().rpartition(":")[2]
        self.last_port = int(port) if port.isdecimal() else 0
        self._lock.truncate(0)

    def announce(self, address: str) -> None:
        """Make `running_address` answer, for as long as the folder stays locked."""
        self._lock.write(f"{address}\n")
        self._lock.flush()

    def close(self) -> None:
        self._lock.close()

    def _acquire(self, data_dir: Path) -> None:
        deadline = time.monotonic() + _LOCK_WAIT_S
        while not _try_lock(self._lock, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                address = running_address(data_dir)
                holder = f"the broker at {address}" if address else "a broker that is starting"
                raise BrokerError(
                    f"The data folder {data_dir} is in use by {holder}. "
                    "Stop that one, or choose another data folder."
                )
            time.sleep(0.02)


def _try_lock(file: TextIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _check_format(data_dir: Path) -> None:
    marker = data_dir / _FORMAT_FILE
    # An empty marker is a first start that was cut short.
    found = marker.read_text(errors="replace").strip() if marker.exists() else ""
    if not found:
        marker.write_text(f"{FORMAT}\n")
    elif found != str(FORMAT):
        raise BrokerError(
            f"The data folder {data_dir} has format {found[:20]}, and this version of Carpool "
            f"reads format {FORMAT}. Upgrade Carpool, or choose another data folder."
        )
