"""Real Apache Kafka as a child process, with no Docker and no system Java."""

from ..local_broker import running_address
from .errors import BrokerError, DiskFull
from .server import Broker

__all__ = ["Broker", "BrokerError", "DiskFull", "running_address"]
