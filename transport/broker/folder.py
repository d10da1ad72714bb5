"""A broker's data folder: its format, its lock, and the address of whoever holds the lock."""

import fcntl
import time
from contextlib import suppress
from pathlib import Path

from ..local_broker import LOCK_FILE, link_for, running_address, try_lock
from .errors import BrokerError

FORMAT = 1
_FORMAT_FILE = "broker.format"
# A broker whose parent was just killed needs a moment to die, and a restart should not fail on it.
_LOCK_WAIT_S = 1.0


def write_private(file: Path, text: str) -> None:
    file.touch(mode=0o600)
    file.write_text(text)


def withdraw(data_dir: Path, port: int) -> None:
    """Stop clients from logging in: the port is free for others a moment before the lock is."""
    with suppress(OSError, RuntimeError):
        if (link := link_for(port)).readlink() == data_dir:
            link.unlink()
    with suppress(OSError), (data_dir / LOCK_FILE).open("r+") as lock:
        lock.write(_last_port_note(port))
        lock.truncate()


def _last_port_note(port: int) -> str:
    return f"last:{port}\n"


class Claim:
    """Sole use of a data folder, until `close` and the end of each process that inherited `fd`.

    This is a bare flock because filelock unlocks on release, which would unlock for the JVM too.
    """

    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        data_dir.chmod(0o700)
        self._lock = (data_dir / LOCK_FILE).open("a+")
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
        self._note(_last_port_note(self.last_port))

    def announce(self, address: str, port: int) -> None:
        """Let this user's programs find the broker, for as long as the folder stays locked."""
        # With no home folder to write to, commands still find it through their data folder.
        with suppress(OSError, RuntimeError):
            link = link_for(port)
            link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(self._data_dir)
        self._note(f"{address}\n")

    def _note(self, text: str) -> None:
        self._lock.truncate(0)
        self._lock.write(text)
        self._lock.flush()

    def close(self) -> None:
        self._lock.close()

    def _acquire(self, data_dir: Path) -> None:
        deadline = time.monotonic() + _LOCK_WAIT_S
        while not try_lock(self._lock, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                address = running_address(data_dir)
                holder = (
                    f"the broker at {address}"
                    if address
                    else "a broker that is starting or stopping"
                )
                raise BrokerError(
                    f"The data folder {data_dir} is in use by {holder}. "
                    "Stop that one, or choose another data folder."
                )
            time.sleep(0.02)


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
