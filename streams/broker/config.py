"""The ports and settings that one run of the broker gets."""

import errno
import json
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from .errors import BrokerError

HOST = "127.0.0.1"
_DEFAULTS = Path(__file__).with_name("server.properties")


def choose_ports(port: int, last_port: int) -> tuple[int, int]:
    """Free ports for clients and for the controller.

    Port 0 prefers `last_port`, so that clients find a restarted broker where they left it.
    """
    with _bind(port, last_port) as clients, socket.create_server((HOST, 0)) as controller:
        return clients.getsockname()[1], controller.getsockname()[1]


def _bind(port: int, last_port: int) -> socket.socket:
    if port == 0:
        with suppress(OSError, OverflowError):
            return socket.create_server((HOST, last_port))
    if not 0 <= port <= 65535:
        raise BrokerError(f"The broker's port must be between 0 and 65535, not {port}.")
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        problem = "already in use" if error.errno == errno.EADDRINUSE else f"unusable ({error})"
        raise BrokerError(
            f"Port {port} on {HOST} is {problem}. Free it, or give the broker another port."
        ) from error


def render(port: int, controller_port: int, overrides: Mapping[str, str]) -> str:
    """The text of server.properties. Where a key repeats, Kafka takes the last value."""
    settings = {
        "listeners": f"PLAINTEXT://{HOST}:{port},CONTROLLER://{HOST}:{controller_port}",
        "controller.quorum.voters": f"{overrides.get('node.id', 1)}@{HOST}:{controller_port}",
        **overrides,
    }
    # JSON's string escapes are also those of a properties file.
    lines = (f"{key}={json.dumps(value)[1:-1]}\n" for key, value in settings.items())
    return f"{_DEFAULTS.read_text()}\n{''.join(lines)}"
