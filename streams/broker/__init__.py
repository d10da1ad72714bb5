"""Real Apache Kafka as a child process, with no Docker and no system Java."""

from .errors import BrokerError
from .folder import running_address
from .server import Broker

__all__ = ["Broker", "BrokerError", "running_address"]
