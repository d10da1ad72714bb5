"""Deleting transient replies when a command stops its embedded broker."""

from __future__ import annotations

from contextlib import closing, suppress
from pathlib import Path

from ...schemas.events.topics import Topics
from ...transport.broker import BrokerError
from ...transport.broker.folder import Claim


def delete_transient(broker_folder: Path, topics: Topics) -> None:
    """A stopped Kafka deletes nothing, so they would stay until its next start."""
    # If another broker has the folder by now, it deletes them in time.
    with suppress(BrokerError, OSError), closing(Claim(broker_folder)):
        for path in (broker_folder / "topics").glob(f"{topics.transient('')}*/*"):
            if path.name != "partition.metadata":
                path.unlink()
