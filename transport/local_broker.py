"""How a user's programs find that user's embedded broker, and its password.

Each running broker leaves a link in the user's state folder, from its port to its own folder. A
link proves nothing: only the folder's lock says that the broker is alive, and at which address.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from platformdirs import user_state_path

HOST = "127.0.0.1"
USER = "carpool"
# Kafka tells its rack to every client, so any of them can tell that the broker is embedded.
RACK = "carpool-embedded"
# Locked for as long as a broker lives, and holds its address while it serves.
LOCK_FILE = "broker.lock"
# How to log in, for kcat and librdkafka. It has no password if the broker wants none.
CLIENT_FILE = "client.properties"


def link_for(port: int) -> Path:
    return user_state_path("carpool") / "brokers" / str(port)


def running_address(folder: Path) -> str | None:
    """The address of the broker that serves from this folder, or None if none does now."""
    try:
        with (folder / LOCK_FILE).open() as lock:
            address = "" if try_lock(lock, fcntl.LOCK_SH) else lock.read().strip()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return address if address.startswith(HOST) else None


def try_lock(file: TextIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def local_port(addresses: str) -> int | None:
    """The port, if `addresses` all name the same one on the embedded broker's host."""
    ports: set[int] = set()
    for address in addresses.split(","):
        host, _, port = address.strip().partition(":")
        if host.lower() not in (HOST, "localhost"):
            return None
        ports.add(int(port or 9092))
    return ports.pop() if len(ports) == 1 else None


def password_at(port: int, likely_folder: Path | None = None) -> str | None:
    """The password of this user's broker, only if it serves at this port right now."""
    folders = [likely_folder] if likely_folder else []
    with suppress(OSError, RuntimeError):  # No link, or no home folder.
        # Someone else may have made a folder where a link's old one was.
        if (linked := link_for(port).resolve()).stat().st_uid == os.getuid():
            folders.append(linked)
    for folder in folders:
        with suppress(OSError):
            if running_address(folder) == f"{HOST}:{port}":
                for line in (folder / CLIENT_FILE).read_text().splitlines():
                    if line.startswith("sasl.password="):
                        return line.partition("=")[2]
    return None
