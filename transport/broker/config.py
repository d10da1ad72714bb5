"""The ports and settings that one run of the broker gets."""

import errno
import json
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..local_broker import HOST, RACK
from . import login
from .errors import BrokerError

_DEFAULTS = Path(__file__).with_name("server.properties")


def choose_ports(port: int, preferred: Sequence[int]) -> tuple[int, int]:
    """Free ports for clients and for the controller. Port 0 first tries those of `preferred`."""
    with _bind(port, preferred) as clients, socket.create_server((HOST, 0)) as controller:
        return clients.getsockname()[1], controller.getsockname()[1]


def _bind(port: int, preferred: Sequence[int]) -> socket.socket:
    for each in filter(None, preferred) if port == 0 else ():
        with suppress(OSError, OverflowError):
            return socket.create_server((HOST, each))
    if not 0 <= port <= 65535:
        raise BrokerError(f"The broker's port must be between 0 and 65535, not {port}.")
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        problem = "already in use" if error.errno == errno.EADDRINUSE else f"unusable ({error})"
        raise BrokerError(
            f"Port {port} on {HOST} is {problem}. Free it, or give the broker another port."
        ) from error


def render(
    port: int, controller_port: int, password: str | None, overrides: Mapping[str, str]
) -> str:
    """The text of server.properties. Where a key repeats, Kafka takes the last value."""
    voter = f"{overrides.get('node.id', 1)}@{HOST}:{controller_port}"
    settings = {"controller.quorum.voters": voter}
    if "listeners" not in overrides:
        settings |= {
            "listeners": f"CLIENTS://{HOST}:{port},CONTROLLER://{HOST}:{controller_port}",
            "listener.security.protocol.map": "CLIENTS:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "inter.broker.listener.name": "CLIENTS",
            "broker.rack": RACK,
        }
    if password:
        settings |= login.server_settings(password)
    settings |= overrides
    # JSON's string escapes are also those of a properties file.
    lines = (f"{key}={json.dumps(value)[1:-1]}\n" for key, value in settings.items())
    return f"{_DEFAULTS.read_text()}\n{''.join(lines)}"
