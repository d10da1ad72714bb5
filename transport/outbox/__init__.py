"""Everything that a process writes to Kafka: in order, in batches, until it is acknowledged."""

from .outbox import Outbox

__all__ = ["Outbox"]
