"""Topic names, and which partition a key belongs to."""

from __future__ import annotations

from zlib import crc32

REDO_SUFFIX = ".redo"
TRANSIENT_INFIX = ".transient."


class Topics:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.requests = f"{prefix}.requests"
        self.results = f"{prefix}.results"
        # Long-lived answers are apart, so that a new owner need not scan all the others for them.
        self.kept = f"{prefix}.results.kept"
        self.journal = f"{prefix}.journal"
        self.audit = f"{prefix}.audit"
        self.dead_letters = f"{prefix}.dead-letters"
        self.control = f"{prefix}.control"
        self.owners = f"{prefix}.owners"  # Only where ids must be remembered.
        self.redo = f"{prefix}{REDO_SUFFIX}"  # Only on the embedded broker.
        self.group = f"{prefix}.workers"

    def replies(self, tenant: str) -> str:
        return f"{self.prefix}.replies.{tenant}"

    def is_own(self, topic: str) -> bool:
        return topic in vars(self).values() or topic.startswith(
            (self.replies(""), self.transient(""))
        )

    def is_private(self, topic: str) -> bool:
        """Whether it holds prompts or answers that no program but Carpool has to read."""
        private = self.requests, self.results, self.kept, self.journal
        return topic in private or topic.startswith(self.transient(""))

    def pipeline_group(self, name: str) -> str:
        """Holds the pipeline's offsets in its source topic."""
        return f"{self.prefix}.pipelines.{name}"

    def transient(self, tenant: str) -> str:
        """Replies on their way to Carpool's own callers. They are soon deleted."""
        return f"{self.prefix}{TRANSIENT_INFIX}{tenant}"


def partition_of(key: str, partitions: int) -> int:
    """The same choice as librdkafka's default partitioner."""
    return crc32(key.encode()) % partitions
